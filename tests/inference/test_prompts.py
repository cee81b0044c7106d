import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from crispseg.inference.prompts import crop_features
from crispseg.training.windows import crop


@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 24))
def test_cropping_a_whole_map_is_an_antialiased_resize(height, width, side):
    maps = torch.rand(2, 3, height, width, generator=torch.Generator().manual_seed(0))
    got = crop(maps, torch.tensor([[[0.0, 0, width, height]]] * 2), side)
    expected = F.interpolate(maps, (side, side), mode="bilinear", antialias=True)
    # Where the filter hangs far over the map's edge it fades instead.
    down, across = (1 + side // (2 * length) for length in (height, width))
    inner = (..., slice(down, side - down), slice(across, side - across))
    torch.testing.assert_close(got[inner], expected[inner], atol=1e-4, rtol=0)


def test_a_crop_reads_pixel_centres_and_is_zero_off_the_map():
    ramp = (torch.arange(8) + 0.5).expand(1, 1, 8, 8)
    inside, outside = crop(ramp, torch.tensor([[[1.0, 1, 5, 5], [20, 20, 30, 30]]]), 2)
    assert inside[0].tolist() == [[2, 4], [2, 4]]
    assert not outside.any()


@given(st.floats(-30, 30), st.floats(-30, 30), st.floats(0.1, 60), st.floats(0.1, 60))
def test_prediction_crops_as_training_does(left, top, width, height):
    level = np.random.default_rng(0).random((5, 21, 28), np.float32)
    windows = np.float32([[left, top, left + width, top + height], [0, 0, 28, 21]])
    expected = crop(torch.tensor(level)[None], torch.tensor(windows)[None], 8)
    assert np.abs(crop_features(level, windows, 8) - expected.numpy()).max() < 1e-4
