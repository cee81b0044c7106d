"""A photo at halving sizes, so that reading it at any scale is quick and free of aliasing."""

import copy
import math
from typing import Self

import cv2
import numpy as np
from numpy.typing import NDArray

from crispseg.structures.windows import OUTSIDE

Box = tuple[float, float, float, float]


def resample(
    source: NDArray, box: Box, size: tuple[int, int], outside: tuple, method: int = cv2.INTER_LINEAR
) -> NDArray:
    """Read the xyxy `box` of `source` into (height, width) `size`."""
    left, top, right, bottom = box
    step_x, step_y = (right - left) / size[1], (bottom - top) / size[0]
    # OpenCV puts pixel centres on whole numbers, half a pixel before ours.
    matrix = np.array([[step_x, 0, left + (step_x - 1) / 2], [0, step_y, top + (step_y - 1) / 2]])
    flags = method | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(source, matrix, size[::-1], flags=flags, borderValue=outside)


def _halved(pixels: NDArray) -> NDArray:
    return cv2.resize(pixels, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)


class Pyramid:
    """A pixel of level k covers 2ᵏ×2ᵏ of the photo's. Levels are made when first read."""

    def __init__(self, pixels: NDArray[np.uint8]) -> None:
        self.size = (pixels.shape[0], pixels.shape[1])
        self.deepest = int(math.log2(min(self.size)))
        self._levels = [pixels]

    def __getitem__(self, level: int) -> NDArray[np.uint8]:
        while len(self._levels) <= level:
            self._levels.append(_halved(self._levels[-1]))
        return self._levels[level]

    def level_for(self, step: float, most: float) -> int:
        """The finest level on which `step` photo pixels are at most `most` pixels."""
        return min(max(math.ceil(math.log2(step / most)), 0), self.deepest)

    def level_behind(self, size: tuple[int, int]) -> int:
        """The level from which the whole photo is read at (height, width) `size`."""
        return self.level_for(min(self.size[0] / size[0], self.size[1] / size[1]), 2)

    def resized(self, size: tuple[int, int]) -> NDArray:
        shrinks = self.size[0] > size[0] and self.size[1] > size[1]
        method = cv2.INTER_AREA if shrinks else cv2.INTER_CUBIC
        return cv2.resize(self[self.level_behind(size)], size[::-1], interpolation=method)

    def with_level(self, level: int, pixels: NDArray[np.uint8]) -> Self:
        """A copy with other pixels on one level, and so on the coarser ones."""
        other = copy.copy(self)
        other._levels = [*map(self.__getitem__, range(level)), pixels]
        return other

    def window(self, box: Box, side: int) -> NDArray[np.uint8]:
        """The xyxy `box`, which may reach past the photo, as a square of `side` pixels."""
        left, top, right, bottom = box
        level = self.level_for(max(right - left, bottom - top) / side, 4)
        unit = 2**level
        scaled = (left / unit, top / unit, right / unit, bottom / unit)
        return _halved(resample(self[level], scaled, (2 * side, 2 * side), OUTSIDE))
