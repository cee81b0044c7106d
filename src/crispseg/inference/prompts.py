"""From boxes to coarse logits: the driver of the mask head."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from crispseg.inference.boundary import Patch
from crispseg.inference.pyramid import Pyramid
from crispseg.inference.runtimes.graph import Graph
from crispseg.structures.windows import FEATURE_SIDES, WINDOW_SIDE, margins, window_weights

STRIDE = 32


def input_size(photo_size: tuple[int, int], size: int) -> tuple[int, int]:
    """The (height, width) at which networks see a photo: about its shape, in whole strides.

    Every photo gets the area of a 4:3 one whose long side is `size`, and so takes the same time.
    """
    cells = 0.75 * (size / STRIDE) ** 2
    short = max(round(math.sqrt(cells * min(photo_size) / max(photo_size))), 1)
    long = max(round(cells / short), short)
    height, width = (short, long) if photo_size[0] <= photo_size[1] else (long, short)
    return STRIDE * height, STRIDE * width


def crop_features(level: NDArray[np.float32], windows: NDArray, side: int) -> NDArray[np.float32]:
    """Resample a (C, H, W) map in (K, 4) xyxy windows, given in cells, to (K, C, side, side)."""
    if not isinstance(level, np.ndarray):
        from crispseg.inference.runtimes.pytorch import crop_on_device

        return crop_on_device(level, windows, side)
    points, down, across = (np.arange(n, dtype=np.float32) for n in (side, *level.shape[1:]))
    all_rows = window_weights(windows[:, 1], windows[:, 3], points, down)
    all_columns = window_weights(windows[:, 0], windows[:, 2], points, across)
    crops = np.empty((len(windows), len(level), side, side), np.float32)
    for crop, rows, columns in zip(crops, all_rows, all_columns, strict=True):
        y, x = _span(rows), _span(columns)  # So that a small object costs little.
        np.matmul(rows[:, y] @ level[:, y, x], columns[:, x].T, out=crop)
    return crops


def _span(weights: NDArray[np.float32]) -> slice:
    used = np.flatnonzero(weights.any(0))
    return slice(used[0], used[-1] + 1) if len(used) else slice(0)


def coarse_masks(
    head: Graph,
    maps: Sequence[NDArray[np.float32]],
    photo: Pyramid,
    size: tuple[int, int],
    boxes: NDArray[np.float32],
    hints: NDArray[np.int64],
    style: float,
) -> tuple[list[Patch], NDArray[np.float32]]:
    """Return each box's logits and their expected IoU.

    `boxes` are (K, 4) xyxy shares of the photo, and `maps` were made from it at `size`.
    """
    if not len(boxes):
        return [], np.zeros(0, np.float32)
    input_scale = np.array(size[::-1] * 2, np.float32)
    boxes = boxes * input_scale
    reach = margins(boxes[:, 2:] - boxes[:, :2])
    windows = boxes + np.hstack([-reach, reach])
    on_photo = (windows / input_scale * (photo.size[::-1] * 2)).tolist()
    pixels = np.stack([photo.window(window, WINDOW_SIDE) for window in on_photo])
    styles = np.full(len(boxes), style, np.float32)
    crops = [
        crop_features(level[0], windows / stride, side)
        for level, (stride, side) in zip(maps, FEATURE_SIDES.items(), strict=True)
    ]
    logits, quality = head.map(*crops, pixels, boxes, windows, hints, styles)
    return [Patch(*pair) for pair in zip(logits, on_photo, strict=True)], quality
