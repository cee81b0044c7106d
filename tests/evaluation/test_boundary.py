import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import ndimage

from crispseg.evaluation.boundary import band, band_width, boundary_iou
from crispseg.structures import Mask


def test_band_width():
    assert [band_width(size) for size in [(480, 640), (1, 1)]] == [16, 1]


def test_two_squares_one_column_apart():
    first, second = (Mask.from_crop(np.ones((4, 4)), 3, left, (10, 10)) for left in (2, 3))
    assert first.iou(second) == pytest.approx(0.6)
    assert boundary_iou(first, second) == pytest.approx(1 / 3)


@given(arrays(bool, (6, 8)), st.sampled_from([1, 3, 12, 20]))
def test_band_equals_eroding_the_whole_photo(small, zoom):
    full = small.repeat(zoom, 0).repeat(zoom, 1)
    square = np.ones((2 * band_width(full.shape) + 1,) * 2)
    expected = full & ~ndimage.binary_erosion(full, square, border_value=0)
    assert band(Mask.from_array(full)) == Mask.from_array(expected)
