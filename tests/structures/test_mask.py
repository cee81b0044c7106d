import tracemalloc

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from pycocotools import mask as oracle

from crispseg.errors import CrispsegError
from crispseg.structures import Mask
from crispseg.structures.rle import checked_areas

sizes = st.tuples(st.integers(1, 12), st.integers(1, 12))
planes = arrays(bool, sizes)
coordinates = st.integers(-150, 450).map(lambda tenths: tenths / 10)
rings = st.lists(st.tuples(coordinates, coordinates), min_size=3, max_size=7)


def oracle_rle(full):
    rle = oracle.encode(np.asfortranarray(full, np.uint8))
    return {"size": rle["size"], "counts": rle["counts"].decode()}


@given(planes)
def test_crop_is_tight_and_loses_nothing(full):
    mask = Mask.from_array(full)
    x, y, width, height = oracle.toBbox(oracle_rle(full))
    assert mask.box == (x, y, x + width, y + height)
    assert mask.area == full.sum()
    assert np.array_equal(np.asarray(mask), full)


@given(planes, st.integers(-15, 15), st.integers(-15, 15), sizes)
def test_crop_is_clipped_to_the_photo(crop, top, left, size):
    canvas = np.zeros((60, 60), bool)
    canvas[20 + top :, 20 + left :][: crop.shape[0], : crop.shape[1]] = crop
    expected = Mask.from_array(canvas[20 : 20 + size[0], 20 : 20 + size[1]])
    assert Mask.from_crop(crop, top, left, size) == expected


@given(planes, st.sampled_from([1, 7, 60]))
@example(np.ones((3, 4), bool), 1)
@example(np.zeros((3, 4), bool), 1)
def test_rle_equals_pycocotools_both_ways(small, zoom):
    full = small.repeat(zoom, 0).repeat(zoom, 1)  # Long runs take several characters.
    mask = Mask.from_array(full)
    assert mask.to_rle() == oracle_rle(full)
    assert Mask.from_rle(oracle_rle(full)) == mask


@given(planes)
def test_list_counts_may_hold_empty_runs(full):
    counts = [count for pixel in full.T.ravel().tolist() for count in (1 - pixel, int(pixel))]
    assert Mask.from_rle({"size": list(full.shape), "counts": counts}) == Mask.from_array(full)


@pytest.mark.parametrize(
    "rle",
    [
        *(
            {"size": [2, 3], "counts": counts}
            for counts in (
                *([2, 3], [2, 5], [7, -1], [2.5, 3.5], [], [[2], [2, 2]], [10**30], None, ["6"]),
                *("", "5", "6P", "é", " 6", "o" * 20 + "0", "7O"),
            )
        ),
        *({"size": size, "counts": [6]} for size in ([6], [-2, -3], "23", [2**20, 2**20], None)),
        {"counts": [6]},
        [6],
    ],
)
def test_bad_rle_is_refused(rle):
    with pytest.raises(CrispsegError, match="RLE"):
        Mask.from_rle(rle)


@given(st.lists(arrays(bool, (6, 7)), max_size=5), st.sampled_from([1, 40]))
def test_areas_of_many_masks_at_once(smalls, zoom):
    fulls = [small.repeat(zoom, 0) for small in smalls]
    counts = [oracle_rle(full)["counts"] for full in fulls]
    assert checked_areas(counts, (6 * zoom, 7)).tolist() == [full.sum() for full in fulls]


@given(
    st.lists(
        st.sampled_from(["6", "06", "24", "1221", "", "5", "6P", "7O", "é", "V0", "123N0"]),
        max_size=3,
    )
)
def test_checking_many_masks_refuses_what_reading_each_does(counts):
    try:
        areas = [Mask.from_rle({"size": [2, 3], "counts": text}).area for text in counts]
    except CrispsegError:
        with pytest.raises(CrispsegError):
            checked_areas(counts, (2, 3))
    else:
        assert checked_areas(counts, (2, 3)).tolist() == areas


@given(st.lists(rings, min_size=1, max_size=3), st.tuples(st.integers(1, 40), st.integers(1, 40)))
@example([[(2.6, 2.6), (7.6, 2.6), (7.6, 7.6), (2.6, 7.6)]], (10, 10))
def test_polygons_equal_pycocotools(points, size):
    flat = [np.ravel(ring).tolist() for ring in points]
    expected = Mask.from_rle(oracle.merge(oracle.frPyObjects(flat, *size)))
    assert Mask.from_polygons(flat, size) == expected
    assert Mask.from_polygons(points, size) == expected


def test_a_ring_of_two_points_is_not_a_box():
    square = [1, 1, 4, 1, 4, 4, 1, 4]
    assert Mask.from_polygons([[5, 5, 9, 9]], (10, 10)).area == 0
    assert Mask.from_polygons([[5, 5, 9, 9], square], (10, 10)).box == (1, 1, 4, 4)


@pytest.mark.parametrize(
    "ring", [[0, 0, 5, 0, 5], [0, 0, 5, 0, 5, np.nan], [0, 0, 5, 0, 5, 1e12], ["a"] * 6]
)
def test_bad_polygons_are_refused(ring):
    with pytest.raises(CrispsegError, match="polygon"):
        Mask.from_polygons([ring], (10, 10))


def test_an_endless_outline_is_refused():
    with pytest.raises(CrispsegError, match="length"):
        Mask.from_polygons([[0, 0, 1e6, 1e6] * 50], (10, 10))


@given(planes, planes, st.integers(0, 14), st.integers(0, 14))
def test_iou_equals_counting_whole_arrays(first, second, top, left):
    a, b = Mask.from_crop(first, 6, 6, (20, 20)), Mask.from_crop(second, top, left, (20, 20))
    union = (a.to_array() | b.to_array()).sum()
    expected = (a.to_array() & b.to_array()).sum() / union if union else 0
    assert a.iou(b) == b.iou(a) == expected


@pytest.mark.parametrize("size", [(1080, 1920), (517, 333), (4000, 17), (1, 1)])
def test_the_last_pixel_stays_in_place(size):
    mask = Mask.from_crop([[True]], size[0] - 1, size[1] - 1, size)
    assert mask.to_rle() == oracle_rle(mask.to_array())
    assert Mask.from_rle(mask.to_rle()).box == (size[1] - 1, size[0] - 1, size[1], size[0])


def test_300_objects_in_12_megapixels_take_less_than_one_whole_mask():
    tracemalloc.start()
    corners = [(13 * index, 9 * index) for index in range(300)]
    masks = [Mask.from_polygons([[x, y, x + 60, y, x, y + 60]], (3000, 4000)) for x, y in corners]
    assert [Mask.from_rle(mask.to_rle()).iou(mask) for mask in masks] == [1] * 300
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3000 * 4000 / 4


def test_hundreds_of_rings_are_all_rasterized():
    corners = 3 * np.argwhere(np.ones((17, 17)))
    rings = corners[:, None] + [(0, 0), (2, 0), (2, 2), (0, 2)]
    assert Mask.from_polygons(rings, (51, 51)).area == 4 * 17**2
