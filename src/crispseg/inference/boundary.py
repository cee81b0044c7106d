"""From coarse logits to masks at the photo's resolution, running the refiner only on outlines."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice, repeat

import numpy as np
from numpy.typing import NDArray

from crispseg.inference.band import Band
from crispseg.inference.coverage import Coverage
from crispseg.inference.patch import Grid, Patch
from crispseg.inference.pyramid import Pyramid
from crispseg.inference.runtimes.graph import Graph
from crispseg.inference.tiling import BLEND, NO_POINTS, Sheet
from crispseg.structures import Mask

SMALLEST_CELL = 1.25
"""Logits whose cells are at most this many photo pixels are already as fine as the photo."""
LARGEST_STEP = 6
"""One pass of the refiner makes cells up to this many times as fine."""
SHEET_CELLS = 2**20
"""An object with more cells than this on a level keeps logits only along its outline."""
GROUP_PIXELS = 2**24
"""Objects are refined together until their windows hold this many pixels, to bound memory."""


@dataclass
class _Work:
    grid: Grid
    given: Coverage | None

    @property
    def pixels(self) -> float:
        """The area of the photo under the grid."""
        left, top, right, bottom = self.grid.box
        return (right - left) * (bottom - top)


def _crop(pixels: NDArray, left: int, top: int, right: int, bottom: int) -> NDArray:
    return pixels[top:bottom, left:right]


def _refine_once(waiting: list[_Work], photo: Pyramid, refiner: Graph) -> None:
    """Take each object to its next level of the photo, with the tiles of all in shared batches."""
    tilings, colours, masks = [], [], []
    for work in waiting:
        level = photo.level_for(max(work.grid.steps), LARGEST_STEP)
        # A window's cells can lose a thin part of the user's mask, so the first pass visits it.
        also = work.given.outline() if work.given and isinstance(work.grid, Patch) else NO_POINTS
        kind = Sheet if work.pixels / 4**level <= SHEET_CELLS else Band
        work.grid = tiling = kind(work.grid, 2**level, photo[level].shape, also)
        tilings.append(tiling)
        colours += tiling.under_tiles(partial(_crop, photo[level]))
        masks += tiling.under_tiles(partial(work.given.on_level, level)) if work.given else []
    logits = [tile for tiling in tilings for tile in tiling.tiles.values()]
    columns = [np.array(column) for column in (colours, logits, masks) if column]
    corrections = iter(refiner.map(*columns)[0] * BLEND if columns else ())
    for tiling in tilings:
        tiling.correct(islice(corrections, len(tiling.tiles)))


def _groups(objects: Iterable[_Work]) -> Iterator[list[_Work]]:
    group: list[_Work] = []
    pixels = 0.0
    for work in objects:
        group.append(work)
        pixels += work.pixels
        if pixels >= GROUP_PIXELS:
            yield group
            group, pixels = [], 0.0
    yield group


def sharpen(
    patches: Iterable[Patch], photo: Pyramid, refiner: Graph, masks: Iterable[Mask] | None = None
) -> Iterator[Grid]:
    """Yield each patch at the photo's resolution. `masks` are for a refiner that reads them."""
    given = repeat(None) if masks is None else map(Coverage, masks)
    for group in _groups(map(_Work, patches, given, strict=False)):
        while waiting := [work for work in group if max(work.grid.steps) > SMALLEST_CELL]:
            _refine_once(waiting, photo, refiner)
        yield from (work.grid for work in group)


def refine(patches: Iterable[Patch], photo: Pyramid, refiner: Graph) -> list[Mask]:
    """Sharpen each patch, level by level, until it has the photo's resolution."""
    return [grid.to_mask(photo.size) for grid in sharpen(patches, photo, refiner)]
