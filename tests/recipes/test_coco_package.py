"""A `nano` with random weights, packaged as the recipe packages trained ones."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import crispseg
from crispseg.inference import finding, loading
from crispseg.inference.finding import find_folder
from crispseg.inference.runtimes import Runtime
from crispseg.inference.runtimes.pytorch import TorchGraph
from crispseg.media import read_image
from crispseg.model_folder import DETR, SHIPPED, TrainedFolder
from crispseg.models.detectors.coco import CocoDetector
from crispseg.models.graphs import build
from crispseg.models.heads.prompted import PromptedHead
from crispseg.models.stored import graph_names, stored_graph
from crispseg.training_images import TrainingImages
from recipes.coco import package
from tests.samples import COFFEE

pytestmark = pytest.mark.xdist_group("coco_package")
CUP = 41
IMAGES = read_image(COFFEE)[None, :384:3, 100:580:3].copy()


@pytest.fixture(scope="module")
def trained_detector():
    torch.manual_seed(0)
    detector = CocoDetector("nano")
    for module in detector.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 0.9
    with torch.no_grad():
        detector.head.classes[2][1].bias[CUP] = 5
        detector(torch.from_numpy(np.concatenate([IMAGES, IMAGES[:, ::-1]])))  # Sets statistics.
    return detector.eval()


@pytest.fixture(scope="module")
def weights_directory(tmp_path_factory, trained_detector):
    run, data, output = (tmp_path_factory.mktemp(name) for name in ("run", "data", "weights"))
    state = trained_detector.state_dict(prefix="nano.")
    neck = {key: state.pop(key) for key in list(state) if key.startswith("nano.neck.")}
    save_file(state, run / "detectors.safetensors")
    head = PromptedHead()
    torch.nn.init.constant_(head.correction.bias, 20)  # Random weights would give empty masks.
    save_file(neck | head.state_dict(prefix="nano.head."), run / "mask-heads.safetensors")
    (data / "images").mkdir()
    shutil.copy(COFFEE, data / "images/000000000009.jpg")
    image = {"id": 3, "file_name": "000000000009.jpg", "complete": True}
    cup = {"image_id": 3, "category_id": 47, "bbox": [170, 20, 240, 270]}
    (data / "annotations.json").write_text(json.dumps({"images": [image], "annotations": [cup]}))
    shutil.copytree(SHIPPED, output, dirs_exist_ok=True)
    package.main(run, data, data / "images", out=output, models=("nano",), size=160)
    return output


@pytest.fixture
def nano(weights_directory, monkeypatch):
    monkeypatch.setattr(finding, "SHIPPED", weights_directory)
    return find_folder("nano")


def test_packaged_weights_give_the_trained_outputs(nano, trained_detector):
    with torch.no_grad():
        expected = trained_detector(torch.from_numpy(IMAGES))
    outputs = TorchGraph(build(nano, "nano"), "cpu")(IMAGES)
    for output, reference in zip(outputs, expected, strict=True):
        assert np.linalg.norm(output - reference.numpy()) < 0.1 * reference.norm()


def test_the_int8_plan_keeps_the_boxes(nano):
    quantized = TorchGraph(stored_graph(nano, "nano", nano.int8_plan("nano"))[0], "cpu")
    expected = TorchGraph(build(nano, "nano"), "cpu")(IMAGES)[1]
    assert 0 < np.linalg.norm(quantized(IMAGES)[1] - expected) < 0.1 * np.linalg.norm(expected)


def test_it_predicts_with_only_its_own_graphs(nano):
    model = loading.assemble(nano, Runtime("cpu", "float32", pytorch=True))
    instances = model.predict(IMAGES[0])
    assert (model.size, instances.size) == (160, IMAGES.shape[1:3])
    assert set(instances.names) == {"cup"}
    assert set(graph_names(nano)) - set(graph_names(find_folder("detr"))) == {"nano", "nano-head"}
    assert "detr" not in graph_names(nano)


def test_it_records_both_sets_of_training_images(nano):
    assert nano.settings.training_images.get_coco_ids() == {3, 9}
    dense = TrainingImages.from_coco_ids(range(10, 5000, 5))
    assert (len(dense.coco_id_bitmap), dense.coco_ids) == (625, b"")
    assert (dense | nano.settings.training_images).get_coco_ids() == {3, 9, *range(10, 5000, 5)}


def test_a_name_needs_packaged_weights_and_a_directory_wins(nano, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(crispseg.CrispsegError, match="unknown model 'base'"):
        find_folder("base")
    shutil.copytree(tiny("condinst"), "nano")
    assert isinstance(find_folder("nano"), TrainedFolder)


def test_another_detector_replaces_detr_whatever_the_default(nano, monkeypatch):
    monkeypatch.setattr(finding, "DEFAULT_MODEL", "nano")
    monkeypatch.setattr(loading, "assemble", lambda directory, *_: directory.settings.detector)
    assert (crispseg.load(), crispseg.load(detector=DETR)) == ("nano", "detr")
    with pytest.raises(crispseg.CrispsegError, match="nano finds its own boxes"):
        crispseg.load("nano", detector=DETR)


def test_float16_leaves_scores_and_box_distributions_in_float32(nano):
    network, dtypes = build(nano, "nano"), []
    network.detector.head.register_forward_hook(lambda *x: dtypes.extend(y.dtype for y in x[2]))
    TorchGraph(network, "cpu", half=True)(IMAGES[:, :64, :64].copy())
    assert dtypes == [torch.float32, torch.float32]
