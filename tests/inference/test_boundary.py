import tracemalloc
from unittest import mock

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from crispseg.inference import boundary, tiling
from crispseg.inference.boundary import Patch, refine, sharpen
from crispseg.inference.coverage import Coverage
from crispseg.inference.pyramid import Pyramid
from crispseg.inference.runtimes import Runtime
from crispseg.inference.runtimes.graph import Graph
from crispseg.model_folder import SHIPPED, ModelFolder
from crispseg.structures import Mask


class Fake(Graph):
    """A refiner that adds `gain` on white pixels and takes it off on black ones."""

    batch = 5

    def __init__(self, gain):
        self.gain, self.tiles = gain, 0

    def __call__(self, pixels, logits):
        self.tiles += len(pixels)
        return [self.gain * (pixels[..., 0] / 127.5 - 1).astype(np.float32)]


def dense(logits, box, size):
    """The plain version: every pixel of the photo reads the logits, bilinearly."""
    padded = np.pad(logits.clip(-8, 8), 1, constant_values=-8)
    for axis in (0, 1):
        start, stop = box[1 - axis], box[3 - axis]
        at = (np.arange(size[axis]) + 0.5 - start) / (stop - start) * logits.shape[axis] + 0.5
        padded = np.apply_along_axis(lambda v, at=at: np.interp(at, range(len(v)), v), axis, padded)
    return padded


def disc(size, radius):
    y, x = np.ogrid[: size[0], : size[1]]
    return np.hypot(y - size[0] / 2, x - size[1] / 2) < radius


def squeezed(truth, side):
    cells = cv2.resize(truth.astype(np.float32), (side, side), interpolation=cv2.INTER_AREA)
    return Patch(12 * (cells - 0.5), (0, 0, truth.shape[1], truth.shape[0]))


def white_on_black(truth):
    return Pyramid(np.dstack([255 * truth.astype(np.uint8)] * 3))


@given(
    st.tuples(st.integers(1, 150), st.integers(1, 150)),
    st.tuples(st.floats(-40, 60), st.floats(-40, 60), st.floats(2, 90), st.floats(2, 90)),
    st.integers(0, 99),
)
def test_a_refiner_that_changes_nothing_gives_the_dense_paste(size, place, seed):
    logits = np.random.default_rng(seed).normal(-1, 5, (16, 16)).astype(np.float32)
    box = (place[0], place[1], place[0] + place[2], place[1] + place[3])
    photo = Pyramid(np.zeros((*size, 3), np.uint8))
    with mock.patch.object(tiling, "SPECK", 0):
        (mask,) = refine([Patch(logits, box)], photo, Fake(0))
    expected = dense(logits, box, size)
    sure = np.abs(expected) > 0.5
    assert np.array_equal(mask.to_array()[sure], (expected > 0)[sure])


@pytest.mark.parametrize("size", [(333, 517), (1080, 1920), (2001, 3001)])
def test_a_perfect_refiner_puts_the_mask_on_the_photos_own_pixels(size):
    truth = disc(size, 0.4 * size[0])
    (mask,) = refine([squeezed(truth, 64)], white_on_black(truth), Fake(40))
    assert mask == Mask.from_array(truth)


