"""Between boxes and maps: suppression, RoIAlign and pasting."""

import math
from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from crispseg.inference.resampling import identity, neighbours, read_rows
from crispseg.structures.boxes import pyramid_levels, xyxy_to_xywh

Floats = NDArray[np.float32]


def best(scores: NDArray, count: int) -> NDArray[np.intp]:
    """The rows of the `count` highest scores, highest first."""
    rows = np.arange(len(scores))
    if len(scores) > count:
        rows = np.sort(np.argpartition(-scores, count)[:count])
    return rows[np.argsort(-scores[rows], kind="stable")]


def suppress(boxes: Floats, scores: Floats, groups: NDArray, iou: float) -> NDArray[np.intp]:
    """Non-maximum suppression within each group. Returns the rows kept, best first."""
    order = np.argsort(-scores, kind="stable")
    order = order[(boxes[order, 2:] - boxes[order, :2]).min(1, initial=1) >= 0.01]
    kept = np.zeros(len(boxes), bool)
    for group in np.unique(groups[order]):
        rows = order[groups[order] == group]
        ranks = list(range(len(rows), 0, -1))  # OpenCV wants positive scores.
        chosen = cv2.dnn.NMSBoxes(xyxy_to_xywh(boxes[rows]).tolist(), ranks, 0, iou)
        kept[rows[np.asarray(chosen, np.intp)]] = True
    return order[kept[order]]


def _bins(
    start: Floats, stop: Floats, bins: int, cells: int, exact: bool
) -> tuple[Floats, list[slice]]:
    """(K, bins, cells) weights that average each bin's samples, and each box's range of cells."""
    step = (stop - start if exact else np.maximum(stop - start, 1)) / bins
    counts = np.ceil(step).clip(min=1) if exact else np.full(len(step), 2.0)
    step, counts, samples = step[:, None, None], counts[:, None, None], np.arange(counts.max())
    within = (np.minimum(samples, counts - 1) + 0.5) / counts
    positions = start[:, None, None] - 0.5 * exact + step * (np.arange(bins)[:, None] + within)
    weight = ((samples < counts) & (positions >= -1) & (positions <= cells)) / counts
    first, second, share = neighbours(positions, cells)
    weights = np.zeros(len(start) * bins * cells, np.float32)
    lines = cells * np.arange(len(start) * bins).reshape(-1, bins, 1)
    for cell, part in ((first, 1 - share), (second, share)):
        np.add.at(weights, (lines + cell).ravel(), (weight * part).astype(np.float32).ravel())
    ranges = map(slice, first[:, 0, 0].tolist(), (second[:, -1, -1] + 1).tolist(), strict=True)
    return weights.reshape(-1, bins, cells), list(ranges)


def roi_align(
    level: Floats,
    boxes: NDArray,
    side: int,
    exact: bool = True,
    out: Sequence[Floats] | None = None,
) -> Sequence[Floats] | Floats:
    """Average an (H, W, C) map in `side`² bins of each box, given in cells: (K, side, side, C).

    Bilinear sampling is separable, so a box costs two small matrix products. Without `exact` it
    is torchvision's Mask R-CNN's: half a cell off, with two samples a bin.
    """
    height, width, channels = level.shape
    crops = np.empty((len(boxes), side, side, channels), np.float32) if out is None else out
    if len(boxes):
        down = _bins(boxes[:, 1], boxes[:, 3], side, height, exact)
        across = _bins(boxes[:, 0], boxes[:, 2], side, width, exact)
        for crop, rows, y, columns, x in zip(crops, *down, *across, strict=True):
            # As many small products: a large one wakes BLAS's threads, which slow the runtime's.
            lines = columns[:, x] @ level[y, x]
            np.matmul(rows[:, y], lines.swapaxes(0, 1), out=crop.swapaxes(0, 1))
    return crops


def pyramid_align(maps: Sequence[Floats], boxes: Floats, side: int, exact: bool) -> Floats:
    """RoIAlign each box, in pixels, on the level of P2 to P5 that suits its size."""
    crops = np.empty((len(boxes), side, side, maps[0].shape[-1]), np.float32)
    levels = pyramid_levels(boxes)
    for index, level in enumerate(maps):
        rows = np.flatnonzero(levels == index)
        roi_align(level, boxes[rows] / (4 << index), side, exact, [crops[row] for row in rows])
    return crops


def paste(
    probabilities: Floats, box: Sequence[float], size: tuple[int, int]
) -> tuple[Floats, int, int]:
    """Stretch an (S, S) grid over `box`, with zeros beyond it. Returns the crop, top and left."""
    rows, columns, top, left = stretches(probabilities.shape, box, size)
    return rows @ probabilities @ columns.T, top, left


def stretches(
    cells: Sequence[int], box: Sequence[float], size: tuple[int, int]
) -> tuple[Floats, Floats, int, int]:
    """The matrices with which `paste` resizes rows and columns, and the crop's top and left."""
    rows, top = _stretch(cells[0], box[1], box[3], size[0])
    columns, left = _stretch(cells[1], box[0], box[2], size[1])
    return rows, columns, top, left


def _stretch(cells: int, start: float, stop: float, limit: int) -> tuple[Floats, int]:
    first = max(math.floor(start), 0)
    pixels = np.arange(first, min(math.ceil(stop), limit))
    positions = cells * (pixels + 0.5 - start) / (stop - start) - 0.5
    return read_rows(identity(cells + 2)[:, 1:-1], positions + 1), first


def snapped(boxes: Floats, cells: int) -> Floats:
    """Where torchvision's pasting puts a grid: it adds a ring of cells, then cuts to pixels."""
    ring = (boxes[:, 2:] - boxes[:, :2]) / cells
    first, last = np.trunc(boxes[:, :2] - ring), np.trunc(boxes[:, 2:] + ring) + 1
    ring = (last - first) / (cells + 2)
    return np.hstack([first + ring, last - ring])
