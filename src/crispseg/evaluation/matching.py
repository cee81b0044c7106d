"""COCO's greedy matching and average precision, on any measure of overlap.

hotcoco's own evaluator cannot be given Boundary IoU, so all three measures share this matcher.
"""

from dataclasses import dataclass

import numpy as np
from hotcoco.metrics import average_precision
from numpy.typing import NDArray

from crispseg.evaluation.outcomes import MatchResults

THRESHOLDS = np.linspace(0.5, 0.95, 10)
AREA_RANGES = {
    "all": (0, np.inf),
    "small": (0, 32**2),
    "medium": (32**2, 96**2),
    "large": (96**2, np.inf),
}

PAIR = np.dtype([("found", np.int64), ("true", np.int64), ("iou", np.float64)])
"""A prediction and a true object of one image and class, overlapping by at least 0.5."""


@dataclass(frozen=True)
class TrueColumns:
    """Every true object of a dataset."""

    images: NDArray[np.int64]
    rows: NDArray[np.int64]
    """Each object's place in its sample."""
    labels: NDArray[np.int64]
    areas: NDArray[np.float64]
    crowd: NDArray[np.bool_]


@dataclass(frozen=True)
class FoundColumns:
    """Every prediction, image by image, and within an image from the highest score down."""

    images: NDArray[np.int64]
    labels: NDArray[np.int64]
    scores: NDArray[np.float64]
    areas: NDArray[np.float64]
    ignore_if_unmatched: NDArray[np.bool_]
    """Not a mistake if it matches nothing, because its class is only partly labelled there."""


def average_precisions(
    found: FoundColumns, true: TrueColumns, pairs: NDArray[np.void], classes: int
) -> tuple[NDArray[np.float64], MatchResults]:
    """Return AP as (classes, area ranges, thresholds), NaN with no true object; and the matches."""
    table = np.full((classes, len(AREA_RANGES), len(THRESHOLDS)), np.nan)
    order = np.lexsort((-found.scores, found.labels))
    by_class = np.split(order, np.searchsorted(found.labels[order], np.arange(1, classes)))
    rounds = _rounds(pairs, found.images * classes + found.labels)
    for column, (size, (low, high)) in enumerate(AREA_RANGES.items()):
        counted = ~true.crowd & (true.areas >= low) & (true.areas <= high)
        totals = np.bincount(true.labels[counted], minlength=classes)
        matched, right, finders = _match(rounds, len(order), counted, true.crowd)
        may_be_wrong = ~found.ignore_if_unmatched & (found.areas >= low) & (found.areas <= high)
        ignored = ~right & (matched | ~may_be_wrong[:, None])
        if size == "all":
            outcomes = MatchResults(
                images=found.images[order],
                rows=ranks_within(found.images)[order],
                labels=found.labels[order],
                scores=found.scores[order],
                true_positives=right[order],
                false_positives=(~right & ~ignored)[order],
                gt_images=true.images[counted],
                gt_rows=true.rows[counted],
                gt_labels=true.labels[counted],
                gt_scores=np.append(found.scores, -np.inf)[finders[counted]],
            )
        for label in np.flatnonzero(totals):
            rows = by_class[label]
            scores, total = found.scores[rows], int(totals[label])
            table[label, column] = [
                average_precision(scores, true_positives, total, skips)
                for true_positives, skips in zip(
                    right[rows].T.copy(), ignored[rows].T.copy(), strict=True
                )
            ]
    return table, outcomes


def _rounds(pairs: NDArray[np.void], groups: NDArray[np.int64]) -> list[NDArray[np.void]]:
    """Split pairs so that round k has the kth contender of every image and class.

    Those never compete with each other, so each round is matched in one step. A prediction's
    pairs come worst first, and on equal overlap the later object wins, as in pycocotools.
    """
    if not len(pairs):
        return []
    contenders, inverse = np.unique(pairs["found"], return_inverse=True)
    turns = ranks_within(groups[contenders])[inverse]
    order = np.lexsort((pairs["true"], pairs["iou"], pairs["found"], turns))
    return np.split(pairs[order], np.flatnonzero(np.diff(turns[order])) + 1)


def _match(
    rounds: list[NDArray[np.void]], count: int, counted: NDArray[np.bool_], crowd: NDArray[np.bool_]
) -> tuple[NDArray[np.bool_], NDArray[np.bool_], NDArray[np.int64]]:
    """Return, as (predictions, thresholds), which matched any object, and which a counted one.

    The third result is the prediction that matched each object at the first threshold, or -1.
    """
    finders = np.full(len(counted), -1)
    matched, right = np.zeros((2, count, len(THRESHOLDS)), bool)
    taken = np.zeros((len(counted), len(THRESHOLDS)), bool)
    for pairs in rounds:
        found, true = pairs["found"], pairs["true"]
        available = (pairs["iou"][:, None] >= THRESHOLDS) & ~taken[true]
        # Any object that counts is preferred to any that does not; then the best overlap.
        merit = np.arange(len(pairs)) + len(pairs) * counted[true]
        firsts = np.flatnonzero(np.diff(found, prepend=-1))
        best = np.maximum.reduceat(np.where(available, merit[:, None], -1), firsts)
        threshold = np.nonzero(best >= 0)[1]
        chosen = best[best >= 0] % len(pairs)
        matched[found[chosen], threshold] = True
        right[found[chosen], threshold] = counted[true[chosen]]
        taken[true[chosen], threshold] = ~crowd[true[chosen]]
        loosest = chosen[threshold == 0]
        finders[true[loosest]] = found[loosest]
    return matched, right, finders


def ranks_within(groups: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return how many earlier items share each item's group."""
    order = np.argsort(groups, kind="stable")
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
    return ranks
