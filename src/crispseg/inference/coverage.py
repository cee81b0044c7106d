"""A user's mask as the networks read it: the share of each cell that it covers, in 0..255."""

import numpy as np
from numpy.typing import NDArray

from crispseg.inference.pyramid import Box, Pyramid, resample
from crispseg.inference.tiling import outline
from crispseg.structures import Mask


class Coverage:
    """A mask at halving sizes, whose pixels line up with those of the photo's pyramid."""

    def __init__(self, mask: Mask) -> None:
        self._mask = mask
        left, top, right, bottom = mask.box
        # Deep enough for the whole mask to be read as 16 cells.
        grain = 2 ** (max(mask.crop.shape) // 16).bit_length()
        self._left, self._top = left - left % grain, top - top % grain
        padding = ((top % grain, -bottom % grain), (left % grain, -right % grain))
        self._levels = Pyramid(np.pad(mask.crop, padding).view(np.uint8) * np.uint8(255))

    def read(self, box: Box, size: tuple[int, int]) -> NDArray[np.uint8]:
        """The photo's xyxy `box` at (height, width) `size`."""
        left, top, right, bottom = box
        step = min((right - left) / size[1], (bottom - top) / size[0])
        level = self._levels.level_for(step, 1.5)
        own = (left - self._left, top - self._top, right - self._left, bottom - self._top)
        x0, y0, x1, y1 = (edge / 2**level for edge in own)
        return resample(self._levels[level], (x0, y0, x1, y1), size, (0,))

    def on_level(self, level: int, left: int, top: int, right: int, bottom: int) -> NDArray:
        """A range of the pixels of one level of the photo."""
        box = (left << level, top << level, right << level, bottom << level)
        return self.read(box, (bottom - top, right - left))

    def outline(self) -> NDArray[np.float64]:
        """The (x, y) of each pixel on the mask's outline."""
        return outline(self._mask.crop.view(np.uint8)) + self._mask.box[:2]
