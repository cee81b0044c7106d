import json
import os
import shutil
import subprocess
import sys
from functools import cache

import cv2
import numpy as np
import pytest
import transformers

import crispseg
from crispseg.detector_config import ConversionError
from crispseg.exporting import writing
from crispseg.inference import compiled_detector, detectors
from crispseg.inference.compiled_detector import CompiledDetector, build_detector_graph
from crispseg.inference.runtimes import Runtime
from crispseg.inference.runtimes.pytorch import TorchGraph
from crispseg.media import read_image
from crispseg.models.detectors.pretrained import PretrainedDetector
from crispseg.structures.coco_classes import COCO_CLASSES
from tests.samples import COFFEE
from tests.stubs import command
from tests.tiny_detectors import build_d_fine, build_rf_detr, build_rt_detr_v2, write_detector

CPU = Runtime("cpu", "float32")


@pytest.fixture(scope="module")
def get_checkpoint(tmp_path_factory):
    return cache(lambda build: write_detector(build, tmp_path_factory.mktemp("detector")))


@pytest.fixture
def checkpoint_copy(get_checkpoint, tmp_path):
    return shutil.copytree(get_checkpoint(build_rf_detr), tmp_path / "copy")


def update_processor(directory, **settings):
    file = directory / "preprocessor_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


def assert_matches_transformers(detector, directory):
    # An input that needs no resize, whose rounding is tested separately.
    image = cv2.resize(read_image(COFFEE), detector._config.input_size[::-1])
    expected = PretrainedDetector(directory, "reference", "cpu")(image, 0)
    for column, expected_column in zip(detector(image, 0), expected, strict=True):
        np.testing.assert_allclose(column, expected_column, atol=1e-4)


def run_without_pytorch(script, *arguments):
    prefix = (
        "import sys; sys.modules |= dict.fromkeys(['torch', 'transformers']); import crispseg\n"
    )
    result = subprocess.run(
        [sys.executable, "-c", prefix + script, *arguments],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_compiled_detections_match_transformers(get_checkpoint):
    detector = detectors._load_detector(get_checkpoint(build_rf_detr), CPU)
    assert isinstance(detector, CompiledDetector)
    assert_matches_transformers(detector, get_checkpoint(build_rf_detr))


def test_the_d_fine_graph_matches_transformers(get_checkpoint):
    """In PyTorch, since a third conversion would exceed the suite's time budget."""
    network = build_detector_graph(get_checkpoint(build_d_fine), "detector")
    detector = CompiledDetector(TorchGraph(network, "cpu"), network.config)
    assert compiled_detector.is_convertible(get_checkpoint(build_d_fine))
    assert_matches_transformers(detector, get_checkpoint(build_d_fine))


@pytest.mark.parametrize("shape", [(30, 41), (301, 77)])
@pytest.mark.parametrize(
    ("build", "settings", "tolerance"),
    [
        (build_rt_detr_v2, {}, 1 / 255),  # Pillow and PyTorch round their filters differently.
        (
            build_rt_detr_v2,
            {"do_normalize": True, "do_rescale": False, "image_std": [9] * 3},
            1 / 9,
        ),
        (build_rf_detr, {}, 0),
    ],
)
def test_network_input_matches_the_processor(
    get_checkpoint, tmp_path, shape, build, settings, tolerance
):
    directory = shutil.copytree(get_checkpoint(build), tmp_path / "copy")
    update_processor(directory, **settings)
    image = np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8)
    network, inputs = build_detector_graph(directory, "detector"), []
    network.network.register_forward_pre_hook(lambda _, arguments: inputs.extend(arguments))
    CompiledDetector(TorchGraph(network, "cpu"), network.config)(image, 0)
    processor = transformers.AutoImageProcessor.from_pretrained(directory)
    expected = processor(image, return_tensors="pt")["pixel_values"]
    np.testing.assert_allclose(inputs[0], expected, atol=tolerance + 2e-4)


@pytest.mark.parametrize(("build", "couch_index"), [(build_d_fine, 57), (build_rf_detr, 63)])
def test_contiguous_and_sparse_logits_get_coco_ids(get_checkpoint, monkeypatch, build, couch_index):
    config = build_detector_graph(get_checkpoint(build), "detector").config
    scores = np.zeros((2, len(config.names)), np.float32)
    scores[0, couch_index] = 1
    boxes = np.full((2, 4), 0.5, np.float32)
    detector = CompiledDetector(lambda _: (scores, boxes), config)
    monkeypatch.setattr(detectors, "load_compiled_detector", lambda *_: detector)
    other = crispseg.load(detector=get_checkpoint(build), device="cpu")
    predictions = other.predict(COFFEE, conf=0.01)
    assert other.category_ids == tuple(COCO_CLASSES)
    assert [other.category_ids[label] for label in predictions.labels] == [63]
    assert predictions.boxes.tolist() == [[150, 100, 450, 300]]


