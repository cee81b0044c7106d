import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from crispseg.inference.prompts import input_size
from crispseg.inference.pyramid import Pyramid
from crispseg.structures.windows import OUTSIDE

Y, X = (np.mgrid[:1001, :999] + 0.5) / 4
RAMPS = Pyramid(np.dstack([X, Y, X]).astype(np.float32))


@given(st.floats(20, 200), st.floats(20, 200), st.floats(4, 700), st.floats(4, 700))
def test_a_window_shows_the_pixels_at_its_cells_centres(left, top, width, height):
    window = RAMPS.window((left, top, left + width, top + height), 16).astype(float)
    centres = (np.arange(16) + 0.5) / 16
    assert np.abs(window[..., 0] - (left + centres * width) / 4).max() < 0.1
    assert np.abs(window[..., 1].T - (top + centres * height) / 4).max() < 0.1


def test_fine_stripes_average_out_and_beyond_the_photo_is_neutral():
    pixels = np.zeros((1024, 1024, 3), np.uint8)
    pixels[:, ::2] = 200
    window = Pyramid(pixels).window((0, 0, 2048, 1024), 64)
    assert (window[:, :31] == 100).all()
    assert (window[:, 33:] == OUTSIDE).all()


@pytest.mark.parametrize(
    ("photo", "expected"),
    [((3000, 4000), (480, 640)), ((640, 427), (672, 448)), ((1, 1), (544, 576))],
)
def test_input_sizes(photo, expected):
    assert input_size(photo, 640) == expected


@given(st.integers(1, 20_000), st.integers(1, 20_000), st.integers(320, 2048))
def test_every_shape_costs_about_the_same(height, width, size):
    rows, columns = input_size((height, width), size)
    assert rows % 32 == columns % 32 == 0
    assert rows * columns == pytest.approx(0.75 * size**2, rel=0.1)
