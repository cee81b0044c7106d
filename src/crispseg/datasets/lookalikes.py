"""Finding the same photo twice, even after it was resized or compressed again."""

from collections.abc import Iterator

import cv2
import numpy as np
from numpy.typing import NDArray

_SIDE = 16
_LIKENESS = 0.999  # Correlation. Two dark, nearly empty photos differ little but do not correlate.
_MAX_DIFFERENCE = 4  # Grey levels. Two parts under one fixed camera correlate but differ somewhere.


def thumbnail(pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
    small = cv2.resize(pixels, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA)
    return np.asarray(cv2.cvtColor(small, cv2.COLOR_RGB2GRAY), np.uint8).ravel()


def lookalikes(first: NDArray[np.uint8], second: NDArray[np.uint8]) -> Iterator[tuple[int, int]]:
    """Pair each row of `second` with the thumbnail in `first` that shows the same, if any."""
    references = _normalised(first)
    for start in range(0, len(second), 256):
        likeness = _normalised(second[start : start + 256]) @ references.T
        for row, scores in enumerate(likeness, start):
            near = np.flatnonzero(scores >= _LIKENESS)
            difference = np.abs(first[near].astype(np.int16) - second[row]).max(axis=1, initial=0)
            if len(near) and difference.min() <= _MAX_DIFFERENCE:
                yield int(near[difference.argmin()]), row


def _normalised(thumbnails: NDArray[np.uint8]) -> NDArray[np.float32]:
    values = thumbnails.astype(np.float32)
    # The small offset gives a photo of one flat colour a direction, so that it matches itself.
    values -= values.mean(axis=1, keepdims=True) - np.float32(0.01)
    return values / np.linalg.norm(values, axis=1, keepdims=True)
