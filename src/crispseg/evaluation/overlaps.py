"""Which predictions overlap which true objects in one photo, by each measure."""

from collections.abc import Collection, Sequence
from functools import cache

import numpy as np
from hotcoco.primitives import bbox_iou, mask_iou
from numpy.typing import NDArray

from crispseg.datasets import Annotation
from crispseg.evaluation.boundary import band
from crispseg.evaluation.matching import PAIR, THRESHOLDS
from crispseg.evaluation.predicted import Predicted
from crispseg.evaluation.scores import IouType
from crispseg.structures import Mask, xywh_to_xyxy, xyxy_to_xywh
from crispseg.structures.rle import Size, rasterise


def ignored_for(kind: IouType, objects: Sequence[Annotation]) -> NDArray[np.bool_]:
    """Mark crowd regions, and for the mask measures objects labelled with a box alone."""
    return np.array([o.crowd or (kind != "box" and not o.has_mask) for o in objects], bool)


def _clip_boxes(boxes: NDArray[np.float64], size: Size) -> NDArray[np.float64]:
    return xyxy_to_xywh(xywh_to_xyxy(boxes).clip(0, size[::-1] * 2))


def find_pairs(
    found: Predicted, objects: Sequence[Annotation], kinds: Collection[IouType]
) -> dict[IouType, NDArray[np.void]]:
    """Return the `PAIR`s for each of `kinds`; a measure with none may be absent."""
    same = found.labels[:, None] == np.array([true.label for true in objects], np.int64)
    is_void = np.array([true.is_void for true in objects], bool)
    same |= is_void
    rows = np.flatnonzero(same.any(axis=1))
    pairs: dict[IouType, NDArray[np.void]] = {}
    if not len(rows):
        return pairs

    def above_threshold(ious: NDArray[np.float64]) -> NDArray[np.void]:
        row, column = np.nonzero(same[rows] & (ious >= THRESHOLDS[0]))
        chosen = np.empty(len(row), PAIR)
        chosen["found"], chosen["true"], chosen["iou"] = rows[row], column, ious[row, column]
        return chosen

    if "box" in kinds:
        boxes = xyxy_to_xywh([true.box for true in objects])
        ious = bbox_iou(found.boxes[rows], boxes, ignored_for("box", objects))
        if is_void.any():  # A void region's own box can span the image, so its mask is used.
            voids = [true.rle() for true in objects if true.is_void]
            rectangles = [
                rasterise([[x, y, x + w, y, x + w, y + h, x, y + h]], objects[0].size)
                for x, y, w, h in _clip_boxes(found.boxes[rows], objects[0].size).tolist()
            ]
            ious[:, is_void] = mask_iou(rectangles, voids, np.ones(len(voids), bool))
        pairs["box"] = above_threshold(ious)
    if "mask" not in kinds and "boundary" not in kinds:
        return pairs
    size, ignored = list(objects[0].size), ignored_for("mask", objects)
    true_rles = [true.rle() for true in objects]
    found_rles = {row: {"size": size, "counts": found.counts[row]} for row in rows.tolist()}
    pairs["mask"] = above_threshold(mask_iou(list(found_rles.values()), true_rles, ignored))
    if "boundary" in kinds:
        # Matching is on the lesser of mask and Boundary IoU, so only these pairs need bands.
        true_band = cache(lambda column: band(Mask.from_rle(true_rles[column])))
        edges = pairs["mask"].copy()
        for index, (row, column, iou) in enumerate(edges.tolist()):
            if not ignored[column]:
                found_band = band(Mask.from_rle(found_rles[row]))
                edges["iou"][index] = min(iou, found_band.iou(true_band(column)))
        pairs["boundary"] = edges[edges["iou"] >= THRESHOLDS[0]]
    return pairs
