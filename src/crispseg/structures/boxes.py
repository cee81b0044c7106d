"""Boxes are xyxy with exclusive far edges; COCO files hold them as xywh."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray


def xyxy_to_xywh(boxes: ArrayLike) -> NDArray[np.float64]:
    """Convert (..., 4) boxes to COCO's corner and extent."""
    converted = np.array(boxes, np.float64)
    converted[..., 2:] -= converted[..., :2]
    return converted


def xywh_to_xyxy(boxes: ArrayLike) -> NDArray[np.float64]:
    """Convert (..., 4) boxes from COCO's corner and extent."""
    converted = np.array(boxes, np.float64)
    converted[..., 2:] += converted[..., :2]
    return converted


def pyramid_levels(boxes: Any) -> Any:
    """clamp(⌊log₂(√area / 56)⌋, 0, 3) for a (K, 4) array or tensor: 0 is P2 and 3 is P5."""
    areas = (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])
    return sum(1 * (areas >= side**2) for side in (112, 224, 448))
