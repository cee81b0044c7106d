"""What the drivers of all trained architectures share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import cv2
import numpy as np
from numpy.typing import NDArray

from crispseg.inference.pyramid import Pyramid
from crispseg.inference.rois import Floats
from crispseg.inference.runtimes.graph import Graph
from crispseg.model_folder import Trained
from crispseg.structures import Instances, Mask
from crispseg.structures.windows import OUTSIDE

Graphs = Callable[[str], Graph]
"""Gives a network's graph by its name."""
Found = tuple[Floats, Floats, NDArray[np.int64], Sequence[Mask]]
"""Boxes in the photo's pixels, scores, labels and masks, best first."""


def scaled(size: tuple[int, int], scale: float) -> tuple[int, int]:
    height, width = (max(int(side * scale + 1e-6), 1) for side in size)
    return height, width


@dataclass(frozen=True)
class Frame:
    """A photo as a network sees it: resized, then padded right and below to whole strides."""

    photo: Pyramid
    size: tuple[int, int]
    """Without the padding."""
    pixels: NDArray
    """(1, H, W, 3)."""

    @classmethod
    def of(cls, photo: Pyramid, scale: float) -> Self:
        height, width = scaled(photo.size, scale)
        # Enlarged bilinearly, as in training.
        pixels = (
            photo.resized((height, width)) if scale < 1 else cv2.resize(photo[0], (width, height))
        )
        below, right = (32 * math.ceil(side / 32) - side for side in (height, width))
        padded = cv2.copyMakeBorder(pixels, 0, below, 0, right, cv2.BORDER_CONSTANT, value=OUTSIDE)
        return cls(photo, (height, width), padded[None])

    def clipped(self, boxes: Floats) -> Floats:
        return boxes.clip(0, np.array(self.size[::-1] * 2, np.float32))

    def on_photo(self, boxes: Floats) -> Floats:
        return boxes * np.divide(self.photo.size[::-1] * 2, self.size[::-1] * 2, dtype=np.float32)


class TrainedPipeline(ABC):
    def __init__(self, settings: Trained, graphs: Graphs) -> None:
        self.classes, self.category_ids = settings.classes, settings.category_ids
        self.conf, self.size = settings.conf, settings.options.size
        self.options: Any = settings.options
        self.image = graphs("image")

    def frame(self, photo: Pyramid) -> Frame:
        return Frame.of(photo, self.options.scale_for(photo.size))

    def restored(self, photo: Pyramid) -> Pyramid:
        """The pixels in which to search."""
        return photo

    def look_ahead(self, photos: Sequence[Pyramid]) -> None:
        self.image.look_ahead([self.frame(photo).pixels for photo in photos])

    @abstractmethod
    def find(self, frame: Frame, conf: float, wanted: Sequence[int]) -> Found: ...

    def __call__(self, photo: Pyramid, conf: float, wanted: Sequence[int]) -> Instances:
        boxes, scores, labels, masks = self.find(self.frame(self.restored(photo)), conf, wanted)
        # A two-stage detector is also limited by its number of proposals.
        limit = min(self.options.max_objects, getattr(self.options, "proposals", math.inf))
        objects = Instances(
            boxes,
            scores,
            labels,
            tuple(masks),
            self.classes,
            photo.size,
            reached_detection_limit=len(masks) >= limit,
        )
        return objects[objects.areas > 0]


def candidates(
    scores: Floats, conf: float, wanted: Sequence[int]
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """The rows and labels of the (L, K) scores that reach `conf` and are `wanted`."""
    rows, labels = np.nonzero(scores >= conf)
    kept = np.isin(labels, wanted)
    return rows[kept], labels[kept]
