import sys

import numpy as np
import pytest
import supervision as sv
from hypothesis import given
from hypothesis import strategies as st

from crispseg import CrispsegError, Instances, Mask


@given(st.integers(0, 4), st.integers(0, 99))
def test_a_trip_through_supervision_changes_nothing(count, seed):
    random, classes = np.random.default_rng(seed), ("cat", "dog", "eel")
    pixels = random.random((count, 7, 11)) < random.random((count, 1, 1)) ** 3
    masks, labels = [Mask.from_array(x) for x in pixels], random.integers(3, size=count)
    ours = Instances(
        random.random((count, 4)), random.random(count), labels, masks, classes, (7, 11)
    )
    theirs = ours.to_supervision()
    assert np.array_equal(np.asarray(theirs.mask), pixels)
    for form in (theirs.mask, pixels):
        theirs.mask = form
        back = Instances.from_supervision(theirs)
        assert (back.masks, back.size) == (ours.masks, ours.size)
        for column in ("boxes", "scores", "labels", "names"):
            assert np.array_equal(getattr(back, column), getattr(ours, column))
    assert Instances.from_supervision(theirs, classes=classes).classes == classes


def test_supervision_draws_our_masks():
    mask = Mask.from_crop(np.ones((3, 4)), 2, 5, (9, 12))
    detections = Instances([mask.box], [1], [0], [mask], ["a"], mask.size).to_supervision()
    drawn = sv.MaskAnnotator().annotate(np.zeros((9, 12, 3), np.uint8), detections)
    assert np.array_equal(drawn.any(2), mask.to_array())


def test_boxes_alone_need_a_size_and_get_empty_masks():
    detections = sv.Detections(np.ones((2, 4)), data={"class_name": np.array(["b", "a"])})
    with pytest.raises(CrispsegError, match="size"):
        Instances.from_supervision(detections)
    found = Instances.from_supervision(detections, (5, 6))
    assert (found.names.tolist(), *found.areas, *found.scores) == (["b", "a"], 0, 0, 1, 1)
    assert not Instances.from_supervision(sv.Detections.empty(), (5, 6))


def test_other_objects_and_a_missing_library_are_named(monkeypatch):
    with pytest.raises(CrispsegError, match="not list"):
        Instances.from_supervision([])
    monkeypatch.setitem(sys.modules, "supervision", None)
    with pytest.raises(CrispsegError, match="pip install supervision"):
        Instances([], [], [], [], [], (5, 6)).to_supervision()
