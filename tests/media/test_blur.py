from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from crispseg.media.corruptions import BLURS, SEVERITIES, corrupt
from crispseg.media.kernels import blurred, random_kernel, streak


@pytest.mark.parametrize("kind", BLURS)
def test_the_corruptions_are_the_benchmarks(kind):
    """The file holds what imagecorruptions-imaug 1.1.5 gives, with the severity as its seed."""
    stored = np.load(Path(__file__).with_name("corruptions.npz"))
    for severity, expected in zip(SEVERITIES, stored[kind], strict=True):
        legacy = np.random.RandomState(severity)
        random = SimpleNamespace(integers=legacy.randint, uniform=legacy.uniform)
        ours = corrupt(stored["photo"], kind, severity, random)
        assert np.abs(ours.astype(int) - expected).max() <= 1


@given(st.integers(1, 12), st.integers(1, 12), st.sampled_from(list(BLURS)), st.integers(1, 5))
def test_a_flat_photo_of_any_size_stays_flat(height, width, kind, severity):
    flat = np.full((height, width, 3), 100, np.uint8)
    result = corrupt(flat, kind, severity, np.random.default_rng(0))
    assert result.shape == flat.shape
    assert np.abs(result.astype(int) - 100).max() <= 2


@given(st.integers(0, 2**32), st.floats(0.5, 12))
def test_a_random_kernel_keeps_brightness_and_place(seed, radius):
    kernel = random_kernel(np.random.default_rng(seed), radius)
    places = np.arange(len(kernel)) - len(kernel) // 2
    assert kernel.min() >= 0
    assert kernel.sum() == pytest.approx(1, abs=1e-4)
    assert np.abs([places @ kernel.sum(0), places @ kernel.sum(1)]).max() < 1e-3


def test_a_streak_blurs_only_along_itself():
    photo = np.zeros((41, 41, 3), np.uint8)
    photo[:, 20:] = 210
    assert (blurred(photo, streak(21, np.pi / 2)) == photo).all()
    ramp = blurred(photo, streak(21, 0))[20, :, 0]
    assert np.abs(ramp - (10 * (np.arange(41) - 9)).clip(0, 210)).max() <= 2
