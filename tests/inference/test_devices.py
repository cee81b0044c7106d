"""What a GPU does differently, run by PyTorch on the CPU and held equal to the NumPy path."""

from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from crispseg.errors import CrispsegError
from crispseg.inference import Job
from crispseg.inference.finding import find_folder
from crispseg.inference.loading import assemble
from crispseg.inference.prompts import crop_features
from crispseg.inference.pyramid import Pyramid
from crispseg.inference.runtimes import Runtime, pytorch
from crispseg.inference.runtimes.pytorch import TorchGraph, finish_on_device
from crispseg.inference.suppression import apply_mask_nms
from crispseg.media import read_image
from crispseg.models.networks import read_network
from crispseg.training.validation import pipeline_of
from tests.samples import COFFEE
from tests.tiny import assert_same, photos


def on_device(model, precision="float32", size=None):
    return assemble(find_folder(model), Runtime("cpu", precision, pytorch=True), size)


def record(graph):
    """The first input's shape in each call of the graph's network."""
    shapes = []
    graph._network.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    return shapes


@pytest.mark.parametrize("arch", ["crisp", "condinst", "refinemask"])
def test_a_batch_gives_what_single_photos_do_in_numpy(tiny, arch):
    folder, model = find_folder(tiny(arch)), on_device(tiny(arch))
    plain, calls = pipeline_of(read_network(folder), folder.settings), record(model._pipeline.image)
    for pixels, found in zip(photos(), model.predict(photos()), strict=True):
        assert len(found)
        assert_same(found, apply_mask_nms(plain(Pyramid(pixels), model.conf, [0, 1])))
    assert [shape[0] for shape in calls] == [2, 1]
    maps = model._pipeline.image(np.zeros((1, 64, 64, 3), np.uint8))[-3:]
    assert [torch.is_tensor(level) for level in maps] == [arch == "crisp"] * 3


def test_detr_batches_and_keeps_its_maps():
    model, coffee = on_device("detr", size=160), read_image(COFFEE)
    graph, both = model._pipeline.detector.graph, [coffee, coffee[:, ::-1]]
    calls, fast = record(graph), model.predict(both, conf=0.3)
    assert ([shape[0] for shape in calls], graph._maps) == ([2], 3)
    graph._maps = 0
    for pixels, found in zip(both, fast, strict=True):
        assert len(found)
        assert_same(found, model.predict(pixels, conf=0.3))


def test_a_job_batches_within_its_memory_and_around_a_bad_file(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(pytorch, "BATCH_PIXELS", 3 * 64 * 96)
    for number in range(10):
        Image.fromarray(np.roll(photos()[0], 9 * number, 1)).save(tmp_path / f"{number}.png")
    (tmp_path / "2.png").write_bytes(b"")
    model = on_device(tiny("condinst"))
    calls = record(model._pipeline.image)
    results = dict(Job(tmp_path, tmp_path / "out", overlay=False).run(model))
    assert [shape[0] for shape in calls] == [3, 3, 1, 2]
    assert isinstance(results.pop(tmp_path / "2.png"), CrispsegError)
    for path, found in results.items():
        assert_same(found, model.predict(path))


def test_a_batch_that_does_not_fit_runs_a_photo_at_a_time():
    class Small(nn.Module):
        def forward(self, pixels):
            if len(pixels) > 1:
                raise torch.OutOfMemoryError
            return (pixels + 1,)

    graph, inputs = TorchGraph(Small(), "cpu"), np.arange(2).reshape(2, 1, 1, 1, 1)
    graph.look_ahead(list(inputs))
    assert [graph(x)[0].item() for x in inputs] == [1, 2]


@pytest.mark.parametrize("arch", ["condinst", "refinemask"])
def test_masks_finished_on_the_device_equal_numpys(tiny, arch):
    model, finish = on_device(tiny(arch)), Mock(wraps=partial(finish_on_device, "cpu"))
    large = [pixels.repeat(5, 0).repeat(5, 1) for pixels in photos()]
    expected = model.predict(large)
    model._pipeline._head.finish = finish
    for found, plain in zip(model.predict(large), expected, strict=True):
        assert_same(found, plain, iou=0.995)
    assert finish.call_count >= sum(map(len, expected)) > 0
    assert TorchGraph(nn.Identity(), "meta").finish


def test_crops_on_the_device_equal_numpys(monkeypatch):
    monkeypatch.setattr(TorchGraph, "batch", 2)
    level = np.random.default_rng(0).normal(size=(3, 20, 30)).astype(np.float32)
    windows = np.float32([[2, 3, 4, 4.5], [-5, -3, 40, 18], [25.5, 1, 33, 29]])
    crops = crop_features(torch.tensor(level), windows, 8)
    assert torch.is_tensor(crops)
    np.testing.assert_allclose(crops, crop_features(level, windows, 8), atol=1e-5)


@pytest.mark.parametrize("arch", ["crisp", "condinst", "refinemask"])
def test_float16_leaves_boxes_and_scores_in_float32(tiny, arch):
    half, full = (on_device(tiny(arch), precision) for precision in ("float16", "float32"))
    pixels = half._pipeline.frame(Pyramid(photos()[0])).pixels
    outputs = [model._pipeline.image(pixels) for model in (half, full)]
    for place in 0, 5 if arch == "refinemask" else 1:  # Scores, and boxes.
        ours, exact = (output[place] for output in outputs)
        assert (ours != exact).any()
        assert (ours != ours.astype(np.float16)).mean() > 0.9
        np.testing.assert_allclose(ours, exact, atol=0.02 * np.abs(exact).max())
    found, expected = (model.predict(photos()[0]) for model in (half, full))
    assert max(mask.iou(expected.masks[0]) for mask in found.masks) > 0.95


def test_an_overflow_in_float16_is_named():
    graph = TorchGraph(nn.Linear(1, 1), "cpu", half=True)
    with pytest.raises(CrispsegError, match="use float32"):
        graph(np.float32([[1e6]]))


def test_float16_is_an_option_of_cuda_alone(monkeypatch):
    monkeypatch.setattr(pytorch, "usable_device", lambda device: device)
    assert Runtime.choose("cuda", None) == Runtime("cuda", "float32", pytorch=True)
    assert Runtime.choose("cuda:1", "float16").precision == "float16"
    for device in "cpu", "mps":
        with pytest.raises(CrispsegError, match=f"precision on {device} must be"):
            Runtime.choose(device, "float16")
