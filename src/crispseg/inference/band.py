"""A large object's logits, kept only along its outline."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import product

import cv2
import numpy as np
from numpy.typing import NDArray

from crispseg.inference.patch import Grid
from crispseg.inference.pyramid import resample
from crispseg.inference.tiling import (
    FAR,
    NEAR,
    OVERLAP,
    PITCH,
    Place,
    Tiling,
    outline,
    specks,
    window,
)

# Towards the neighbour before, level with and after a tile: the strip shared, in it and in that.
_STRIPS = {
    -1: (slice(OVERLAP), slice(PITCH, None)),
    0: (slice(None), slice(None)),
    1: (slice(PITCH, None), slice(OVERLAP)),
}
_NEIGHBOURS = [
    (down, across, (y, x), (their_y, their_x))
    for (down, (y, their_y)), (across, (x, their_x)) in product(_STRIPS.items(), repeat=2)
]


def _touched(left: int, top: int, right: int, bottom: int) -> Iterator[Place]:
    """The tiles that hold some of a range of cells."""
    rows = range((top - OVERLAP) // PITCH, (bottom - 1) // PITCH + 1)
    return product(rows, range((left - OVERLAP) // PITCH, (right - 1) // PITCH + 1))


class Band(Tiling):
    """Off its tiles it holds a byte a cell, as a `Mask` does, and asks the coarser grid."""

    def _lay(self, coarse: Grid, asked: set[Place]) -> None:
        unit, rough = self._unit, coarse.inside

        def enlarged(left: int, top: int, right: int, bottom: int) -> NDArray:
            box = coarse.in_cells(unit, left, top, right, bottom)
            return resample(rough, box, (bottom - top, right - left), (0,), cv2.INTER_NEAREST)

        self._inside, self._unrefined = self._on_photo(enlarged), partial(coarse.read, unit)
        self._specks: dict[Place, list[int]] = defaultdict(list)
        self._fills: list[tuple[NDArray, int]] = []
        # The sign can change only within a cell of the coarse outline.
        steps = np.array(coarse.steps) / unit
        points = outline(rough) * steps + np.array(coarse.box[:2]) / unit
        places, self.tiles = sorted(self._tiles_near(points, steps + 1) | asked), {}
        for place, tile in zip(places, self.under_tiles(self._unrefined, places), strict=True):
            self._inside[window(*place)] = signs = tile > 0
            if (
                0 < np.count_nonzero(signs[NEAR:FAR, NEAR:FAR]) < (FAR - NEAR) ** 2
                or place in asked
            ):
                self.tiles[place] = tile

    @property
    def inside(self) -> NDArray[np.uint8]:
        return self._inside

    def correct(self, corrections: Iterable[NDArray]) -> None:
        for (row, column), correction in zip(self.tiles, corrections, strict=True):
            for down, across, ours, theirs in _NEIGHBOURS:
                if (tile := self.tiles.get((row + down, column + across))) is not None:
                    tile[theirs] += correction[ours]
        for place, tile in self.tiles.items():
            self._inside[window(*place)] = tile > 0
        self._fills = specks(self._inside)
        for number, (ring, logit) in enumerate(self._fills):
            cv2.fillPoly(self._inside, [ring], (int(logit > 0),))
            x, y, width, height = cv2.boundingRect(ring)
            for place in _touched(x, y, x + width, y + height):
                self._specks[place].append(number)

    def cells(self, left: int, top: int, right: int, bottom: int) -> NDArray:
        logits = self._on_photo(self._unrefined, (left, top, right, bottom))
        fills: set[int] = set()
        for place in _touched(left, top, right, bottom):
            fills.update(self._specks.get(place, ()))
            if (tile := self.tiles.get(place)) is not None:
                y, x = top - place[0] * PITCH, left - place[1] * PITCH
                part = tile[max(y, 0) : y + bottom - top, max(x, 0) : x + right - left]
                logits[max(-y, 0) :, max(-x, 0) :][: len(part), : part.shape[1]] = part
        for ring, logit in (self._fills[number] for number in sorted(fills)):
            cv2.fillPoly(logits, [ring], (logit,), offset=(-left, -top))
        return logits
