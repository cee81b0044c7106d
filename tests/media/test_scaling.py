import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from crispseg.media import read_image

DTYPES = [np.uint16, np.int16, np.int32, np.float32]


def make_micrograph(seed=0, radius=8, sigma=1.0):
    """Return noise around 300 with three disks near 2,000."""
    rng, image = np.random.default_rng(seed), np.full((80, 100), 300, np.float32)
    for center in rng.integers(15, 65, (3, 2)).tolist():
        cv2.circle(image, center, radius, 2000, -1)
    return np.rint(cv2.GaussianBlur(image, (0, 0), sigma) + rng.normal(0, 20, image.shape))


def scale_min_max(image):
    values = image.astype(np.float32)
    values -= values.min()
    return np.rint(values * (255 / values.max())).astype(np.uint8)


@given(st.integers(0, 10**6), st.integers(0, 12), st.floats(1, 3), st.sampled_from(DTYPES))
def test_clean_images_get_plain_min_max_scaling(seed, radius, sigma, dtype):
    image = make_micrograph(seed, radius, sigma).astype(dtype)
    assert np.array_equal(read_image(image)[..., 0], scale_min_max(image))


def test_thin_lines_and_saturated_objects_are_not_outliers():
    lines, saturated = (make_micrograph().astype(np.uint16) for _ in range(2))
    lines[::10], saturated[60:70, 80:90] = 20_000, 65_535
    for image in lines, saturated:
        assert np.array_equal(read_image(image)[..., 0], scale_min_max(image))


@pytest.mark.parametrize(
    ("dtype", "index", "value", "expected_level"),
    [
        pytest.param(np.uint16, np.s_[3, 90], 65_535, 255, id="hot pixel"),
        pytest.param(np.uint16, np.s_[0, 0], 16_383, 255, id="hot corner"),
        pytest.param(np.uint16, np.s_[2:6, 88:92], 65_535, 255, id="saturated cluster"),
        pytest.param(np.uint16, np.s_[:, 90], 40_000, 255, id="hot column"),
        pytest.param(np.int32, np.s_[::9, 90], np.arange(1, 10) * 7000, 255, id="varied values"),
        pytest.param(np.float32, np.s_[3, 90], 1e9, 255, id="float"),
        pytest.param(np.float64, np.s_[3, 90], -1e12, 0, id="negative"),
        pytest.param(np.int16, np.s_[:, 80:], -9999, 0, id="undeclared nodata"),
        pytest.param(np.float32, np.s_[:, 80:], -3.4e38, 0, id="fill value"),
    ],
)
def test_outliers_and_nodata_do_not_set_the_range(dtype, index, value, expected_level):
    image = make_micrograph().astype(dtype)
    expected = scale_min_max(image).astype(int)
    image[index], expected[index] = value, expected_level
    assert np.abs(read_image(image)[..., 0] - expected).max() <= 2


def test_outliers_at_both_ends_are_clipped():
    image = make_micrograph()
    expected = scale_min_max(image).astype(int)
    image[3, 90], image[5, 95], image[7, 90] = 1e12, -1e12, -1e11
    expected[3, 90], expected[5, 95], expected[7, 90] = 255, 0, 0
    assert np.abs(read_image(image)[..., 0] - expected).max() <= 2


def test_a_large_offset_costs_no_precision():
    image = make_micrograph().astype(np.int64)
    assert np.array_equal(read_image(image + 10**12), read_image(image))
