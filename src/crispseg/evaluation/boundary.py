"""Boundary IoU (Cheng et al., CVPR 2021): the IoU of the bands just inside two outlines."""

import math

import cv2
import numpy as np

from crispseg.structures import Mask

BAND_SHARE = 0.02


def band_width(size: tuple[int, int]) -> int:
    """Return 2% of the photo's diagonal in pixels: 16 at 640×480."""
    return max(1, round(BAND_SHARE * math.hypot(*size)))


def band(mask: Mask) -> Mask:
    """Return the mask less its erosion by a square. Beyond the photo's edge is background."""
    side = 2 * band_width(mask.size) + 1
    if min(mask.crop.shape) < side:
        return mask
    inner = cv2.erode(mask.crop.view(np.uint8), np.ones((side, side), np.uint8), borderValue=0)
    # The band holds the mask's outermost pixels, so the crop stays tight.
    return Mask(mask.crop ^ inner.view(bool), mask.top, mask.left, mask.size)


def boundary_iou(first: Mask, second: Mask) -> float:
    """Return the IoU of two masks' bands."""
    return band(first).iou(band(second))