def test_tiles_follow_the_outline_and_not_the_area():
    counts = []
    for side in (800, 3200):
        truth, refiner = disc((side, side), 0.45 * side), Fake(40)
        refine([squeezed(truth, side // 4)], white_on_black(truth), refiner)
        counts.append(refiner.tiles)
    assert 3.5 < counts[1] / counts[0] < 4.5


class Textured(Graph):
    """A refiner whose corrections depend on all that it reads, and leave specks."""

    batch = 64

    def __call__(self, pixels, logits):
        return [pixels[..., 0] / np.float32(40) - 3 + np.tanh(logits[:, ::-1]) / 2]


@given(
    st.tuples(st.integers(1, 260), st.integers(1, 260)),
    st.tuples(st.floats(-60, 60), st.floats(-60, 60), st.floats(8, 300), st.floats(8, 300)),
    st.integers(0, 99),
)
def test_logits_along_the_outline_give_the_masks_of_logits_everywhere(size, place, seed):
    random = np.random.default_rng(seed)
    logits = cv2.resize(random.normal(0, 6, (4, 4)).astype(np.float32), (7, 6))
    patch = Patch(logits, (place[0], place[1], place[0] + place[2], place[1] + place[3]))
    photo = Pyramid(cv2.resize(random.integers(0, 256, (30, 30, 3), np.uint8), size[::-1]))
    (plain,) = refine([patch], photo, Textured())
    with mock.patch.object(boundary, "SHEET_CELLS", 0):
        (sparse,) = refine([patch], photo, Textured())
    assert (plain.to_array() != sparse.to_array()).sum() <= 2  # Sums round in another order.


def test_a_large_object_takes_a_few_bytes_a_pixel():
    truth = disc((4000, 4000), 1900)
    patch, photo = squeezed(truth, 64), white_on_black(truth)
    photo[photo.deepest]
    tracemalloc.start()
    refine([patch], photo, Fake(40))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * truth.size  # One array of logits would take that much.


class Obedient(Graph):
    """A guided refiner that copies the given mask."""

    batch = 8

    def __call__(self, pixels, logits, given):
        return [60 * (given / np.float32(255) - 0.5)]


@pytest.mark.parametrize("cells", [0, boundary.SHEET_CELLS])
def test_a_thin_part_of_the_given_mask_is_visited(cells, monkeypatch):
    monkeypatch.setattr(boundary, "SHEET_CELLS", cells)
    body = disc((500, 700), 100)
    whole = body.copy()
    whole[248:252, 350:690] = True
    given = Mask.from_array(whole)
    (grid,) = sharpen([squeezed(body, 64)], white_on_black(body), Obedient(), [given])
    assert grid.to_mask(whole.shape) == given


@given(st.integers(0, 99), st.integers(0, 3))
def test_coverage_lies_on_the_photos_own_pyramid(seed, level):
    random = np.random.default_rng(seed)
    crop = random.random(random.integers(128, 170, 2)) < 0.5
    mask = Mask.from_crop(crop, *random.integers(0, 80, 2), (256, 256))
    expected = white_on_black(mask.to_array())[level][..., 0]
    found = Coverage(mask).on_level(level, 0, 0, *expected.shape)
    assert np.abs(found.astype(int) - expected).max() <= 1


def test_a_photos_edge_is_no_outline_and_an_empty_patch_is_an_empty_mask():
    photo, refiner = Pyramid(np.zeros((100, 130, 3), np.uint8)), Fake(40)
    patches = [Patch(np.full((64, 64), v, np.float32), (-20, -20, 150, 120)) for v in (5, -5)]
    assert [mask.area for mask in refine(patches, photo, refiner)] == [13_000, 0]
    assert refiner.tiles == 0


def test_specks_go_but_real_holes_and_thin_parts_stay():
    clean = disc((200, 200), 70) & ~disc((200, 200), 10)
    clean[range(5, 30), range(5, 30)] = True
    speckled = clean.copy()
    speckled[60:64, 98:102], speckled[190:195, 3:8] = False, True
    speckled[192, 5] = False
    for ring, logit in tiling.specks(speckled.view(np.uint8)):
        cv2.fillPoly(speckled.view(np.uint8), [ring], (int(logit > 0),))
    assert np.array_equal(speckled, clean)


def test_groups_do_not_change_the_masks(monkeypatch):
    truth = disc((300, 400), 100)
    patches = [squeezed(truth, side) for side in (9, 30, 64)]
    together = refine(patches, white_on_black(truth), Fake(3))
    monkeypatch.setattr(boundary, "GROUP_PIXELS", 1)
    assert refine(patches, white_on_black(truth), Fake(3)) == together


@pytest.mark.parametrize("side", [300, 2400])
def test_the_shipped_refiner_sharpens_a_star(side):
    angles = np.linspace(0, 2 * np.pi, 400, endpoint=False)
    radii = side * (0.33 + 0.07 * np.sin(13 * angles))
    ring = np.c_[radii * np.cos(angles), radii * np.sin(angles)] + side / 2
    truth = Mask.from_polygons([ring], (side, side)).to_array()
    noise = np.random.default_rng(0).normal(0, 6, (side, side, 3))
    pixels = (np.where(truth[..., None], (200, 80, 60), (70, 120, 90)) + noise).astype(np.uint8)
    patch = squeezed(np.roll(truth, side // 150, 1), 48)
    refiner = Runtime.choose("cpu", None).load(ModelFolder.open(SHIPPED), "refiner")
    before = (patch.to_mask(truth.shape).to_array() != truth).sum()
    after = (refine([patch], Pyramid(pixels), refiner)[0].to_array() != truth).sum()
    assert after < before / 4
