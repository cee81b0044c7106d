import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from msgspec import structs
from PIL import Image

import crispseg
from crispseg.datasets import Sample
from crispseg.errors import CrispsegError
from crispseg.exporting import calibration, writing
from crispseg.exporting.destination import staged
from crispseg.exporting.photos import training_photos
from crispseg.inference.batch import describe
from crispseg.inference.finding import find_folder
from crispseg.inference.loading import assemble
from crispseg.inference.runtimes import Runtime, back_end
from crispseg.media import image_size
from crispseg.model_folder import SHIPPED
from crispseg.models.networks.base import PHOTO
from crispseg.training import int8
from crispseg.training.starts import read_start
from tests.samples import COFFEE
from tests.stubs import command
from tests.tiny import assert_same, photos
from tests.training.scenes import write_dataset

FORMATS = ["onnx", "openvino"]


@pytest.fixture
def reuse_image_graph(exported, monkeypatch):
    """The tiny R-CNN models have the same image graph, which has no layer wide enough for int8."""
    image_file, write_graph = (
        exported("refinemask", "onnx") / "graphs/image.onnx",
        writing._write_graph,
    )

    def write_or_copy(source, name, plan, format, output_directory):
        if (name, format) == ("image", "onnx"):
            shutil.copy(image_file, output_directory)
        else:
            write_graph(source, name, plan, format, output_directory)

    monkeypatch.setattr(writing, "_write_graph", write_or_copy)


@pytest.fixture
def copy(exported, tmp_path):
    return shutil.copytree(exported("condinst", "onnx"), tmp_path / "copy")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("data"), range(4), [4, 5])


