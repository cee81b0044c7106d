"""Merging the detections of a whole-image pass with those of the tiles.

Tiles resolve small objects. An object that no tile contains comes out of them as fragments, often
of wrong classes, so there the whole-image detection wins.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from crispseg.inference.suppression import apply_mask_nms, find_overlapping_boxes, stack_mask_boxes
from crispseg.structures import Instances

MIN_SCORE_RATIO = 0.5
"""A detection displaces another only if it has at least this fraction of the other's score."""
MIN_CROSS_CLASS_IOU = 0.7
"""Masks of different classes are one object from this IoU."""
MAX_COVERAGE_IN_TILE, MAX_COVERAGE_ACROSS_TILES = 0.3, 0.8
"""A whole-image mask is redundant if complete tile masks cover more than this fraction of it."""
MAX_FRAGMENT_COVERAGE = 0.5
"""A tile mask is a fragment if whole-image masks cover more than this fraction of it."""


def merge_whole_image_pass(
    tiled: Instances,
    is_truncated: NDArray[np.bool_],
    whole: Instances,
    fits_in_tile: NDArray[np.bool_],
) -> Instances:
    """Return both sets of detections without duplicates, by descending score.

    `is_truncated` marks the `tiled` objects that no tile saw completely, and `fits_in_tile` the
    `whole` objects that lie inside one tile.
    """
    coverage = _compute_coverage(whole, tiled[~is_truncated], np.zeros(len(whole), bool))
    is_kept = coverage <= np.where(fits_in_tile, MAX_COVERAGE_IN_TILE, MAX_COVERAGE_ACROSS_TILES)
    whole = whole[is_kept]
    tiled = tiled[_compute_coverage(tiled, whole, is_truncated) <= MAX_FRAGMENT_COVERAGE]
    merged = replace(
        tiled,
        boxes=np.concatenate([tiled.boxes, whole.boxes]),
        scores=np.concatenate([tiled.scores, whole.scores]),
        labels=np.concatenate([tiled.labels, whole.labels]),
        masks=tiled.masks + whole.masks,
    )
    return apply_mask_nms(merged[np.argsort(-merged.scores, kind="stable")])


def _compute_coverage(
    targets: Instances, others: Instances, ignores_class: NDArray[np.bool_]
) -> NDArray[np.float64]:
    """Return the fraction of each target's mask that is covered by `others` able to displace it."""
    boxes, coverage = stack_mask_boxes(others.masks), np.zeros(len(targets))
    for index, mask in enumerate(targets.masks):
        neighbors = find_overlapping_boxes(boxes, mask.box)
        neighbors = neighbors[others.scores[neighbors] >= MIN_SCORE_RATIO * targets.scores[index]]
        for neighbor in neighbors.tolist():
            other = others.masks[neighbor]
            if ignores_class[index] or others.labels[neighbor] == targets.labels[index]:
                coverage[index] += mask.shared_area(other) / max(mask.area, 1)
            elif mask.iou(other) >= MIN_CROSS_CLASS_IOU:
                coverage[index] += 1
    return coverage
