import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import crispseg
from crispseg.inference.deblurring import deblurred, filtered
from crispseg.inference.pyramid import Pyramid
from crispseg.inference.runtimes import Runtime
from crispseg.inference.spectra import SIDE, evidence, kernel_of, log_spectrum, tapered, transformed
from crispseg.media import read_image
from crispseg.media.kernels import blurred, disc, gaussian, streak
from crispseg.model_folder import DETR, SHIPPED, ModelFolder
from tests.samples import COFFEE

PHOTO = read_image(COFFEE)
GREY = cv2.cvtColor(PHOTO, cv2.COLOR_RGB2GRAY)


@pytest.fixture(scope="module")
def deblurrer():
    graph = Runtime.choose("cpu", None).load(ModelFolder.open(SHIPPED), "deblurrer")
    return lambda pixels, size=(384, 576): deblurred(Pyramid(pixels), size, graph)


def gains_of(kernel):
    before = (SIDE + 1 - len(kernel)) // 2
    return transformed(np.pad(kernel, (before, before - 1)))


def test_the_packed_spectrum_is_the_plain_one():
    grey = GREY[:256, :320]
    power = np.abs(np.fft.fft2(tapered(grey), norm="ortho")) ** 2
    lags = np.arange(-SIDE // 2, SIDE // 2)
    cepstrum = np.fft.ifft2(np.log(power + 1e-4)).real[lags][:, lags]
    assert np.allclose(log_spectrum(grey), transformed(cepstrum), atol=0.01)


@given(st.integers(SIDE, 200), st.integers(SIDE, 200), st.floats(0.5, 2))
def test_the_fast_filter_is_the_plain_one(height, width, sigma):
    pixels, grey = PHOTO[:height, :width], GREY[:height, :width].copy()
    gains = 1 / (gains_of(gaussian(sigma)) + 0.2)
    change = cv2.filter2D(grey, cv2.CV_32F, kernel_of(gains)) - grey
    plain = (pixels + change[..., None]).clip(0, 255)
    assert np.abs(filtered(pixels, grey, gains) - plain).max() < 0.6


@pytest.mark.parametrize(
    ("kernel", "row"), [(streak(12, 0), 1), (streak(30, 2.2), 1), (disc(3), 2), (disc(9), 2)]
)
def test_a_blurs_size_and_direction_are_found(kernel, row):
    low = np.s_[SIDE // 2 - 16 : SIDE // 2 + 17]
    found, true = evidence(blurred(GREY, kernel))[row][low, low], gains_of(kernel)[low, low]
    assert np.abs(found - true).max() < 0.12


@pytest.mark.parametrize("kernel", [disc(5), streak(21, 0.5)])
def test_deblurring_brings_a_photo_closer_to_the_sharp_one(deblurrer, kernel):
    soft, inner = blurred(PHOTO, kernel), np.s_[40:-40, 40:-40]
    before, after = (cv2.PSNR(x[inner], PHOTO[inner]) for x in (soft, deblurrer(soft)[0]))
    assert after > before + 2


def test_sharp_and_tiny_photos_are_left_alone(deblurrer):
    assert deblurrer(PHOTO) is None
    portrait = cv2.circle(blurred(PHOTO, disc(8)), (100, 100), 40, (0, 0, 0), -1, cv2.LINE_AA)
    assert deblurrer(portrait) is None
    assert deblurrer(blurred(PHOTO, disc(5))[:100]) is None


@pytest.mark.parametrize("interpolation", [cv2.INTER_LINEAR, cv2.INTER_CUBIC, cv2.INTER_LANCZOS4])
@pytest.mark.parametrize("width", [200, 300, 600])
def test_a_sharp_image_enlarged_three_times_is_not_deblurred(deblurrer, width, interpolation):
    sharp = cv2.resize(PHOTO, (width, width * 2 // 3), interpolation=cv2.INTER_AREA)
    assert deblurrer(cv2.resize(sharp, None, fx=3, fy=3, interpolation=interpolation)) is None


def test_slight_motion_blur_is_not_taken_for_enlargement(deblurrer):
    image = blurred(PHOTO, np.full((1, 7), 1 / 7, np.float32))
    assert deblurrer(image) is not None


def test_a_large_photo_is_filtered_where_the_network_reads_it(deblurrer):
    large = blurred(PHOTO, disc(5)).repeat(4, 0).repeat(4, 1)
    restored = deblurrer(large)
    assert restored[0] is large
    assert np.array_equal(restored[2], deblurrer(blurred(PHOTO, disc(5)))[0])
    assert np.array_equal(restored.resized((384, 576)), Pyramid(restored[2]).resized((384, 576)))


def test_the_default_model_outlines_what_the_published_detector_loses(model):
    sharp, published = model.predict(COFFEE), crispseg.load(detector=DETR, device="cpu")
    assert sharp.masks == published.predict(COFFEE).masks
    soft = blurred(PHOTO, streak(31, 0))

    def spoon_iou(found):
        (spoon,) = sharp[sharp.names == "spoon"].masks
        return max((spoon.iou(x) for x in found[found.names == "spoon"].masks), default=0)

    assert spoon_iou(model.predict(soft)) > max(0.8, spoon_iou(published.predict(soft)) + 0.05)
    large = model.predict(cv2.resize(soft, None, fx=4, fy=4))
    assert large.size == (1600, 2400) and "cup" in large.names
