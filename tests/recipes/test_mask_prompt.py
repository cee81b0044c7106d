import numpy as np
import pytest
import torch

from crispseg.inference.patch import Patch
from crispseg.model_folder import SHIPPED, ModelFolder
from crispseg.models.graphs import build
from crispseg.structures import Mask
from recipes import lessons, mask_prompt
from recipes.cases import Case
from recipes.mistakes import MISTAKES, spoilt

TRUTH = Mask.from_polygons([[60, 40, 450, 70, 240, 210, 200, 400, 90, 300]], (440, 520))


@pytest.fixture(scope="module")
def scenes():
    pixels = np.dstack([255 * TRUTH.to_array().astype(np.uint8)] * 3)
    patch = Patch(np.zeros((64, 64), np.float32), (20.0, 0.0, 490.0, 440.0))
    return [(pixels, [Case(TRUTH, spoilt(TRUTH, np.random.default_rng(n)), patch) for n in (1, 2)])]


@pytest.mark.parametrize("mistake", MISTAKES)
def test_each_mistake_spoils_a_mask_but_leaves_it_recognisable(mistake):
    shares = TRUTH.to_array().astype(np.float32)
    masks = [mistake(shares, np.random.default_rng(seed)) > 0.5 for seed in range(5)]
    assert 0.6 < np.mean([Mask.from_array(mask).iou(TRUTH) for mask in masks]) < 0.999


def test_targets_lie_on_their_pixels(scenes):
    windows = lessons.stacked(lessons.windows(scenes))
    tiles = lessons.stacked(lessons.tiles(scenes, windows[3].float().numpy() / 32 - 4))
    for columns in (windows, tiles):
        pixels, _, _, truth = lessons.varied(columns, 16)
        assert ((pixels[..., 0] > 120) != (truth > 0.5)).float().mean() < 0.01


def test_training_starts_as_the_shipped_refiner_and_resumes(scenes, tmp_path, monkeypatch):
    windows = lessons.stacked(lessons.windows(scenes))
    (expected,) = build(ModelFolder.open(SHIPPED), "refiner")(*windows[:2])
    start = mask_prompt.from_the_refiner().eval()
    assert torch.allclose(start(*windows[:3]), expected, atol=1e-2)
    monkeypatch.setattr(mask_prompt, "BATCH", 2)
    counter, counts = "to_half.norm.num_batches_tracked", []
    for steps in (1, 3):
        network = mask_prompt.from_the_refiner()
        mask_prompt.fit(network, tmp_path / "run.pt", windows, mask_prompt.window_loss, steps)
        counts.append(network.get_buffer(counter) - start.get_buffer(counter))
    assert counts == [1, 3]
