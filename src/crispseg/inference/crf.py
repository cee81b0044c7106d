"""ConvCRF (Teichmann and Cipolla 2018) for one mask's logits.

The arithmetic takes NumPy arrays, to predict, or PyTorch tensors, to fit the five scalars.
"""

import math
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Self

import cv2
import numpy as np
from numpy.typing import NDArray

from crispseg.inference.resampling import half, identity, read_rows
from crispseg.options import MaskRcnnCrfOptions

TILE = 240
"""Small enough that a tile's kernels stay in the processor's cache."""


@dataclass(frozen=True)
class Crf:
    """The defaults are the reference implementation's."""

    smooth_weight: Any = 3.0
    smooth_scale: Any = 3.0
    colour_weight: Any = 10.0
    colour_scale: Any = 13.0
    omega: Any = 0.2
    position_scale: float = 0.0
    window: int = 11
    iterations: int = 5
    pooling: int = 4
    start: str = "reference"

    @classmethod
    def of(cls, options: MaskRcnnCrfOptions) -> Self:
        return cls(**{name: getattr(options, f"crf_{name}") for name in cls.__dataclass_fields__})

    @property
    def reach(self) -> int:
        """No pixel influences one that is farther away than this."""
        return self.iterations * self.pooling * (self.window // 2 + (self.pooling > 1))

    def kernel(self, distance2: float, colour_distance2: Any, xp: ModuleType = np) -> Any:
        """k(p, q), from the squared distances between two pixels' places and colours."""
        smooth = self.smooth_weight * math.e ** (-distance2 / (2 * self.smooth_scale**2))
        near = math.exp(-distance2 / (2 * self.position_scale**2)) if self.position_scale else 1
        alike = xp.exp(colour_distance2 * (-0.5 / self.colour_scale**2))
        return smooth + (self.colour_weight * near) * alike

    def __call__(self, logits: Any, colours: Any, xp: ModuleType = np) -> Any:
        """Run d ← (1−ω)z + ω Σ k(p,q) tanh(d(q)/2) on (..., H, W) logits z.

        `colours` are (3, ..., H, W) floats in 0..255.
        """
        add_product = _add_product if xp is np else xp.Tensor.addcmul_
        grid = _Grid(logits.shape[-2:], self.pooling, self.window // 2, xp)
        colours, kernels = grid.flatten(colours), {}
        for shift, distance2 in grid.shifts.items():
            red, green, blue = colours[..., shift:] - colours[..., :-shift]
            add_product(unlike := red * red, green, green)
            add_product(unlike, blue, blue)
            kernels[shift] = self.kernel(distance2, unlike, xp)
        beliefs = logits
        for step in range(self.iterations):
            raw = step == 0 and self.start == "reference"
            votes = grid.flatten(beliefs if raw else xp.tanh(beliefs / 2))
            message = (self.smooth_weight + self.colour_weight) * votes
            for shift, kernel in kernels.items():  # k is symmetric: one array serves both ways.
                add_product(message[..., :-shift], kernel, votes[..., shift:])
                add_product(message[..., shift:], kernel, votes[..., :-shift])
            beliefs = (1 - self.omega) * logits + self.omega * grid.restore(message)
        return beliefs

    def mask(self, logits: NDArray[np.float32], pixels: NDArray[np.uint8]) -> NDArray[np.bool_]:
        """Threshold the result for (H, W) logits and (H, W, 3) pixels, working only on outlines.

        Where all logits within reach have one sign, so has every message, and nothing changes.
        """
        before, reach = logits >= 0, self.reach
        after, side = before.copy(), TILE // self.pooling * self.pooling
        for top in range(0, len(logits), side):
            for left in range(0, logits.shape[1], side):
                y, x = min(top, reach), min(left, reach)
                around = np.s_[top - y : top + side + reach, left - x : left + side + reach]
                if before[around].any() and not before[around].all():
                    colours = pixels[around].transpose(2, 0, 1).astype(np.float32, order="C")
                    beliefs = self(logits[around], colours)[y : y + side, x : x + side]
                    after[top : top + side, left : left + side] = beliefs >= 0
        return after


def _add_product(total: NDArray, first: NDArray, second: NDArray) -> None:
    cv2.accumulateProduct(first, second, total)  # In one pass, where NumPy makes two.


class _Grid:
    """Pooled maps laid out in one line, so that each neighbour is a contiguous slice away.

    Zeros after each row stand for the pixels off the image.
    """

    def __init__(self, size: tuple[int, int], pooling: int, radius: int, xp: ModuleType) -> None:
        self._xp = xp
        self._height, self._width = (math.ceil(side / pooling) for side in size)
        self._pitch = self._width + 2 * radius
        self._matrices = [_pooling(side, pooling, xp) for side in size] if pooling > 1 else None
        self.shifts = {
            shift: pooling**2 * (down**2 + across**2)
            for down in range(min(radius + 1, self._height))
            for across in range(-radius, radius + 1)
            if (shift := down * self._pitch + across) > 0
        }
        """Half of the window's cells, each with its squared distance in pixels."""

    def flatten(self, maps: Any) -> Any:
        if self._matrices:
            maps = self._matrices[0][0] @ maps @ self._matrices[1][0].T
        padded = self._xp.zeros((*maps.shape[:-1], self._pitch), dtype=maps.dtype)
        padded[..., : self._width] = maps
        return padded.reshape(*maps.shape[:-2], -1)

    def restore(self, line: Any) -> Any:
        maps = line.reshape(*line.shape[:-1], self._height, self._pitch)[..., : self._width]
        return self._matrices[0][1] @ maps @ self._matrices[1][1].T if self._matrices else maps


def _pooling(side: int, factor: int, xp: ModuleType) -> tuple[Any, Any]:
    """Matrices that average an axis in runs of `factor`, and resize it back."""
    cells = math.ceil(side / factor)
    members = identity(cells)[:, np.arange(side) // factor]
    back = read_rows(identity(cells), half(cells, cells * factor)[:side])
    return xp.asarray(members / members.sum(1, keepdims=True)), xp.asarray(back)
