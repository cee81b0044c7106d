"""A coarser grid enlarged to one level of the photo, and laid with tiles along its outline."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from crispseg.inference.patch import Grid, Range
from crispseg.structures.windows import TILE_SIDE

OVERLAP = 8
PITCH = TILE_SIDE - OVERLAP
# One pixel more than a tile's middle, or an outline exactly between two tiles is in neither.
NEAR, FAR = OVERLAP // 2 - 1, TILE_SIDE - OVERLAP // 2 + 1
SPECK = 0.004
"""An island or hole is noise if its bounding box is less than this share of the mask's area."""
NO_POINTS = np.zeros((0, 2))

# Neighbouring tiles fade into each other, and the outermost into the unrefined logits.
_RAMP = np.minimum((np.arange(TILE_SIDE, dtype=np.float32) + 0.5) / OVERLAP, 1)
BLEND = np.outer(np.minimum(_RAMP, _RAMP[::-1]), np.minimum(_RAMP, _RAMP[::-1]))

Place = tuple[int, int]
"""A tile's row and column."""
Reader = Callable[[int, int, int, int], NDArray]


def window(row: int, column: int) -> tuple[slice, slice]:
    top, left = row * PITCH, column * PITCH
    return slice(top, top + TILE_SIDE), slice(left, left + TILE_SIDE)


def outline(inside: NDArray[np.uint8]) -> NDArray:
    """The centre (x, y) of each cell of a mask that touches the background."""
    rings, _ = cv2.findContours(inside, cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)
    return np.concatenate(rings)[:, 0] + 0.5 if rings else NO_POINTS


def specks(inside: NDArray[np.uint8]) -> list[tuple[NDArray, int]]:
    """The rings of tiny islands and holes, each with the logit to fill it with.

    Where the head is unsure, the refiner follows texture and leaves them.
    """
    rings, family = cv2.findContours(inside, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    if len(rings) < 2:
        return []
    smallest = SPECK * np.count_nonzero(inside)
    found = [
        (ring, -2 if parent < 0 else 2)
        for ring, parent in zip(rings, family[0, :, 3].tolist(), strict=True)
        if math.prod(cv2.boundingRect(ring)[2:]) < smallest
    ]
    # Holes first: filling one in an island must not bring a part of that island back.
    return sorted(found, key=lambda speck: -speck[1])


def _covering(first: int, last: int) -> tuple[int, int]:
    """The range of the fewest tiles whose middles cover first..last, centred on it."""
    length = math.ceil((last - first) / PITCH) * PITCH + OVERLAP
    start = (first + last - length) // 2
    return start, start + length


def _nearest(first: int, last: int, length: int) -> tuple[int, int, int, int]:
    """The pixels of 0..length nearest to a range, and how many it has before and after them."""
    start, stop = min(max(first, 0), length - 1), min(max(last, 1), length)
    before = min(max(start - first, 0), last - first - 1)
    return start, stop, before, last - first - before - (stop - start)


class Tiling(Grid):
    tiles: dict[Place, NDArray]
    """The logits that the refiner is to correct."""

    def __init__(self, coarse: Grid, unit: int, size: Sequence[int], also: NDArray) -> None:
        """Lay tiles on the level of (height, width) `size` whose pixels are `unit` wide.

        They follow the outline of `coarse`, and `also` cover these (x, y) points of the photo.
        """
        self._unit, self._size = unit, size
        left, top, right, bottom = coarse.extent(unit, size)
        if len(also):
            also = (also // unit).astype(int).clip(0, (size[1] - 1, size[0] - 1))
            left, top = np.minimum(also.min(0), (left, top)).tolist()
            right, bottom = np.maximum(also.max(0) + 1, (right, bottom)).tolist()
        (left, right), (top, bottom) = _covering(left, right), _covering(top, bottom)
        self._left, self._top, self._shape = left, top, (bottom - top, right - left)
        self.box = (left * unit, top * unit, right * unit, bottom * unit)
        self._lay(coarse, self._tiles_near(also + 0.5, 0))

    @abstractmethod
    def _lay(self, coarse: Grid, asked: set[Place]) -> None:
        """Set `tiles` to those `asked` for and those in whose middle the mask changes."""

    @abstractmethod
    def correct(self, corrections: Iterable[NDArray]) -> None:
        """Add a correction, already faded by `BLEND`, on each tile, and remove specks."""

    @property
    def shape(self) -> tuple[int, int]:
        return self._shape

    def under_tiles(self, read: Reader, places: Iterable[Place] | None = None) -> list[NDArray]:
        """What `read` gives for each tile's range of the level's pixels."""
        corners = ((x * PITCH, y * PITCH) for y, x in (self.tiles if places is None else places))
        return [self._on_photo(read, (x, y, x + TILE_SIDE, y + TILE_SIDE)) for x, y in corners]

    def _on_photo(self, read: Reader, cells: Range | None = None) -> NDArray:
        """Read some cells or all. Repeating the last pixel keeps the photo's edge from showing."""
        left, top, right, bottom = cells or (0, 0, self._shape[1], self._shape[0])
        left, top, right, bottom = (
            left + self._left,
            top + self._top,
            right + self._left,
            bottom + self._top,
        )
        height, width = self._size[:2]
        if left >= 0 and top >= 0 and right <= width and bottom <= height:
            return read(left, top, right, bottom)
        left, right, before, after = _nearest(left, right, width)
        top, bottom, above, below = _nearest(top, bottom, height)
        found = read(left, top, right, bottom)
        return cv2.copyMakeBorder(found, above, below, before, after, cv2.BORDER_REPLICATE)

    def _tiles_near(self, points: NDArray, reach: NDArray | float) -> set[Place]:
        """The tiles whose middles come within `reach` of (x, y) points of the level."""
        if not len(points):
            return set()
        counts = np.array(self._shape[::-1]) // PITCH
        points = points - (self._left + OVERLAP / 2, self._top + OVERLAP / 2)
        first, last = (
            ((points + way * reach) // PITCH).astype(int).clip(0, counts - 1) for way in (-1, 1)
        )
        near = np.zeros(counts[::-1], bool)
        for offset in np.ndindex(*(last - first).max(0) + 1):
            x, y = np.minimum(first + offset, last).T
            near[y, x] = True
        return {(row, column) for row, column in np.argwhere(near).tolist()}


class Sheet(Tiling):
    """Logits in every cell, which is quickest for a small object."""

    def _lay(self, coarse: Grid, asked: set[Place]) -> None:
        self._logits = self._on_photo(lambda *pixels: coarse.read(self._unit, *pixels))
        sums = cv2.integral(self.inside)
        rows = sums[FAR::PITCH] - sums[NEAR:-PITCH:PITCH]
        filled = rows[:, FAR::PITCH] - rows[:, NEAR:-PITCH:PITCH]
        mixed = np.argwhere((filled > 0) & (filled < (FAR - NEAR) ** 2)).tolist()
        places = sorted(asked.union((row, column) for row, column in mixed))
        self.tiles = {place: self._logits[window(*place)] for place in places}

    @property
    def inside(self) -> NDArray[np.uint8]:
        return (self._logits > 0).view(np.uint8)

    def cells(self, left: int, top: int, right: int, bottom: int) -> NDArray:
        return self._logits[top:bottom, left:right]

    def correct(self, corrections: Iterable[NDArray]) -> None:
        for tile, correction in zip(self.tiles.values(), corrections, strict=True):
            tile += correction
        for ring, logit in specks(self.inside):
            cv2.fillPoly(self._logits, [ring], (logit,))
