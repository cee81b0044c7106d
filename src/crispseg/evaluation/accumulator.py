"""Gathering a split's overlaps photo by photo, under COCO's or LVIS's rules."""

import math
from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from crispseg.datasets import Annotation, Sample
from crispseg.evaluation.matching import (
    PAIR,
    FoundColumns,
    TrueColumns,
    average_precisions,
    ranks_within,
)
from crispseg.evaluation.outcomes import MatchResults
from crispseg.evaluation.overlaps import find_pairs, ignored_for
from crispseg.evaluation.predicted import Predicted
from crispseg.evaluation.scores import IouType
from crispseg.evaluation.spool import Spool


def is_lvis(samples: Sequence[Sample]) -> bool:
    """Whether the labels say, as LVIS's do, which classes were looked for in each photo."""
    return any(sample.negative is not None for sample in samples)


def detection_cap(samples: Sequence[Sample]) -> int:
    """Return the benchmark's own cap, or more if that could not cover the fullest photo."""
    fullest = max(len(sample.objects) for sample in samples)
    return max(300 if is_lvis(samples) else 100, 100 * math.ceil(fullest / 100))


class Accumulator:
    """Keeps a few numbers for each prediction, and spools its mask."""

    def __init__(
        self, matches: NDArray[np.int64], kinds: Collection[IouType], cap: int, *, lvis: bool
    ) -> None:
        """`matches` gives each predicted class's label in the data, or -1."""
        self._matches, self._kinds, self._cap, self._lvis = matches, kinds, cap, lvis
        self._shared = set(matches.tolist())
        self._columns: list[tuple[NDArray[np.generic], ...]] = []
        self._pairs: dict[IouType, list[NDArray[np.void]]] = {k: [np.empty(0, PAIR)] for k in kinds}
        self.objects: list[Annotation] = []
        self._true_images: list[int] = []
        self._true_rows: list[int] = []
        self.predicted = Spool()
        self.scored = 0
        self.foreign = 0
        """Predictions of classes that the data lacks."""
        self.over_cap = 0
        self.limited_image_count = 0

    def add(self, sample: Sample, found: Predicted, conf: float) -> None:
        """Take in one photo's predictions that score at least `conf`."""
        self.limited_image_count += found.reached_detection_limit
        labels = self._matches[found.labels]
        rows = self._rows_to_score(sample, labels, found.scores, conf)
        counts = [found.counts[row] for row in rows.tolist()]
        found = Predicted(
            labels[rows], found.scores[rows], found.boxes[rows], counts, found.areas[rows]
        )
        self.predicted.append(found)
        gt_rows = [
            row
            for row, true in enumerate(sample.objects)
            if true.is_void or true.label in self._shared
        ]
        objects = [sample.objects[row] for row in gt_rows]
        for kind, pairs in find_pairs(found, objects, self._kinds).items():
            if kind in self._pairs:
                pairs["found"] += self.scored
                pairs["true"] += len(self.objects)
                self._pairs[kind].append(pairs)
        image = np.full(len(rows), len(self._columns))
        ignore_if_unmatched = (found.labels[:, None] == np.array(sample.not_exhaustive)).any(axis=1)
        box_areas = found.boxes[:, 2] * found.boxes[:, 3]
        self._true_images += [len(self._columns)] * len(objects)
        self._true_rows += gt_rows
        self._columns.append(
            (image, found.labels, found.scores, found.areas, box_areas, ignore_if_unmatched)
        )
        self.objects += objects
        self.scored += len(rows)

    def table(self, kind: IouType, classes: int) -> tuple[NDArray[np.float64], MatchResults]:
        """Return `average_precisions` for everything added."""
        images, labels, scores, mask_areas, box_areas, ignore_if_unmatched = (
            np.concatenate(column) for column in zip(*self._columns, strict=True)
        )
        areas = box_areas if kind == "box" else mask_areas
        true = TrueColumns(
            np.array(self._true_images, np.int64),
            np.array(self._true_rows, np.int64),
            np.array([true.label for true in self.objects], np.int64),
            np.array([true.area for true in self.objects], np.float64),
            ignored_for(kind, self.objects),
        )
        found = FoundColumns(images, labels, scores, areas, ignore_if_unmatched)
        return average_precisions(found, true, np.concatenate(self._pairs[kind]), classes)

    def _rows_to_score(
        self, sample: Sample, labels: NDArray[np.int64], scores: NDArray[np.float64], conf: float
    ) -> NDArray[np.int64]:
        """Return the predictions that count, from the highest score down."""
        rows = np.argsort(-scores, kind="stable")
        rows = rows[scores[rows] >= conf]
        self.foreign += int((labels[rows] < 0).sum())
        rows = rows[labels[rows] >= 0]
        if (offered := len(rows)) > self._cap:
            rows = rows[: self._cap] if self._lvis else rows[ranks_within(labels[rows]) < self._cap]
            self.over_cap += offered - len(rows)
        if self._lvis:  # A class that nobody looked for in this photo can be neither hit nor miss.
            looked_for = [true.label for true in sample.objects if not true.is_void]
            looked_for += sample.negative or ()
            rows = rows[np.isin(labels[rows], looked_for)]
        return rows
