"""Each prediction's match result, and the precision and F1 curves derived from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

RECALLS = np.linspace(0, 1, 101)


@dataclass(frozen=True)
class ImageCounts:
    """Counts at one confidence threshold, as (images, IoU thresholds)."""

    true_positives: NDArray[np.int64]
    false_positives: NDArray[np.int64]
    false_negatives: NDArray[np.int64]

    @property
    def f1(self) -> NDArray[np.float64]:
        """Each image's mean over the IoU thresholds, up to 100, which an empty image gets."""
        errors = self.false_positives + self.false_negatives
        return 100 * (1 - errors / np.maximum(2 * self.true_positives + errors, 1)).mean(axis=1)


@dataclass(frozen=True)
class MatchResults:
    """One IoU type's matches for objects of any size: class by class, highest score first."""

    images: NDArray[np.int64]
    rows: NDArray[np.int64]
    """Each prediction's index among those scored in its image."""
    labels: NDArray[np.int64]
    scores: NDArray[np.float64]
    true_positives: NDArray[np.bool_]
    """(predictions, IoU thresholds)."""
    false_positives: NDArray[np.bool_]
    """The same shape. An ignored prediction is neither a true nor a false positive."""
    gt_images: NDArray[np.int64]
    """This and the other `gt_` columns have a row for each object that is not ignored."""
    gt_rows: NDArray[np.int64]
    """Its index in its sample."""
    gt_labels: NDArray[np.int64]
    gt_scores: NDArray[np.float64]
    """The score of the prediction that matches it at IoU 0.5, or minus infinity."""

    def get_class_rows(self, label: int) -> NDArray[np.int64]:
        """Return the rows of one class's predictions."""
        return np.arange(*np.searchsorted(self.labels, [label, label + 1]))

    def without(self, labels: Sequence[int]) -> Self:
        """Drop some classes' predictions and objects."""
        keep, keep_gt = ~np.isin(self.labels, labels), ~np.isin(self.gt_labels, labels)
        columns = vars(self).items()
        return type(self)(**{k: v[keep_gt if k.startswith("gt_") else keep] for k, v in columns})

    def by_image(self, conf: float, images: int) -> ImageCounts:
        """Count each image's TP, FP and FN at the confidence threshold `conf`."""
        kept = self.scores >= conf
        true_positives, false_positives = (
            np.stack([np.bincount(self.images[kept & c], minlength=images) for c in table.T], 1)
            for table in (self.true_positives, self.false_positives)
        )
        objects = np.bincount(self.gt_images, minlength=images)
        return ImageCounts(true_positives, false_positives, objects[:, None] - true_positives)

    def precision_curve(self, threshold: int) -> NDArray[np.float64]:
        """Return the classes' mean precision at `RECALLS`. Its own mean is that threshold's AP."""
        curves = []
        for label, total in zip(*np.unique(self.gt_labels, return_counts=True), strict=True):
            rows = self.get_class_rows(label)
            is_match = self.true_positives[rows, threshold]
            tp_counts, fp_counts = (
                is_match.cumsum()[is_match],
                self.false_positives[rows, threshold].cumsum()[is_match],
            )
            envelope = np.maximum.accumulate(
                np.append(tp_counts / (tp_counts + fp_counts), 0)[::-1]
            )[::-1]
            curves.append(envelope[np.searchsorted(tp_counts / total, RECALLS)])
        return np.mean(curves, axis=0)

    def f1_curve(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Return the distinct scores, highest first, and F1 at IoU 0.5 when keeping from each up.

        All classes are pooled.
        """
        is_counted = self.true_positives[:, 0] | self.false_positives[:, 0]
        negated, step = np.unique(-self.scores[is_counted], return_inverse=True)
        true_positives = np.bincount(step, self.true_positives[is_counted, 0]).cumsum()
        kept = np.bincount(step).cumsum()
        return -negated, 2 * true_positives / (kept + len(self.gt_labels))

    def best_threshold(self, floor: float) -> tuple[float, float] | None:
        """Return the threshold with the best F1, and that F1; None without a true positive.

        It lies midway between the last score kept and the next, so that rounding cannot change
        what it keeps. If every prediction is kept, `floor` stands in for the next.
        """
        scores, f1 = self.f1_curve()
        if not f1.any():
            return None
        best = int(f1.argmax())
        below = scores[best + 1] if best + 1 < len(scores) else min(floor, scores[best])
        return float(scores[best] + below) / 2, float(f1[best])