def content(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(
    ("arch", "format"),
    [
        *((arch, "onnx") for arch in ("crisp", "condinst", "refinemask")),
        ("condinst", "openvino"),  # Every other graph is converted for OpenVINO whenever it runs.
    ],
)
def test_an_export_predicts_as_its_source(tiny, exported, arch, format):
    source = assemble(find_folder(tiny(arch)), Runtime("cpu", "float32", pytorch=True))
    model = crispseg.load(exported(arch, format))
    assert (model.classes, model.category_ids, model.conf) == (source.classes, (7, 9), source.conf)
    for pixels in photos()[:2]:
        found = model.predict(pixels)
        assert len(found)
        assert_same(found, source.predict(pixels))
    assert not len(model.predict(np.zeros((40, 300, 3), np.uint8), conf=1))


def test_an_onnx_graph_contains_no_local_path(copy):
    assert str(SHIPPED.parent).encode() not in (copy / "graphs/image.onnx").read_bytes()


@pytest.mark.parametrize(("format", "other"), [("onnx", "openvino"), ("openvino", "onnxruntime")])
def test_an_export_needs_no_pytorch_and_no_network(exported, format, other):
    script = f"""
import os, sys
sockets = []
sys.addaudithook(lambda event, _: event.startswith("socket.") and sockets.append(event))
sys.modules |= dict.fromkeys(["torch", "onnx", "huggingface_hub", "safetensors", {other!r}])
import crispseg
model = crispseg.load(sys.argv[1])
print(len(model.predict(sys.argv[2])) > 0, sockets, [x for x in os.environ if "TELEMETRY" in x])
try:
    model.refine(sys.argv[2], boxes=[[9, 9, 99, 99]])
except crispseg.CrispsegError as error:
    print(error)
"""
    folder = exported("condinst", format)
    empty = {"PYTHONPATH": str(SHIPPED.parents[1]), "CRISPSEG_CACHE": str(folder / "none")}
    done = subprocess.run(
        [sys.executable, "-c", script, folder, COFFEE], env=empty, capture_output=True, text=True
    )
    opt_out = "ORT_DISABLE_TELEMETRY" if format == "onnx" else "OPENVINO_TELEMETRY_OPTOUT"
    assert done.stdout.startswith(f"True [] ['{opt_out}']\n"), done.stderr
    assert done.stdout.endswith(f"run: pip install {'openvino' if format == 'onnx' else 'torch'}\n")


@pytest.mark.parametrize(("format", "mark"), [("onnx", b"Quantize"), ("openvino", b"FakeQuantize")])
def test_int8_is_calibrated_on_the_photos(tiny, data, reuse_image_graph, tmp_path, format, mark):
    options = "--format", format, "--int8", data, "--out", tmp_path
    assert command("export", "--model", tiny("maskrcnn"), *options) == 0
    assert mark in max(tmp_path.glob("graphs/boxes.*")).read_bytes()
    assert crispseg.load(tmp_path).precision == "int8"


def test_int8_that_changes_the_objects_is_refused(
    tiny, data, reuse_image_graph, tmp_path, monkeypatch
):
    monkeypatch.setattr(int8, "HEADROOM", 1e-3)
    with pytest.raises(CrispsegError, match="refused: in int8"):
        crispseg.export(tiny("maskrcnn"), format="onnx", int8=data, out=tmp_path / "a/b")
    assert not content(tmp_path)


def test_detr_gets_ranges_only_for_graphs_that_the_photos_reach():
    source = find_folder("detr")
    small = type(source)(SHIPPED, structs.replace(source.settings, size=160, conf=0.3))
    plans = calibration.int8_plans(small, [], [Sample(COFFEE, image_size(COFFEE))])
    assert plans.keys() >= {"detr", "detr-head"}
    assert "mobilenet-head" not in plans
    for name, plan in plans.items():
        shipped = source.int8_plan(name)
        assert plan.outputs.keys() == shipped.outputs.keys()
        assert plan.outputs != shipped.outputs


def test_a_graph_that_kept_its_exported_size_is_refused(tiny, copy, monkeypatch):
    class Network(torch.nn.Module):
        def forward(self, image):
            return (image.float() * (2 if image.shape[1] > 256 else 1),)

    monkeypatch.setattr(writing, "stored_graph", lambda *_: (Network().eval(), (PHOTO,)))
    before = content(copy)
    with pytest.raises(CrispsegError, match="refused: its graph image is off by"):
        crispseg.export(tiny("condinst"), format="onnx", out=copy)
    assert content(copy) == before


def test_only_an_export_is_replaced_and_resuming_notices(exported, copy):
    before, other = describe([copy]), exported("condinst", "openvino")
    (copy / ".crispseg-export-killed").mkdir()
    with staged(copy) as scratch:
        shutil.copytree(other, scratch, dirs_exist_ok=True)
    assert sorted(content(copy).values(), key=str) == sorted(content(other).values(), key=str)
    assert describe([copy]) != before

    (copy / "graphs/mine.txt").touch()
    with pytest.raises(CrispsegError, match=r"holds graphs.mine\.txt"):
        crispseg.export(format="onnx", out=copy)


def test_a_file_that_openvino_cannot_save_is_not_blamed_on_the_format(tmp_path):
    (tmp_path / "branch.bin").mkdir()
    network, inputs = torch.nn.ReLU(), [((1, 4), torch.float32)]
    with pytest.raises(OSError, match="full disk"):
        back_end("openvino").write_graph(network, inputs, tmp_path / "branch.xml")


@pytest.mark.parametrize("file", ["graphs/masks.onnx", "export.json"])
@pytest.mark.parametrize("lost", [False, True])
def test_a_damaged_file_is_named(copy, file, lost):
    damaged = bytearray((copy / file).read_bytes())
    damaged[-2] ^= 1
    (copy / file).unlink() if lost else (copy / file).write_bytes(damaged)
    with pytest.raises(CrispsegError, match=f"{file.removeprefix('graphs/')}.* the model again"):
        crispseg.load(copy)


def test_what_an_export_cannot_do_is_named(tiny, copy, tmp_path):
    source = tiny("condinst")
    for message, attempt in {
        "cannot be trained": lambda: read_start(copy),
        "runs in float32 on the cpu": lambda: crispseg.load(copy, device="cuda"),
        "which runs in float32": lambda: crispseg.load(copy, precision="int8"),
        "already an export": lambda: crispseg.export(copy, format="onnx", out=tmp_path / "a"),
        "choose from onnx": lambda: crispseg.export(format="coreml", out=tmp_path / "a"),
        "not a loaded": lambda: crispseg.export(crispseg.load(copy), format="onnx", out=copy),
        "did not write": lambda: crispseg.export(source, format="onnx", out=source),
        "it is a file": lambda: crispseg.export(format="onnx", out=copy / "export.json"),
    }.items():
        with pytest.raises(CrispsegError, match=message):
            attempt()


def test_a_missing_runtime_gives_the_install_command(copy, monkeypatch):
    monkeypatch.delitem(sys.modules, back_end("onnx").__name__)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(CrispsegError, match="pip install onnxruntime"):
        crispseg.load(copy)


def test_calibration_never_sees_validation_photos(data, tmp_path):
    def stems(path):
        return sorted(sample.path.stem for sample in training_photos(path, None))

    bare = shutil.copytree(data, tmp_path / "bare", ignore=shutil.ignore_patterns("*.json"))
    assert stems(data) == stems(bare) == list("0123")
    for path in data / "val", bare / "val":
        with pytest.raises(CrispsegError, match="has 0; give more"):
            stems(path)
    for number in range(40):
        Image.new("RGB", (8, 8)).save(bare / f"more{number}.png")
    assert len(set(stems(bare))) == 32
