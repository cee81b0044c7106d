"""The one rule that scales values of any depth to 8 bits."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

MAX_VALID_MAGNITUDE = 1e30
"""Larger values are fill values: GDAL's -3.4e38, or netCDF's 9.97e36."""
MAX_NODATA_VALUE = -999
"""Conventional nodata values, such as -999, -9999 and -32768, are at most this."""
MAX_OUTLIER_FRACTION = 0.01
"""Extreme values are image content if they make up more than this fraction of all values."""
MAX_SATURATED_FRACTION = 0.002
"""Up to this fraction of an image, clusters at the dtype's maximum count as sensor defects."""


def scale_to_uint8(
    image: NDArray[Any], nodata: float | None = None, *, invert: bool = False
) -> NDArray[np.uint8]:
    """Min-max scale a (height, width, 1 to 3) array with one range for all channels.

    Cameras and microscopes fill only 10 to 14 of 16 bits, so a fixed scale would be near black.
    Outliers are clipped, and nodata and non-finite values become 0. uint8 is not scaled.
    """
    if image.dtype == np.uint8:
        return ~image if invert else image
    values = image.astype(np.result_type(image.dtype, np.float32), order="C")
    is_valid = _find_valid_values(values, nodata)
    if not is_valid.any():
        return np.zeros(image.shape, np.uint8)
    is_saturated = image == np.iinfo(image.dtype).max if image.dtype.kind in "ui" else None
    low, high = _compute_range(values, _find_inliers(values, is_valid, is_saturated))
    values[~is_valid] = low
    values.clip(low, high, out=values)
    values -= low  # Before narrowing, so that a large offset costs no precision.
    values = values.astype(np.float32, copy=False)
    values *= 255 / np.float32(high - low) if high > low else 0
    scaled = np.rint(values, out=values).astype(np.uint8)
    return ~scaled * is_valid if invert else scaled


def _compute_range(values: NDArray[Any], where: NDArray[np.bool_]) -> tuple[Any, Any]:
    if where.all():
        return values.min(), values.max()
    return values.min(where=where, initial=np.inf), values.max(where=where, initial=-np.inf)


def _find_valid_values(values: NDArray[Any], nodata: float | None) -> NDArray[np.bool_]:
    """Return where `values` is finite and neither `nodata` nor an undeclared nodata value."""
    is_valid = np.abs(values) < MAX_VALID_MAGNITUDE
    if nodata is not None and abs(nodata) < MAX_VALID_MAGNITUDE:
        is_valid &= values != nodata
    minimum, _ = _compute_range(values, is_valid)
    if minimum <= MAX_NODATA_VALUE:
        # Arrays and many files declare no nodata value. It shows as a gap below all other values.
        is_greater = is_valid & (values > minimum)
        low, high = _compute_range(values, is_greater)
        if 0 < high - low < low - minimum:
            return is_greater
    return is_valid


def _find_inliers(
    values: NDArray[Any], is_valid: NDArray[np.bool_], is_saturated: NDArray[np.bool_] | None
) -> NDArray[np.bool_]:
    """Return `is_valid` without hot and dead pixels.

    A percentile would clip small bright objects and rescale clean images. A 3×3 median keeps
    objects and removes defects, so an outlier lies further outside the median-filtered range
    than that range is wide.
    """
    valid_count = np.count_nonzero(is_valid)
    is_reference = is_valid
    if is_saturated is not None and is_saturated.sum() <= MAX_SATURATED_FRACTION * valid_count:
        is_reference = is_valid & ~is_saturated
    # OpenCV filters only float32, so the values are centered first. Excluded ones become neutral.
    samples = values[is_reference]
    center = np.median(samples[:: len(samples) // 1000 + 1])
    del samples
    centered = np.zeros(values.shape, np.float32)
    np.subtract(values, center, out=centered, where=is_valid, casting="same_kind")
    filtered = cv2.medianBlur(centered * is_reference, 3).reshape(values.shape)
    low, high = _compute_range(filtered, is_reference)
    if high <= low:
        return is_valid
    is_inlier = is_valid & (centered >= 2 * low - high) & (centered <= 2 * high - low)
    outlier_count = valid_count - np.count_nonzero(is_inlier)
    return is_inlier if outlier_count <= MAX_OUTLIER_FRACTION * valid_count else is_valid
