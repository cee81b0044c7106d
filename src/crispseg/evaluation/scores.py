"""The result of an evaluation, as a table for people and a dict for programs."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from crispseg.datasets import Sample
from crispseg.errors import CrispsegError
from crispseg.evaluation.bootstrap import (
    RESAMPLES,
    compute_percentile_interval,
    draw_weights,
    resampled_ap,
)
from crispseg.evaluation.outcomes import MatchResults
from crispseg.evaluation.spool import Spool
from crispseg.visualization.notebook import render_table
from crispseg.visualization.tables import format_table

IouType = Literal["box", "mask", "boundary"]
KINDS: tuple[IouType, ...] = ("box", "mask", "boundary")

HEADINGS = {
    "ap": "AP",
    "ap50": "AP50",
    "ap75": "AP75",
    "ap_small": "small",
    "ap_medium": "medium",
    "ap_large": "large",
}


@dataclass(frozen=True)
class AveragePrecision:
    """COCO's metrics, from 0 to 100. A size range without ground truth gives None."""

    ap: float | None
    ap50: float | None
    ap75: float | None
    ap_small: float | None
    ap_medium: float | None
    ap_large: float | None
    per_class: dict[str, float]
    """AP by the dataset's class name, for classes that have objects."""
    best_conf: float | None
    """The confidence threshold with the best F1 at IoU 0.5; None without a true positive."""
    best_f1: float | None
    """That F1, from 0 to 100."""

    @classmethod
    def from_table(
        cls, table: NDArray[np.float64], classes: tuple[str, ...], best: tuple[float, float] | None
    ) -> Self:
        """Summarize the table of `average_precisions`, and `MatchResults.best_threshold`."""
        overall, small, medium, large = table.transpose(1, 0, 2)
        per_class = {
            name: _compute_mean_ap(row) for name, row in zip(classes, overall, strict=True)
        }
        return cls(
            ap=_compute_mean_ap(overall),
            ap50=_compute_mean_ap(overall[:, 0]),
            ap75=_compute_mean_ap(overall[:, 5]),
            ap_small=_compute_mean_ap(small),
            ap_medium=_compute_mean_ap(medium),
            ap_large=_compute_mean_ap(large),
            per_class={name: ap for name, ap in per_class.items() if ap is not None},
            best_conf=best[0] if best else None,
            best_f1=100 * best[1] if best else None,
        )


@dataclass(frozen=True, eq=False, repr=False)
class EvaluationDetails:
    """The data behind the metrics: enough to resample, compare and draw them."""

    classes: tuple[str, ...]
    samples: Sequence[Sample]
    outcomes: dict[IouType, MatchResults]
    predicted: Spool
    """Each sample's scored predictions, with the data's labels."""
    scored_labels: Sequence[int]
    """The labels, in ascending order, of the classes that the predictions can have."""


@dataclass(frozen=True, repr=False)
class Scores:
    """Box, mask and Boundary AP. A measure is None if it was not asked for or had no masks."""

    box: AveragePrecision | None
    mask: AveragePrecision | None
    boundary: AveragePrecision | None
    split: str
    images: int
    objects: int
    """Ground-truth objects of the evaluated classes, excluding crowd regions."""
    predictions: int
    rules: Literal["COCO", "LVIS"]
    max_detections: int
    """The most predictions scored: in each image and class for COCO, each image for LVIS."""
    notes: tuple[str, ...]
    """Whatever was left out of the score, and why."""
    record: EvaluationDetails = field(compare=False)
    conf: float | None = None
    """The confidence threshold below which no prediction was scored; None if it is unknown."""
    model_conf: float | None = None
    """The model's default confidence threshold; None for a predictions file."""
    excluded_images: dict[str, int] = field(default_factory=dict)
    """Counts of images left out, by reason: `unlabeled`, `training` or `duplicate`."""

    @property
    def measures(self) -> dict[IouType, AveragePrecision]:
        """The measures that are not None."""
        return {kind: measure for kind in KINDS if (measure := getattr(self, kind))}

    @property
    def primary_iou_type(self) -> IouType:
        """The IoU type that summaries show: mask, if it was evaluated."""
        return "mask" if self.mask else next(iter(self.measures))

    def threshold(self, kind: IouType) -> float:
        """Return the threshold at which errors are counted: the model's, else `best_conf`."""
        if self.model_conf is not None:
            return max(self.model_conf, self.conf or 0)
        return self.measures[kind].best_conf or 0

    def describe_thresholds(self) -> str:
        """State the threshold behind the AP, and the model's own."""
        if self.conf is not None:
            text = f"Scored from confidence threshold {self.conf:g}"
        else:
            lows = (x.scores.min() for x in self.record.outcomes.values() if len(x.scores))
            lowest = min(lows, default=None)
            text = "No confidence threshold is recorded"
            text += "" if lowest is None else f"; the lowest score is {lowest:.3f}"
        if self.model_conf is not None:
            text += f"; the model's default threshold is {self.model_conf:.3f}"
        return f"{text}."

    def interval(
        self, kind: IouType = "mask", *, resamples: int = RESAMPLES, seed: int = 0
    ) -> tuple[float, float]:
        """Return the 95% bootstrap interval of one measure's AP, over images."""
        ap = self.measures[kind].ap if kind in self.measures else None
        if ap is None:
            raise CrispsegError(f"there is no {kind} AP; choose from: {', '.join(self.measures)}")
        weights = draw_weights(self.images, resamples, seed)
        resampled = resampled_ap(self.record.outcomes[kind], weights)
        low, high = compute_percentile_interval(resampled)
        # A resample has fewer distinct objects, which inflates the AP of rare classes. Unshifted,
        # the interval would sit too high. In a paired difference the two biases mostly cancel.
        bias = float(np.nanmedian(resampled)) - ap
        return max(low - bias, 0), min(high - bias, 100)

    def to_dict(self) -> dict[str, Any]:
        """Return every metric, ready for JSON."""
        fields = {name: value for name, value in vars(self).items() if name != "record"}
        measures = {kind: asdict(measure) for kind, measure in self.measures.items()}
        return fields | measures | {"notes": list(self.notes)}

    def scope(self) -> list[str]:
        """Describe the evaluated data and the protocol."""
        unit = "image" if self.rules == "LVIS" else "image and class"
        return [
            f"Split {self.split}: {self.images:,} images, {self.objects:,} objects, "
            f"{self.predictions:,} predictions.",
            f"{self.rules} rules, at most {self.max_detections:,} predictions per {unit}.",
            self.describe_thresholds(),
        ]

    def _build_rows(self) -> list[list[str]]:
        rows = [["", *HEADINGS.values()]]
        for kind, measure in self.measures.items():
            values = (getattr(measure, name) for name in HEADINGS)
            rows.append([kind, *("-" if value is None else f"{value:.1f}" for value in values)])
        return rows

    def __repr__(self) -> str:
        return "\n".join([*format_table(self._build_rows()), "", *self.scope(), *self.notes])

    def _repr_html_(self) -> str:
        return render_table(self._build_rows(), [*self.scope(), *self.notes])


def _compute_mean_ap(values: NDArray[np.float64]) -> float | None:
    known = values[~np.isnan(values)]
    # COCO's precision has an epsilon in its divisor, which would make a perfect score 99.99….
    return round(100 * float(known.mean()), 10) if known.size else None
