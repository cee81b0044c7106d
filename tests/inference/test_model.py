import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

import crispseg
from crispseg import CrispsegError, Mask
from crispseg.inference.runtimes import Runtime
from crispseg.inference.runtimes.pytorch import TorchGraph
from crispseg.media import read_image
from crispseg.model_folder import SHIPPED
from crispseg.models.graphs import build
from tests.samples import COFFEE


def best(found, name):
    return found[found.names == name][0]


def test_the_cup_and_the_spoon_are_outlined(model):
    found = model.predict(COFFEE, conf=0.5)
    cup, spoon = best(found, "cup").masks[0], best(found, "spoon").masks[0]
    on_cup, on_spoon, on_table = (140, 285), (285, 360), (350, 30)
    assert [cup.to_array()[at] for at in (on_cup, on_spoon, on_table)] == [True, False, False]
    assert [spoon.to_array()[at] for at in (on_cup, on_spoon, on_table)] == [False, True, False]
    assert spoon.area < 0.5 * spoon.crop.size
    assert (np.diff(found.scores) <= 0).all()
    assert found.draw().size == (600, 400)


def test_paths_images_arrays_and_lists_agree(model):
    results = model.predict([COFFEE, str(COFFEE), Image.open(COFFEE), read_image(COFFEE)])
    assert len(results[0])
    assert all(found.masks == results[0].masks for found in results)
    assert model.predict([]) == []


def test_a_result_outlives_a_reused_frame(model):
    frame = read_image(COFFEE)
    found = model.predict(frame)
    frame[:] = 0
    assert found.draw() == model.predict(COFFEE).draw()


def test_conf_and_classes_select(model):
    everything = model.predict(COFFEE, conf=0.05)
    cut = float(everything.scores[1:3].mean())
    assert model.predict(COFFEE, conf=cut).names.tolist() == everything.names[:2].tolist()
    chosen = model.predict(COFFEE, conf=0.05, classes=["Spoon", "dining_table"])
    assert set(chosen.names) == {"spoon", "dining table"}
    assert len(model.predict(COFFEE, classes="giraffe")) == 0


def test_only_objects_that_pass_reach_the_mask_head(model, monkeypatch):
    head, asked = model._pipeline.detector.head, []
    run = head.map
    monkeypatch.setattr(head, "map", lambda *rows: asked.append(len(rows[0])) or run(*rows))
    assert len(model.predict(COFFEE, classes="cup")) == 1
    assert len(model.predict(COFFEE, conf=1)) == 0
    assert asked == [1]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"conf": 50}, "from 0 to 1"), ({"classes": ["persn"]}, "did you mean person")],
)
def test_bad_options_are_named(model, options, message):
    with pytest.raises(CrispsegError, match=message):
        model.predict(COFFEE, **options)


@pytest.mark.parametrize("size", [(1, 1), (17, 4000), (4000, 17), (333, 517)])
def test_any_shape_works(model, size):
    pixels = cv2.resize(read_image(COFFEE), size[::-1])
    found = model.predict(pixels, conf=0)
    assert len(found)
    assert found.size == size
    assert ((found.boxes >= 0) & (found.boxes <= size[::-1] * 2)).all()


def test_an_enlarged_photo_gives_the_enlarged_mask(model):
    pixels = read_image(COFFEE)
    small = best(model.predict(pixels), "cup").masks[0]
    large = best(model.predict(cv2.resize(pixels, None, fx=6, fy=6)), "cup").masks[0]
    assert large.iou(Mask.from_array(small.to_array().repeat(6, 0).repeat(6, 1))) > 0.96


def test_threads_can_share_a_model(model):
    photos = [read_image(COFFEE), read_image(COFFEE)[:, ::-1]] * 2
    expected = [found.masks for found in model.predict(photos)]
    with ThreadPoolExecutor(4) as pool:
        assert [found.masks for found in pool.map(model.predict, photos)] == expected


@pytest.mark.parametrize("device", ["cpu", *["cuda"] * torch.cuda.is_available()])
def test_openvino_agrees_with_plain_pytorch(model, monkeypatch, device):
    exact = crispseg.load("detr", device="cpu", precision="float32")
    monkeypatch.setattr(Runtime, "load", lambda _, *graph: TorchGraph(build(*graph), device))
    plain = crispseg.load("detr").predict(COFFEE, conf=0.5)
    for fast, iou, gap in ((exact, 0.995, 0.005), (model, 0.93, 0.05)):
        found = fast.predict(COFFEE, conf=0.5)
        for name in ("cup", "spoon"):
            assert best(found, name).masks[0].iou(best(plain, name).masks[0]) > iou
            assert abs(best(found, name).scores - best(plain, name).scores) < gap


@pytest.fixture
def compile_cache_copy(model, compile_cache, tmp_path, monkeypatch):
    """A cache with the model's graphs, to which no other worker writes."""
    (directory := tmp_path / "compiled").mkdir()
    for name in "detr", "deblurrer", "refiner":
        for file in compile_cache.glob(f"{name}-*"):
            shutil.copy(file, directory)
    monkeypatch.setenv("CRISPSEG_CACHE", str(directory))
    return directory


def test_a_cached_model_needs_no_pytorch_hub_or_compiling(compile_cache_copy):
    before = {file: file.stat().st_mtime_ns for file in compile_cache_copy.iterdir()}
    script = (
        "import sys, numpy, crispseg; model = crispseg.load('detr', device='cpu');"
        "[model.predict(numpy.zeros((90, width, 3), 'uint8')) for width in (50, 200)];"
        "print({'torch', 'huggingface_hub', 'transformers'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("set()\n", "")
    assert before == {file: file.stat().st_mtime_ns for file in compile_cache_copy.iterdir()}


def test_a_damaged_cache_is_compiled_again(model, compile_cache_copy, capsys):
    for file in compile_cache_copy.glob("refiner-*"):
        blob = bytearray(file.read_bytes())
        blob[len(blob) // 2] ^= 0xFF
        file.write_bytes(blob)
    assert crispseg.load("detr", device="cpu").predict(COFFEE).masks == model.predict(COFFEE).masks
    assert "Compiling refiner" in capsys.readouterr().err


def test_a_model_folder_opens_and_its_damage_is_named(model, tmp_path):
    folder = shutil.copytree(SHIPPED, tmp_path / "copy")
    assert crispseg.load(folder, device="cpu").predict(COFFEE).masks == model.predict(COFFEE).masks
    (folder / "detr-head.safetensors").write_bytes(b"half a file")
    with pytest.raises(CrispsegError, match=r"detr-head\.safetensors is missing or damaged"):
        crispseg.load(folder, device="cpu")
    (folder / "crispseg.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(CrispsegError, match="newer crispseg"):
        crispseg.load(folder)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 10}, "size must be"),
        ({"device": "tpu"}, "no device 'tpu'"),
        ({"device": "cpu", "precision": "int4"}, "int8 or float32"),
        ({"model": "./no/such/folder"}, "unknown model"),
        ({"detector": COFFEE.parent}, "has no preprocessor_config.json"),
    ],
)
def test_bad_load_options_are_named(options, message):
    with pytest.raises(CrispsegError, match=message):
        crispseg.load(**options)


def test_the_shipped_weights_stay_small():
    assert sum(file.stat().st_size for file in SHIPPED.iterdir()) <= 35_000_000
