"""Bootstrap intervals of AP, over images.

Matching never looks beyond one image. So a resample needs no new matching, only a weight for each
image: how often it was drawn. Tables here have one column for each resample.
"""

from collections.abc import Iterable
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crispseg.errors import CrispsegError
from crispseg.evaluation.outcomes import RECALLS, MatchResults

RESAMPLES = 1000
MAX_CELLS = 2**23
"""The most entries in one table. A class with many predictions takes a few columns at a time."""


def check_options(resamples: int, seed: int) -> None:
    if not (isinstance(resamples, Integral) and 1 <= resamples <= 100_000):
        raise CrispsegError(f"resamples must be a whole number from 1 to 100000, not {resamples}")
    if not (isinstance(seed, Integral) and seed >= 0):
        raise CrispsegError(f"seed must be a whole number from 0 up, not {seed}")


def draw_weights(images: int, resamples: int, seed: int) -> NDArray[np.uint8]:
    """Return (images, resamples): how often each image is drawn, with replacement."""
    check_options(resamples, seed)
    rng = np.random.default_rng(seed)
    weights = np.empty((images, resamples), np.uint8)
    for column in weights.T:
        column[:] = np.bincount(rng.integers(images, size=images), minlength=images)
    return weights


def resampled_ap(outcomes: MatchResults, weights: NDArray[np.uint8]) -> NDArray[np.float64]:
    """Return each resample's AP, from 0 to 100, over the classes that it has; NaN with none."""
    resamples = weights.shape[1]
    sums, classes = np.zeros((2, resamples))
    for label in np.unique(outcomes.gt_labels).tolist():
        totals = weights[outcomes.gt_images[outcomes.gt_labels == label]].sum(0, np.int32)
        classes += totals > 0
        rows = outcomes.get_class_rows(label)
        # Whatever ranks below the last true positive changes nothing.
        rows = rows[: np.flatnonzero(outcomes.true_positives[rows].any(axis=1)).max(initial=-1) + 1]
        if not len(rows):
            continue
        images, true_positives, false_positives = (
            outcomes.images[rows],
            outcomes.true_positives[rows],
            outcomes.false_positives[rows],
        )
        step = max(1, MAX_CELLS // len(rows))
        for start in range(0, resamples, step):
            part = slice(start, start + step)
            sums[part] += _class_ap(
                weights[images, part], true_positives, false_positives, totals[part].clip(1)
            )
    return 100 * sums / np.where(classes, classes, np.nan)


def compute_percentile_interval(values: Iterable[float]) -> tuple[float, float]:
    """Return the 2.5th and 97.5th percentiles of the resamples that had an object."""
    known = [value for value in values if not np.isnan(value)]
    if not known:
        raise CrispsegError("no resample has a labelled object; ask for more resamples")
    low, high = np.percentile(known, [2.5, 97.5]).tolist()
    return low, high


def _class_ap(
    weights: NDArray[np.uint8],
    true_positives: NDArray[np.bool_],
    false_positives: NDArray[np.bool_],
    totals: NDArray[np.int32],
) -> NDArray[np.float64]:
    """Return one class's AP, from 0 to 1. `weights` has a row for each prediction, best first."""
    offered = _running(np.add, weights.astype(np.int32))
    area = np.zeros(len(totals))
    for is_match, is_false_positive in zip(true_positives.T, false_positives.T, strict=True):
        rows = np.flatnonzero(is_match)
        if not len(rows):
            continue
        # Precision rises through consecutive TPs, so only the last is on the curve's envelope.
        ends = np.flatnonzero(np.diff(is_false_positive.cumsum()[rows], append=-1))
        right = _running(np.add, weights[rows].astype(np.int32))[ends]
        judged = offered[rows[ends]]
        if len(ignored := np.flatnonzero(~(is_match | is_false_positive))):
            skipped = np.zeros((len(ignored) + 1, len(totals)), np.int32)
            skipped[1:] = weights[ignored]
            judged -= _running(np.add, skipped)[np.searchsorted(ignored, rows[ends])]
        precision = right / np.maximum(judged, 1)
        _running(np.maximum, precision[::-1])
        # Each run answers for the recall points that it is the first to reach.
        recall = right / totals
        reached = (recall * 100 + 0.5).astype(np.intp)
        reached += RECALLS[reached] <= recall
        reached[1:] -= reached[:-1]
        area += np.einsum("ij,ij->j", precision, reached)
    return area / (true_positives.shape[1] * len(RECALLS))


def _running(operation: np.ufunc, table: NDArray[Any]) -> NDArray[Any]:
    """Accumulate down the rows, in place."""
    if table.shape[1] < 256:
        return operation.accumulate(table, out=table)
    # NumPy would walk down one column at a time; adding whole rows is several times faster.
    above = table[0]
    for row in table[1:]:
        above = operation(above, row, out=row)
    return table
