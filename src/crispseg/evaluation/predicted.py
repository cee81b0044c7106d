"""One image's predictions, with the masks still encoded."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from crispseg.errors import CrispsegError
from crispseg.structures import Instances, xyxy_to_xywh


@dataclass(frozen=True)
class Predicted:
    """Columns of N predictions."""

    labels: NDArray[np.int64]
    scores: NDArray[np.float64]
    boxes: NDArray[np.float64]
    """(N, 4), xywh."""
    counts: list[str]
    """Compressed RLE, known to fill the image."""
    areas: NDArray[np.int64]
    reached_detection_limit: bool = False

    def __post_init__(self) -> None:
        if not (np.isfinite(self.scores).all() and np.isfinite(self.boxes).all()):
            raise CrispsegError("a prediction's score or box is not a finite number")

    @classmethod
    def from_instances(cls, found: Instances) -> Self:
        counts = [mask.to_rle()["counts"] for mask in found.masks]
        scores = found.scores.astype(np.float64)
        boxes = xyxy_to_xywh(found.boxes)
        return cls(found.labels, scores, boxes, counts, found.areas, found.reached_detection_limit)


@dataclass(frozen=True)
class Predictions:
    """Predictions for a split, from a model or a file."""

    classes: tuple[str, ...]
    photos: Iterable[Predicted]
    """One for each sample, made only when it is reached."""
    has_masks: bool = True
    notes: tuple[str, ...] = ()
    conf: float | None = None
    """The confidence threshold at which they were made, if it is known."""
