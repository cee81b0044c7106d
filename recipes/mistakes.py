"""True masks spoilt as real models and labelling tools spoil them."""

import math
from collections.abc import Callable

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from crispseg.structures import Mask

Shares = NDArray[np.float32]
"""A mask from 0 to 1, with room around it."""


def spread(random: Generator, low: float, high: float) -> float:
    """A number that is as likely in each octave."""
    return math.exp(random.uniform(math.log(low), math.log(high)))


def _resized(shares: Shares, shape: tuple[int, ...], method: int) -> Shares:
    return cv2.resize(shares, shape[::-1], interpolation=method)


def _waves(random: Generator, shape: tuple[int, ...]) -> Shares:
    side = random.integers(3, 12)
    return _resized(random.standard_normal((side, side), np.float32), shape, cv2.INTER_CUBIC)


def coarse_grid(shares: Shares, random: Generator) -> Shares:
    """Mask R-CNN's grid over the box, or YOLO's square cells; smooth or as steps."""
    side = 1.25 * spread(random, 10, 60)
    scales = side / np.array(shares.shape if random.random() < 0.6 else [max(shares.shape)] * 2)
    shape = tuple(max(round(x), 2) for x in shares.shape * scales.clip(max=0.7))
    method = cv2.INTER_LINEAR if random.random() < 0.75 else cv2.INTER_NEAREST_EXACT
    return _resized(_resized(shares, shape, cv2.INTER_AREA), shares.shape, method)


def few_vertices(shares: Shares, random: Generator) -> Shares:
    rings, _ = cv2.findContours((shares > 0.5).view(np.uint8), cv2.RETR_EXTERNAL, 1)
    slack = max(spread(random, 0.004, 0.03) * math.sqrt(shares.size), 1)
    return cv2.fillPoly(0 * shares, [cv2.approxPolyDP(ring, slack, True) for ring in rings], 1)


def blobby(shares: Shares, random: Generator) -> Shares:
    """An unsure model rounds off limbs, bridges gaps, and strays to either side."""
    small = _resized(shares, (40, 40), cv2.INTER_AREA)
    small = cv2.GaussianBlur(small, (0, 0), spread(random, 0.7, 2.8))
    doubt = 4 * small * (1 - small) + 0.25
    small += doubt * (spread(random, 0.05, 0.3) * _waves(random, (40, 40)) + random.normal(0, 0.07))
    return _resized(small, shares.shape, cv2.INTER_LINEAR)


def shifted(shares: Shares, random: Generator) -> Shares:
    """Moved as a whole, and bent."""
    reach = max(spread(random, 0.003, 0.025) * math.sqrt(shares.size), 0.6)
    y, x = (
        axis + np.float32(reach * random.normal()) + 0.7 * reach * _waves(random, shares.shape)
        for axis in np.indices(shares.shape, np.float32)
    )
    return cv2.remap(shares, x, y, cv2.INTER_LINEAR)


def swollen(shares: Shares, random: Generator) -> Shares:
    """Too fat or too thin all round."""
    soft = cv2.GaussianBlur(shares, (0, 0), 1 + spread(random, 0.002, 0.015) * min(shares.shape))
    return soft + random.choice([-0.3, 0.3, 0.35])


def cut_at_box(shares: Shares, random: Generator) -> Shares:
    x, y, width, height = cv2.boundingRect((shares > 0.5).view(np.uint8))
    cuts = random.uniform(-0.06, 0.09, 4).clip(min=0) * (width, height, width, height)
    left, top, right, bottom = cuts.round().astype(int)
    kept = np.s_[y + top : y + height - bottom, x + left : x + width - right]
    result = 0 * shares
    result[kept] = shares[kept]
    return result


def spotted(shares: Shares, random: Generator) -> Shares:
    """Small holes, bites and stray islands."""
    result = shares.copy()
    for _ in range(random.integers(1, 7)):
        y, x = (int(random.uniform(0.12, 0.88) * side) for side in shares.shape)
        axes = [round(spread(random, 0.008, 0.06) * math.sqrt(shares.size)) for _ in "xy"]
        cv2.ellipse(
            result, (x, y), axes, random.uniform(0, 180), 0, 360, int(shares[y, x] < 0.5), -1
        )
    return result


# Each mistake with its chance, in the order in which a model would make them.
MISTAKES: dict[Callable[[Shares, Generator], Shares], float] = {
    blobby: 0.25,
    shifted: 0.22,
    swollen: 0.08,
    spotted: 0.12,
    coarse_grid: 0.6,
    few_vertices: 0.15,
    cut_at_box: 0.15,
}


def spoilt(mask: Mask, random: Generator, mild: float = 0) -> Mask:
    """The mask with some mistakes, or none. The chance is `mild` that a grid is the only one."""
    down, across = (round(random.uniform(0.1, 0.15) * side) + 2 for side in mask.crop.shape)
    shares = np.pad(mask.crop, ((down, down), (across, across))).astype(np.float32)
    mistakes = {coarse_grid: 1.0} if mild and random.random() < mild else MISTAKES
    for mistake, chance in mistakes.items():
        if random.random() < chance:
            shares = mistake(shares, random)
    result = Mask.from_crop(shares > 0.5, mask.top - down, mask.left - across, mask.size)
    return result if result.iou(mask) > 0.4 else mask
