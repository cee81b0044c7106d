"""What a release stored must open in every later one. Never change `stored/`; add to it."""

import hashlib
import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch

import crispseg
from crispseg.models.networks import make_network
from crispseg.options import ARCHITECTURES
from crispseg.structures import Mask
from crispseg.training.launch import run
from crispseg.training.run_folder import read_checkpoint
from tests.training.scenes import draw, write_dataset

FORMAT_1 = Path(__file__).parent / "stored" / "format-1"
"""A run of `condinst` on two drawn photos, and a digest of each architecture's tensors."""

pytestmark = pytest.mark.xdist_group("stored")


def assert_finds_the_shapes(model):
    pixels, objects = draw(0)
    found = model.predict(pixels)
    assert (model.classes, model.category_ids) == (("disc", "wedge"), (7, 9))
    for true in objects:
        assert found[found.labels == true.label].masks[0].iou(true.mask()) > 0.8


def test_a_model_folder_of_format_1_predicts():
    assert_finds_the_shapes(crispseg.load(FORMAT_1, device="cpu"))


def test_a_checkpoint_of_format_1_resumes(tmp_path, skip_compilation):
    skip_compilation()  # The previous test converts the same graphs.
    directory = shutil.copytree(FORMAT_1, tmp_path / "run")
    data = write_dataset(tmp_path, [0, 1], [0, 1])
    (directory / "model.safetensors").unlink()  # So that the model is the checkpoint's.
    steps = read_checkpoint(directory)["step"] + 1
    model = crispseg.train(data, out=directory, resume=True, steps=steps, device="cpu")
    assert_finds_the_shapes(model)


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    """Models, exports and an interrupted run of format 1, with their dataset and predictions."""
    directory = tmp_path_factory.mktemp("format-1")
    with tarfile.open(FORMAT_1.with_name("format-1-archive") / "fixtures.tar.xz") as file:
        file.extractall(directory)
    return directory


@pytest.mark.parametrize(
    "name",
    [
        *("crisp", "condinst", "maskrcnn", "maskrcnn-crf", "refinemask"),
        *("maskrcnn-int8", "crisp-onnx", "refinemask-openvino"),
    ],
)
def test_a_format_1_model_gives_its_stored_predictions(archive, name, skip_compilation):
    if name in ARCHITECTURES:  # Compiling takes seconds, and the training tests cover it.
        skip_compilation()
    model = crispseg.load(archive / name, device="cpu")
    # Integer kernels differ between processors.
    tolerance, min_iou = (0.03, 0.97) if name.endswith("int8") else (1e-3, 0.995)
    for image, expected in json.loads((archive / f"{name}.json").read_bytes()).items():
        instances = model.predict(archive / "data" / image)
        assert instances.labels.tolist() == expected["labels"]
        np.testing.assert_allclose(instances.scores, expected["scores"], atol=tolerance)
        np.testing.assert_allclose(instances.boxes, expected["boxes"], atol=50 * tolerance)
        for mask, rle in zip(instances.masks, expected["masks"], strict=True):
            assert mask.iou(Mask.from_rle(rle)) >= min_iou


def test_an_interrupted_format_1_crisp_run_resumes(archive):
    directory = archive / "crisp-interrupted"
    before = read_checkpoint(directory)
    run(archive / "data", {}, out=directory, resume=True, device="cpu")
    after = read_checkpoint(directory)
    assert (before["step"], after["step"]) == (3, 4)
    optimizer_steps = {int(x["step"]) for x in after["learner"]["optimizer0"]["state"].values()}
    assert max(optimizer_steps) == 4
    weights = (x["learner"]["network"]["detector.box.weight"] for x in (before, after))
    assert 0 < torch.sub(*weights).abs().max() < 0.05


def layout(arch):
    state = make_network(ARCHITECTURES[arch](), classes=2).state_dict()
    shapes = sorted((name, *tensor.shape) for name, tensor in state.items())
    return hashlib.sha256(repr(shapes).encode()).hexdigest()


@pytest.mark.parametrize(
    ("arch", "digest"), json.loads((FORMAT_1 / "layouts.json").read_bytes()).items()
)
def test_every_architecture_has_the_tensors_of_format_1(arch, digest):
    assert layout(arch) == digest, "a stored model would no longer load: add a migration"
