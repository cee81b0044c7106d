"""Polygons that the rasteriser turns back into exactly the mask they were traced from."""

import cv2
import numpy as np
from numpy.typing import NDArray

from crispseg.structures import Mask

Ring = NDArray[np.float64]


def trace(mask: Mask) -> list[Ring]:
    """Return one (K, 2) ring along the pixels' edges for each part, with its holes joined in."""
    if not mask.area:
        return []
    # OpenCV walks pixel centres. At twice the size, each centre lies by one corner of a pixel.
    doubled = cv2.resize(
        mask.crop.view(np.uint8), None, fx=2, fy=2, interpolation=cv2.INTER_NEAREST
    )
    contours, tree = cv2.findContours(doubled, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    parts: dict[int, list[Ring]] = {}
    for index, (contour, parent) in enumerate(zip(contours, tree[0, :, 3].tolist(), strict=True)):
        corners = (contour[:, 0] + 1) // 2 + np.array([mask.left, mask.top], np.float64)
        ring = corners[(corners != np.roll(corners, 1, axis=0)).any(axis=1)]
        parts.setdefault(index if parent < 0 else parent, []).append(ring)
    return [join(rings) for rings in parts.values()]


def join(rings: list[Ring]) -> Ring:
    """Make one ring of several that do not cross, by walking out to each and back the same way.

    Such a bridge has no width, so it covers no pixel.
    """
    base, *others = sorted(rings, key=len, reverse=True)
    detours: dict[int, list[Ring]] = {}
    for ring in others:
        gate = _nearest(base, ring[0])
        entry = _nearest(ring, base[gate])
        gate = _nearest(base, ring[entry])
        detours.setdefault(gate, []).extend([ring[entry:], ring[: entry + 1]])
        detours[gate].append(base[gate : gate + 1])
    pieces, done = [], 0
    for gate in sorted(detours):
        pieces += [base[done : gate + 1], *detours[gate]]
        done = gate + 1
    return np.concatenate([*pieces, base[done:]])


def _nearest(ring: Ring, point: NDArray[np.float64]) -> int:
    return int(np.square(ring - point).sum(axis=1).argmin())
