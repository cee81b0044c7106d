"""Mask NMS, applied to the output of every architecture."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from crispseg.structures import Instances, Mask

IOU_THRESHOLD = 0.7
CONTAINMENT_THRESHOLD = 0.8
"""Two masks of one class are duplicates above this intersection over the smaller area.

IoU alone misses a mask nested in a much larger one.
"""


def stack_mask_boxes(masks: Sequence[Mask]) -> NDArray[np.int64]:
    return np.array([mask.box for mask in masks], np.int64).reshape(-1, 4)


def find_overlapping_boxes(boxes: NDArray[np.int64], box: Sequence[int]) -> NDArray[np.intp]:
    """Return the indices of the (N, 4) xyxy `boxes` that intersect `box`."""
    left, top, right, bottom = box
    overlaps_x = (boxes[:, 0] < right) & (boxes[:, 2] > left)
    return np.flatnonzero(overlaps_x & (boxes[:, 1] < bottom) & (boxes[:, 3] > top))


def apply_mask_nms(
    instances: Instances, nested_score_factor: float = 0, min_score: float = 0
) -> Instances:
    """Drop empty masks, and those that repeat, contain or lie in a better one of their class.

    With `nested_score_factor`, a nested mask has its score multiplied by that instead, as in
    Soft-NMS, and is dropped only if it then scores under `min_score`. The order is kept.
    """
    masks, labels, scores = instances.masks, instances.labels, instances.scores.copy()
    boxes, is_kept = stack_mask_boxes(masks), np.zeros(len(masks), bool)
    suppresses_nested = is_kept.copy()
    for index in np.argsort(-scores, kind="stable").tolist():
        if not (mask := masks[index]).area:
            continue
        neighbors = find_overlapping_boxes(boxes, mask.box)
        neighbors = neighbors[is_kept[neighbors] & (labels[neighbors] == labels[index])]
        others = [masks[neighbor] for neighbor in neighbors.tolist()]
        areas = np.array([other.area for other in others])
        intersections = np.array([mask.shared_area(other) for other in others])
        if (intersections > IOU_THRESHOLD * (areas + mask.area - intersections)).any():
            continue
        is_nested = intersections > CONTAINMENT_THRESHOLD * np.minimum(areas, mask.area)
        if (is_nested & suppresses_nested[neighbors]).any():
            scores[index] *= nested_score_factor
            is_kept[index] = nested_score_factor > 0 and scores[index] >= min_score
        else:
            is_kept[index] = suppresses_nested[index] = True
    return replace(instances, scores=scores)[is_kept]
