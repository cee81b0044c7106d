import tracemalloc
from dataclasses import replace

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from crispseg import CrispsegError, Instances, Mask
from crispseg.inference.seams import predict_in_tiles
from tests.stubs import Blobs, blob_model


def by_id(pixels):
    """Each connected patch of one non-zero value is an object, and all are of one class."""
    masks = []
    for id in np.unique(pixels[pixels > 0]):
        count, parts = cv2.connectedComponents((pixels == id).view(np.uint8))
        masks += [Mask.from_array(parts == part) for part in range(1, count)]
    ones = np.ones(len(masks))
    return Instances([x.box for x in masks], ones, 0 * ones, masks, ("a", "b"), pixels.shape)


def scene(*boxes, size=(112, 112)):
    """In tiles of 64, the overlaps of this size run from 48 to 64."""
    ids = np.zeros(size, np.uint8)
    for id, (left, top, right, bottom) in enumerate(boxes, 1):
        ids[top:bottom, left:right] = id
    return ids


def same(found, expected):
    first, second = (sorted(x.masks, key=lambda m: (m.box, m.area)) for x in (found, expected))
    return first == second and sorted(found.boxes.tolist()) == sorted(expected.boxes.tolist())


@pytest.mark.parametrize(
    "boxes",
    [
        pytest.param([(40, 5, 70, 20)], id="across a seam"),
        pytest.param([(40, 40, 75, 75)], id="across a corner"),
        pytest.param([(52, 52, 60, 60)], id="inside four tiles"),
        pytest.param([(2, 3, 110, 109)], id="larger than a tile"),
        pytest.param([(30, 10, 90, 20), (30, 20, 90, 30)], id="touching across a seam"),
        pytest.param([(30, 10, 56, 30), (56, 10, 90, 30)], id="touching along a seam"),
        pytest.param([(30, 10, 64, 30), (64, 10, 90, 30)], id="touching at a tile's edge"),
        pytest.param([], id="nothing"),
    ],
)
def test_each_object_comes_out_whole_and_once(boxes):
    found = predict_in_tiles(by_id, scene(*boxes), 64)
    assert len(found) == len(boxes)
    assert same(found, by_id(scene(*boxes)))


def test_the_arms_of_a_u_are_one_object():
    ids = scene((10, 5, 100, 40))
    ids[12:35, :58] = 0
    ids[8:10, :90] = 0
    found = predict_in_tiles(by_id, ids, 64)
    assert len(found) == 1
    assert same(found, by_id(ids))


@given(st.integers(0, 10**6), st.integers(1, 150), st.integers(1, 150), st.integers(32, 90))
def test_any_scene_of_touching_discs_is_found_as_without_tiles(seed, height, width, side):
    random, ids = np.random.default_rng(seed), np.zeros((height, width), np.uint8)
    for id in range(1, 7):
        x, y, radius = random.integers((0, 0, 1), (width, height, 45)).tolist()
        cv2.circle(ids, (x, y), radius, id, -1)
    for whole in None, by_id(ids):
        assert same(predict_in_tiles(by_id, ids, side, whole), by_id(ids))


def test_outlines_that_spill_onto_a_neighbour_do_not_join_the_two():
    def fat(pixels):
        found = by_id(pixels)
        kernel = np.ones((3, 3), np.uint8)
        masks = [
            Mask.from_array(cv2.dilate(x.to_array().view(np.uint8), kernel)) for x in found.masks
        ]
        return Instances(found.boxes, found.scores, found.labels, masks, found.classes, found.size)

    for border in range(44, 68):
        ids = scene((10, 30, border, 90), (border, 30, 100, 90))
        assert len(predict_in_tiles(fat, ids, 64)) == 2, border


def test_tiles_that_disagree_on_the_class_give_one_object_of_the_better_view():
    labels = iter([0, 1])

    def fickle(pixels):
        found = by_id(pixels)
        return Instances(**vars(found) | {"labels": [next(labels)]})

    found = predict_in_tiles(fickle, scene((44, 5, 100, 20), size=(64, 112)), 64)
    assert (found.names.tolist(), found.masks[0].box) == (["b"], (44, 5, 100, 20))


def test_the_whole_image_pass_replaces_fragments_of_a_large_object():
    large, small = (10, 10, 150, 100), (100, 104, 106, 110)
    image = np.zeros((112, 160, 3), np.uint8)
    image[..., 0] = 255 * (scene(large, small, size=(112, 160)) > 0)

    class ContextDependent(Blobs):
        """Misses small objects in the whole image. In a tile, it misnames and cuts large ones."""

        def __call__(self, photo, conf, class_indices):
            blobs = super().__call__(photo, conf, class_indices)
            if photo.size == (112, 160):
                return blobs[blobs.areas > 100]
            masks = [Mask.from_crop(x.crop[:40], x.top, x.left, x.size) for x in blobs.masks]
            return replace(blobs, masks=masks, labels=2 * (blobs.areas > 100))

    predictions = blob_model(ContextDependent()).predict(image, tile=64)
    assert predictions.names.tolist() == ["red", "red"]
    assert predictions.masks == by_id(scene(large, small, size=(112, 160))).masks


def test_a_whole_image_mask_over_several_small_objects_is_dropped():
    ids = scene(*[(10 * x, 20, 10 * x + 10, 40) for x in range(1, 10)])
    merged = by_id((ids > 0).view(np.uint8))
    assert same(predict_in_tiles(by_id, ids, 64, merged), by_id(ids))


def test_work_follows_the_area_and_memory_the_objects():
    photo, pipeline = np.zeros((1000, 1000, 3), np.uint8), Blobs()
    stripes = np.arange(1000) % 100 < 20
    photo[..., 0] = 255 * (stripes[:, None] & stripes)
    photo.flags.writeable = False
    model = blob_model(pipeline)
    tracemalloc.start()
    found = model.predict(photo, tile=128, classes="red")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (found.areas.tolist(), found.size) == ([400] * 100, (1000, 1000))
    assert pipeline.calls == 11**2 + 1
    assert peak < 8 * 1000**2  # The stub's whole-image pass; 100 dense masks would take far more.


@pytest.mark.parametrize("tile", [0, 31, 64.5])
def test_a_useless_tile_is_refused(tile):
    with pytest.raises(CrispsegError, match="from 32"):
        blob_model().predict(np.zeros((9, 9, 3), np.uint8), tile=tile)
