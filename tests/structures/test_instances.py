from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from crispseg.errors import CrispsegError
from crispseg.structures import Instances, Mask, xywh_to_xyxy, xyxy_to_xywh


@pytest.fixture
def found():
    masks = [Mask.from_crop(np.ones((2, width)), 1, 2, (8, 10)) for width in (1, 2, 3)]
    boxes = [mask.box for mask in masks]
    classes = ("dog", "person", "kite")
    return Instances(boxes, [0.9, 0.8, 0.7], [1, 0, 1], masks, classes, (8, 10), Path("a.jpg"))


@pytest.mark.parametrize(
    ("index", "rows"),
    [(1, [1]), (-1, [2]), (slice(1, None), [1, 2]), (np.array([2, 0]), [2, 0]), ([], [])],
)
def test_columns_are_indexed_together(found, index, rows):
    part = found[index]
    assert part.boxes.tolist() == [[2, 1, 3 + row, 3] for row in rows]
    assert part.scores.tolist() == pytest.approx([0.9 - row / 10 for row in rows])
    assert part.names.tolist() == [["person", "dog", "person"][row] for row in rows]
    assert part.areas.tolist() == [2 + 2 * row for row in rows]
    assert (part.source, part.classes) == (found.source, found.classes)


def test_filtering_by_name_works_down_to_nothing(found):
    assert found[found.names == "person"].areas.tolist() == [2, 6]
    nothing = found[found.names == "kite"]
    assert nothing[nothing.names == "kite"].boxes.shape == (0, 4)
    assert repr(nothing) == "<Instances: no objects in a.jpg of 10×8>"


def test_iteration_and_repr(found):
    assert [one.areas.item() for one in found] == [2, 4, 6]
    assert repr(found) == "<Instances: 2 person, 1 dog in a.jpg of 10×8>"


@pytest.mark.parametrize("change", [{"scores": [1]}, {"labels": [0, 1, 3]}, {"size": (10, 8)}])
def test_columns_that_disagree_are_refused(found, change):
    with pytest.raises(CrispsegError):
        replace(found, **change)


def test_box_conversions():
    assert xyxy_to_xywh([[2, 1, 5, 3]]).tolist() == [[2, 1, 3, 2]]
    assert xywh_to_xyxy([2, 1, 3, 2]).tolist() == [2, 1, 5, 3]
