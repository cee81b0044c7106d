import math
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import reference
from crispseg.inference import crf as crf_module
from crispseg.inference.crf import Crf
from crispseg.training.crf_fit import fit

crfs = st.builds(
    Crf,
    omega=st.sampled_from([0.002, 0.02]),
    position_scale=st.sampled_from([0, 80, 2]),
    window=st.sampled_from([3, 7, 11]),
    iterations=st.integers(1, 3),
    pooling=st.sampled_from([1, 1, 2, 4]),
    start=st.sampled_from(["reference", "tanh"]),
)


def scene(seed, height, width):
    random = np.random.default_rng(seed)
    logits = cv2.resize(random.normal(1, 2, (3, 3)).astype(np.float32), (width, height))
    return logits, random.integers(100, 130, (height, width, 3), np.uint8)


def planes(pixels):
    return pixels.transpose(2, 0, 1).astype(np.float32)


def test_the_kernel():
    assert Crf().kernel(0, 0) == 13
    assert Crf().kernel(1, 13**2) == pytest.approx(8.90319, abs=1e-5)


@pytest.mark.parametrize(
    ("start", "expected"), [("reference", [1.8, -0.6]), ("tanh", [1.65990, -0.74010])]
)
def test_one_step_on_two_pixels(start, expected):
    flat = Crf(1.0, math.inf, 0.0, iterations=1, pooling=1, start=start)
    beliefs = flat(np.float32([[2, -1]]), np.zeros((3, 1, 2), np.float32))
    assert beliefs[0].tolist() == pytest.approx(expected, abs=1e-5)


@given(crfs, st.integers(0, 99), st.integers(1, 21), st.integers(1, 21))
def test_shifted_slices_equal_unfolding_in_both_libraries(crf, seed, height, width):
    logits, pixels = scene(seed, height, width)
    tensors = torch.from_numpy(logits), torch.from_numpy(planes(pixels))
    expected = reference.convcrf(crf, *tensors)
    np.testing.assert_allclose(crf(logits, planes(pixels)), expected, atol=2e-3)
    np.testing.assert_allclose(crf(*tensors, torch), expected, atol=2e-3)


@given(crfs, st.integers(0, 99))
def test_tiles_on_the_outline_give_the_whole_result(crf, seed):
    crf, (logits, pixels) = replace(crf, window=3, omega=0.2), scene(seed, 70, 53)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(crf_module, "TILE", 16)
        tiled = crf.mask(logits, pixels)
    whole = crf(logits, planes(pixels))
    assert (tiled == (whole >= 0))[abs(whole) > 1e-3].all()


def test_fitting_learns_to_move_an_outline_onto_an_edge():
    x = np.broadcast_to(np.arange(16, dtype=np.float32), (16, 16))
    truth = x >= 8
    tiles = torch.tensor(np.float32([*[200 * truth] * 3, 0.5 * (x - 9.5), truth]))[:, None]
    start = Crf(omega=0.002, window=7, iterations=2, pooling=1, start="tanh")
    fitted = fit(start, tiles, np.random.default_rng(0), math.inf)

    def wrong(crf):
        return ((crf(tiles[3, 0].numpy(), tiles[:3, 0].numpy()) >= 0) != truth).sum()

    assert wrong(fitted) == 0 < wrong(start)
