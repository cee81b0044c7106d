"""Cases cut into the windows and tiles that the two networks of the mask prompt read."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor

from crispseg.inference.boundary import LARGEST_STEP, SMALLEST_CELL, Patch
from crispseg.inference.coverage import Coverage
from crispseg.inference.pyramid import Pyramid
from crispseg.structures.windows import LOGIT_LIMIT, TILE_SIDE, WINDOW_SIDE
from recipes.cases import Case

Scenes = Sequence[tuple[NDArray, list[Case]]]
Lesson = tuple[NDArray, NDArray, NDArray, NDArray]
"""Pixels, logits, the spoilt mask's coverage and the true one's."""


def stacked(lessons: Iterable[Lesson]) -> list[Tensor]:
    return [torch.from_numpy(np.stack(column)) for column in zip(*lessons, strict=True)]


def windows(scenes: Scenes) -> Iterator[Lesson]:
    size = (WINDOW_SIDE, WINDOW_SIDE)
    for pixels, cases in scenes:
        photo = Pyramid(pixels)
        for case in cases:
            box, logits = case.patch.box, case.patch.logits.clip(-LOGIT_LIMIT, LOGIT_LIMIT)
            masks = (Coverage(mask).read(box, size) for mask in (case.given, case.truth))
            yield photo.window(box, WINDOW_SIDE), logits, *masks


def tiles(scenes: Scenes, logits: Iterable[NDArray]) -> Iterator[Lesson]:
    """Tiles along each outline, from the `logits` that the first network made of its window."""
    random, logits = np.random.default_rng(0), iter(logits)
    for pixels, cases in scenes:
        photo = Pyramid(pixels)
        for case in cases:
            patch = Patch(next(logits), case.patch.box)
            if max(patch.steps) > SMALLEST_CELL:
                yield from _tiles_of(case, patch, photo, random)


def _tiles_of(case: Case, patch: Patch, photo: Pyramid, random: Generator) -> Iterator[Lesson]:
    given, truth = Coverage(case.given), Coverage(case.truth)
    first = photo.level_for(max(patch.steps), LARGEST_STEP)
    cells = [patch.logits > 0, given.read(patch.box, patch.logits.shape) > 127]
    outlines = np.argwhere(sum((x != np.roll(x, 1, 0)) | (x != np.roll(x, 1, 1)) for x in cells))
    count = min(round(1.5 * max(patch.steps)), 12, len(outlines))
    for spot in outlines[random.choice(len(outlines), count, replace=False)]:
        later = first > 0 and random.random() < 0.45
        level = random.integers(first) if later else first
        unit, pixels = 2**level, photo[level]
        if min(pixels.shape[:2]) < TILE_SIDE:
            continue
        corner = (spot[::-1] * patch.steps + patch.box[:2]) / unit - random.uniform(4, 44, 2)
        left, top = corner.clip(0, np.subtract(pixels.shape[1::-1], TILE_SIDE)).astype(int).tolist()
        tile = np.array([left, top, left + TILE_SIDE, top + TILE_SIDE])
        source = _after_a_pass(truth, patch, tile * unit, random) if later else patch
        masks = (mask.read(tile * unit, (TILE_SIDE, TILE_SIDE)) for mask in (given, truth))
        colours = pixels[top : top + TILE_SIDE, left : left + TILE_SIDE]
        yield colours, source.read(unit, *tile.tolist()), *masks


def _after_a_pass(truth: Coverage, patch: Patch, box: NDArray, random: Generator) -> Patch:
    """Logits as a coarser pass leaves them: between the truth and what that pass was given."""
    cell = int(box[2] - box[0]) // TILE_SIDE * random.choice([2, 4])
    cells = (box / cell).round().astype(int) + np.array([-2, -2, 2, 2])
    box, before = cells * cell, patch.read(cell, *cells.tolist())
    shares = truth.read(box + np.tile(random.normal(0, 0.4 * cell, 2), 2), before.shape)
    logits = (shares / 255 - 0.5) * random.uniform(4, 10) + random.uniform(0.1, 0.6) * before
    return Patch(logits.astype(np.float32), tuple(box))


def varied(columns: Sequence[Tensor], count: int) -> list[Tensor]:
    """Draw a batch, mirrored and recoloured, with the truth from 0 to 1."""
    rows = torch.randint(len(columns[0]), (count,))
    axes = [axis for axis in (1, 2) if torch.rand(()) < 0.5]
    pixels, logits, given, truth = (column[rows].flip(axes).float() for column in columns)
    gains = torch.empty(count, 1, 1, 3).uniform_(0.9, 1.1) * (
        0.7 + 0.5 * torch.rand(count, 1, 1, 1)
    )
    return [(pixels * gains).clamp(max=255), logits, given, truth / 255]
