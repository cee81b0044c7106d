"""Detection of masks whose edges were smoothed by a brush, a resize or a blur."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from crispseg.datasets.label_images import LabelImage
from crispseg.errors import CrispsegError

MAX_EDGE_WIDTH = 12
"""Pixels from the boundary within which intermediate values count as its transition."""
MAX_FLAT_FRACTION = 0.25
"""Of the intermediate pixels, those in a constant 3×3 neighborhood. An object's are mostly flat."""
MIN_EDGE_FRACTION = 0.9
MIN_BLENDED_COLORS = 16


def threshold_soft_edges(image: LabelImage) -> LabelImage | None:
    """Return an anti-aliased binary mask as 0 and 255; None if each value identifies a region."""
    values = image.values
    if image.is_color or image.palette:
        colors = values if image.is_color else np.take(image.palette, values, mode="clip")
        channels = [(colors >> shift).astype(np.uint8) for shift in (16, 8, 0)]
        values = np.maximum.reduce(channels)
        peak_colors = image.values[values == values.max()]
        if (peak_colors == peak_colors[0]).all() and _has_soft_edges(values):
            return _threshold_at_half(values)
        if image.is_color and _has_blended_colors(image.values):
            raise CrispsegError(
                "colors blend at the edges, so they do not identify objects; export the mask "
                "without anti-aliasing, or resize it with nearest-neighbor interpolation"
            )
        return None
    return _threshold_at_half(values) if _has_soft_edges(values) else None


def _threshold_at_half(values: NDArray[Any]) -> LabelImage:
    return LabelImage((values > values.max() // 2).astype(np.uint8) * np.uint8(255))


def _has_soft_edges(values: NDArray[Any]) -> bool:
    peak = values.max()
    if peak < 128 or peak > 2**16:
        return False
    is_intermediate = (values > 0) & (values < peak)
    intermediate_count = np.count_nonzero(is_intermediate)
    if not intermediate_count:
        return False
    if (
        np.count_nonzero(is_intermediate & _find_flat(values))
        > MAX_FLAT_FRACTION * intermediate_count
    ):
        return False
    is_near_edge = _find_near_edge(values > peak // 2, MAX_EDGE_WIDTH)
    if np.count_nonzero(is_intermediate & is_near_edge) < MIN_EDGE_FRACTION * intermediate_count:
        return False
    # Tiny objects are not flat either, but they do not rise toward a common peak value.
    brightest_neighbor = cv2.dilate(values.astype(np.float32), np.ones((3, 3), np.uint8))
    is_rising = (brightest_neighbor > values) & is_intermediate
    mean_area = intermediate_count / len(np.unique(values[is_intermediate]))
    is_peak_common = np.count_nonzero(values == peak) > 1.5 * mean_area
    return bool(is_peak_common and np.count_nonzero(is_rising) > intermediate_count / 2)


def _has_blended_colors(colors: NDArray[np.int32]) -> bool:
    """Whether many colors occur only along the edges of solid regions."""
    is_flat = _find_flat(colors)
    solid_colors = np.unique(colors[is_flat])
    is_solid = np.isin(colors, solid_colors[solid_colors != 0])
    is_blended = ~is_solid & (colors != 0)
    if len(np.unique(colors[is_blended])) < max(MIN_BLENDED_COLORS, 2 * len(solid_colors)):
        return False
    return bool(_find_near_edge(is_solid, 3)[is_blended].mean() >= MIN_EDGE_FRACTION)


def _find_flat(values: NDArray[Any]) -> NDArray[np.bool_]:
    kernel = np.ones((3, 3), np.uint8)
    return np.equal(cv2.morphologyEx(values.astype(np.float32), cv2.MORPH_GRADIENT, kernel), 0)


def _find_near_edge(mask: NDArray[np.bool_], distance: int) -> NDArray[np.bool_]:
    kernel = np.ones((2 * distance + 1,) * 2, np.uint8)
    return np.greater(cv2.morphologyEx(mask.view(np.uint8), cv2.MORPH_GRADIENT, kernel), 0)
