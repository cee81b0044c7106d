"""One object's logits on a grid of cells that is stretched over a part of the photo."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from crispseg.inference.pyramid import Box, resample
from crispseg.structures import Mask
from crispseg.structures.windows import LOGIT_LIMIT

Range = tuple[int, int, int, int]
"""Whole cells or pixels, xyxy."""


class Grid(ABC):
    """Beyond its xyxy `box`, everything is background."""

    box: Box

    @property
    @abstractmethod
    def inside(self) -> NDArray[np.uint8]:
        """1 in each cell whose logit is positive."""

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]: ...

    @abstractmethod
    def cells(self, left: int, top: int, right: int, bottom: int) -> NDArray:
        """The logits of a range of the grid's own cells."""

    @property
    def steps(self) -> tuple[float, float]:
        """A cell's width and height in photo pixels."""
        left, top, right, bottom = self.box
        return (right - left) / self.shape[1], (bottom - top) / self.shape[0]

    def extent(self, unit: int, size: Sequence[int]) -> Range:
        """Whole pixels of a level, inside its `size`, that hold the mask and a cell around it."""
        x, y, width, height = cv2.boundingRect(self.inside)
        (left, top, _, _), (across, down) = self.box, self.steps
        first_x = min(max(math.floor((left + (x - 1) * across) / unit), 0), size[1] - 1)
        first_y = min(max(math.floor((top + (y - 1) * down) / unit), 0), size[0] - 1)
        last_x = min(math.ceil((left + (x + width + 1) * across) / unit), size[1])
        last_y = min(math.ceil((top + (y + height + 1) * down) / unit), size[0])
        return first_x, first_y, max(last_x, first_x + 1), max(last_y, first_y + 1)

    def tight_box(self) -> Box:
        """On the photo, around the cells that are inside; empty if there are none."""
        x, y, width, height = cv2.boundingRect(self.inside)
        (left, top, _, _), (across, down) = self.box, self.steps
        left, top = left + x * across, top + y * down
        return left, top, left + width * across, top + height * down

    def in_cells(self, unit: float, left: float, top: float, right: float, bottom: float) -> Box:
        """Where on the grid a box lies, whose pixels are `unit` photo pixels wide."""
        (x, y, _, _), (across, down) = self.box, self.steps
        return (
            (left * unit - x) / across,
            (top * unit - y) / down,
            (right * unit - x) / across,
            (bottom * unit - y) / down,
        )

    def read(self, unit: int, left: int, top: int, right: int, bottom: int) -> NDArray[np.float32]:
        """The logits on a range of pixels that are `unit` photo pixels wide."""
        return self.sample(
            self.in_cells(unit, left, top, right, bottom), (bottom - top, right - left)
        )

    def sample(self, box: Box, size: tuple[int, int]) -> NDArray[np.float32]:
        """The logits in a box that is given in cells, at (height, width) `size`."""
        (left, top, right, bottom), (height, width) = box, self.shape
        x, y = min(max(int(left) - 1, 0), width - 1), min(max(int(top) - 1, 0), height - 1)
        last = min(max(int(right) + 2, x + 1), width), min(max(int(bottom) + 2, y + 1), height)
        near = self.cells(x, y, *last).clip(-LOGIT_LIMIT, LOGIT_LIMIT)
        return resample(near, (left - x, top - y, right - x, bottom - y), size, (-LOGIT_LIMIT,))

    def to_mask(self, size: tuple[int, int]) -> Mask:
        if self.steps == (1, 1) and self.box[0] % 1 == self.box[1] % 1 == 0:
            return Mask.from_crop(self.inside.view(bool), int(self.box[1]), int(self.box[0]), size)
        extent = self.extent(1, size)
        return Mask.from_crop(self.read(1, *extent) > 0, extent[1], extent[0], size)


@dataclass
class Patch(Grid):
    """One object's (h, w) logits, stretched over the xyxy `box` of the photo."""

    logits: NDArray
    box: Box

    @property
    def inside(self) -> NDArray[np.uint8]:
        return (self.logits > 0).view(np.uint8)

    @property
    def shape(self) -> tuple[int, int]:
        return self.logits.shape[0], self.logits.shape[1]

    def cells(self, left: int, top: int, right: int, bottom: int) -> NDArray:
        return self.logits[top:bottom, left:right]