def test_a_cached_detector_needs_neither_pytorch_nor_transformers(get_checkpoint):
    directory = get_checkpoint(build_rf_detr)
    expected = crispseg.load(detector=directory, device="cpu").predict(COFFEE, conf=0).scores
    script = "model = crispseg.load(detector=sys.argv[1], device='cpu')\n"
    script += "print(model.predict(sys.argv[2], conf=0).scores.tolist())"
    assert len(expected)
    assert run_without_pytorch(script, directory, COFFEE) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("file", ["config.json", "preprocessor_config.json", "model.safetensors"])
def test_a_changed_checkpoint_misses_the_cache(checkpoint_copy, monkeypatch, file):
    def raise_cache_miss(*_):
        raise LookupError

    compiled_detector.load_compiled_detector(checkpoint_copy, "detector")
    monkeypatch.setattr(compiled_detector, "build_detector_graph", raise_cache_miss)
    compiled_detector.load_compiled_detector(checkpoint_copy, "detector")
    with (checkpoint_copy / file).open("ab") as stream:
        stream.write(b" ")
    with pytest.raises(LookupError):
        compiled_detector.load_compiled_detector(checkpoint_copy, "detector")


def test_an_unsupported_processor_runs_in_pytorch_and_is_not_exported(checkpoint_copy, capsys):
    update_processor(checkpoint_copy, size={"shortest_edge": 64, "longest_edge": 96})
    assert isinstance(detectors._load_detector(checkpoint_copy, CPU), PretrainedDetector)
    assert "runs in PyTorch: its image processor must resize" in capsys.readouterr().err
    with pytest.raises(crispseg.CrispsegError, match="to onnx: its image processor must resize"):
        crispseg.export(detector=checkpoint_copy, format="onnx", out=checkpoint_copy / "export")
    assert not (checkpoint_copy / "export").exists()


def test_the_conversion_check_ignores_query_order_but_not_values(get_checkpoint):
    network = build_detector_graph(get_checkpoint(build_rf_detr), "detector")
    graph = TorchGraph(network, "cpu")
    network.check_conversion(lambda image: [output[::-1] for output in graph(image)])
    for factor in 1.01, np.nan:
        with pytest.raises(ConversionError):
            network.check_conversion(lambda image, x=factor: [x * y for y in graph(image)])


def test_an_exported_detector_matches_transformers(get_checkpoint, tmp_path, monkeypatch):
    # The other graphs take long to convert, and are those of every export.
    monkeypatch.setattr(writing, "_write_graph", lambda _, name, *__: names.append(name))
    directory, names = get_checkpoint(build_rt_detr_v2), []
    assert command("export", "--detector", directory, "--format", "onnx", "--out", tmp_path) == 0
    assert {"mobilenet", "mobilenet-head", "refiner"} <= set(names)
    assert not any("detr" in name for name in names)

    load = Runtime.load
    monkeypatch.setattr(Runtime, "load", lambda *x: load(*x) if x[-1] == "detector" else None)
    model = crispseg.load(tmp_path)
    assert model.category_ids == tuple(COCO_CLASSES)
    assert_matches_transformers(model._pipeline.detector._detector, directory)
    (tmp_path / "graphs/detector.json").write_text("{}")
    with pytest.raises(crispseg.CrispsegError, match=r"detector\.json is missing or damaged"):
        crispseg.load(tmp_path)


def test_export_rejects_unsupported_detector_options(checkpoint_copy, tiny, tmp_path):
    options = {"detector": checkpoint_copy, "format": "onnx", "out": tmp_path / "export"}
    with pytest.raises(crispseg.CrispsegError, match="drop int8"):
        crispseg.export(int8=tmp_path, **options)
    with pytest.raises(crispseg.CrispsegError, match="drop the detector"):
        crispseg.export(tiny("condinst"), **options)
    (checkpoint_copy / "config.json").write_text('{"model_type": "yolos"}')
    with pytest.raises(crispseg.CrispsegError, match="must be one of d_fine"):
        crispseg.export(**options)
