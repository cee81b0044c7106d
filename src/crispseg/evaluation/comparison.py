"""Two evaluations of the same images, with a paired bootstrap interval of their difference."""

import os
from collections.abc import Collection
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crispseg.datasets import Dataset
from crispseg.errors import CrispsegError, one_line
from crispseg.evaluation.bootstrap import (
    RESAMPLES,
    check_options,
    compute_percentile_interval,
    draw_weights,
    resampled_ap,
)
from crispseg.evaluation.classes import abridge
from crispseg.evaluation.predicted import Predictions
from crispseg.evaluation.scores import KINDS, EvaluationDetails, IouType, Scores
from crispseg.evaluation.scoring import Model, score, score_selection
from crispseg.evaluation.selection import select_images
from crispseg.processes import ALONE, Processes
from crispseg.visualization.notebook import render_table
from crispseg.visualization.tables import format_table

Side = Model | Scores | str | os.PathLike[str]

_MAX_CHANGES, _MAX_PRINTED_CHANGES = 10, 3


@dataclass(frozen=True)
class Change:
    """One image's F1 on each side, from 0 to 100, as the mean over the ten IoU thresholds."""

    path: str
    first: float
    second: float
    index: int
    """Its index among the samples that the first side scored."""


@dataclass(frozen=True)
class Difference:
    """One measure's AP on each side. `difference` is first minus second."""

    first: float
    second: float
    difference: float
    low: float
    high: float
    """The 95% interval of the difference."""
    gained: tuple[Change, ...]
    """The images on which the first side is furthest ahead."""
    lost: tuple[Change, ...]

    @property
    def verdict(self) -> str:
        """Whether the interval puts the first side ahead, behind, or neither."""
        return "better" if self.low > 0 else "worse" if self.high < 0 else "no clear difference"


@dataclass(frozen=True, repr=False)
class Comparison:
    """The result of `compare`. A measure is None unless both sides have it."""

    first: Scores
    second: Scores
    box: Difference | None
    mask: Difference | None
    boundary: Difference | None
    resamples: int
    seed: int
    notes: tuple[str, ...]

    @property
    def measures(self) -> dict[IouType, Difference]:
        """The measures that were compared, the strictest last."""
        return {kind: difference for kind in KINDS if (difference := getattr(self, kind))}

    def to_dict(self) -> dict[str, Any]:
        """Return every field, ready for JSON."""
        measures = {kind: asdict(difference) for kind, difference in self.measures.items()}
        sides = {"first": self.first.to_dict(), "second": self.second.to_dict()}
        return vars(self) | sides | measures | {"notes": list(self.notes)}

    def _build_rows(self) -> list[list[str]]:
        rows = [["AP", "first", "second", "difference", "95% interval", ""]]
        for kind, difference in self.measures.items():
            aps = (
                f"{difference.first:.1f}",
                f"{difference.second:.1f}",
                f"{difference.difference:+.1f}",
            )
            rows.append(
                [kind, *aps, f"{difference.low:+.1f} to {difference.high:+.1f}", difference.verdict]
            )
        return rows

    def _repr_html_(self) -> str:
        return render_table(self._build_rows(), self.notes)

    def __repr__(self) -> str:
        lines = format_table(self._build_rows(), text_columns=(0, 5))
        kind, difference = self.measures.popitem()
        for heading, changes in ("Gained", difference.gained), ("Lost", difference.lost):
            if changes:
                rows = [["", f"{c.first:.1f}", f"{c.second:.1f}", c.path] for c in changes]
                lines += ["", f"{heading} most, by {kind} F1:"]
                lines += format_table(rows[:_MAX_PRINTED_CHANGES], text_columns=(3,))
        lines += [
            "",
            f"Split {self.first.split}: {self.first.images:,} images, "
            f"resampled {self.resamples:,} times with seed {self.seed}.",
            f"First: {self.first.describe_thresholds()}",
            f"Second: {self.second.describe_thresholds()}",
        ]
        return "\n".join(map(one_line, [*lines, *self.notes]))


def compare(
    first: Side,
    second: Side,
    data: Dataset | str | os.PathLike[str] | None = None,
    *,
    conf: float | None = None,
    split: str | None = None,
    kinds: Collection[IouType] = KINDS,
    resamples: int = RESAMPLES,
    seed: int = 0,
    include_training: bool = False,
    processes: Processes = ALONE,
) -> Comparison:
    """Measure how much better `first` is than `second`, the baseline, on the same images.

    Each is a model or a predictions file, as for `evaluate`, or `Scores` that are already made.
    Two `Scores` need no `data`. An image that either side trained on is left out of both.
    """
    check_options(resamples, seed)
    sides = [first, second]
    scored = {index: side for index, side in enumerate(sides) if isinstance(side, Scores)}
    if len(scored) < 2:
        if data is None:
            raise CrispsegError("give the data on which to compare a model or a predictions file")
        selection = select_images(data, split, sides, include_training)
        # Files go first, so that an error in one does not wait for a model's run.
        for index in sorted({0, 1} - set(scored), key=lambda i: hasattr(sides[i], "predict")):
            side: Any = sides[index]
            scored[index] = score_selection(side, selection, conf, kinds, processes)
    pair = _restrict_scores(scored[0], scored[1]), _restrict_scores(scored[1], scored[0])
    return _compare_scores(*pair, kinds, resamples, seed)


def _restrict_scores(scores: Scores, other: Scores) -> Scores:
    """Rescore without the images that `other` lacks, if it left out its training images."""
    record, other_stems = scores.record, {sample.stem for sample in other.record.samples}
    indices = [index for index, x in enumerate(record.samples) if x.stem in other_stems]
    if not 0 < scores.images - len(indices) <= other.excluded_images.get("training", 0):
        return scores
    images = (record.predicted[index] for index in indices)
    predictions = Predictions(
        tuple(record.classes[label] for label in record.scored_labels),
        (replace(x, labels=np.searchsorted(record.scored_labels, x.labels)) for x in images),
        conf=scores.conf,
    )
    samples = [record.samples[index] for index in indices]
    rescored = score(predictions, record.classes, samples, scores.split, list(scores.measures))
    return replace(rescored, model_conf=scores.model_conf, excluded_images=other.excluded_images)


def match_samples(first: EvaluationDetails, second: EvaluationDetails) -> NDArray[np.intp]:
    """Return, for each of the second's samples, its index among the first's."""
    first_keys, second_keys = (
        sorted(
            (s.path.name, s.stem, s.size, [(r.classes[o.label], *o.box) for o in s.objects], index)
            for index, s in enumerate(r.samples)
        )
        for r in (first, second)
    )
    if [key[:-1] for key in first_keys] != [key[:-1] for key in second_keys]:
        raise CrispsegError(
            "the two were scored on different images or labels; evaluate both on the same split"
        )
    indices = np.empty(len(first_keys), np.intp)
    indices[[key[-1] for key in second_keys]] = [key[-1] for key in first_keys]
    return indices


def _compare_scores(
    first: Scores, second: Scores, kinds: Collection[IouType], resamples: int, seed: int
) -> Comparison:
    indices = match_samples(first.record, second.record)
    shared = [k for k in KINDS if k in kinds and k in first.measures and k in second.measures]
    if not shared:
        raise CrispsegError("the two have no measure in common; score both with the same kinds")
    weights = draw_weights(first.images, resamples, seed)
    measures = {kind: _compute_difference(first, second, kind, weights, indices) for kind in shared}
    return Comparison(
        first,
        second,
        measures.get("box"),
        measures.get("mask"),
        measures.get("boundary"),
        resamples,
        seed,
        _build_notes(first, second, shared[0]),
    )


def _compute_difference(
    first: Scores,
    second: Scores,
    kind: IouType,
    weights: NDArray[np.uint8],
    indices: NDArray[np.intp],
) -> Difference:
    # Means over different classes would differ for that reason alone.
    names = [n for n in first.measures[kind].per_class if n in second.measures[kind].per_class]
    if not names:
        raise CrispsegError("the two predict no labeled class in common; evaluate each alone")
    unshared = first.measures[kind].per_class.keys() ^ second.measures[kind].per_class.keys()
    aps, resampled, f1s = [], [], []
    for side, order in (first, np.arange(len(indices))), (second, indices):
        labels = [label for label, name in enumerate(side.record.classes) if name in unshared]
        outcomes = side.record.outcomes[kind].without(labels)
        aps.append(float(np.mean([side.measures[kind].per_class[name] for name in names])))
        resampled.append(resampled_ap(outcomes, weights[order]))
        f1s.append(outcomes.by_image(side.threshold(kind), len(order)).f1[order.argsort()])
    gains = (f1s[0] - f1s[1]).round(9)

    def select_largest(gains: NDArray[np.float64]) -> tuple[Change, ...]:
        return tuple(
            Change(str(first.record.samples[i].path), float(f1s[0][i]), float(f1s[1][i]), i)
            for i in np.argsort(-gains, kind="stable")[:_MAX_CHANGES].tolist()
            if gains[i] > 0
        )

    low, high = compute_percentile_interval((resampled[0] - resampled[1]).round(9))
    return Difference(
        aps[0], aps[1], aps[0] - aps[1], low, high, select_largest(gains), select_largest(-gains)
    )


def _build_notes(first: Scores, second: Scores, kind: IouType) -> tuple[str, ...]:
    notes = [note for note in first.notes if note in second.notes]
    for name, side in ("First", first), ("Second", second):
        notes += [f"{name}: {note}" for note in side.notes if note not in notes]
    unshared = first.measures[kind].per_class.keys() ^ second.measures[kind].per_class.keys()
    if unshared:
        notes.append(f"Classes that one side lacks, not compared: {abridge(sorted(unshared))}.")
    lowest = [side.record.outcomes[kind].scores.min(initial=np.inf) for side in (first, second)]
    if np.isfinite(lowest).all() and abs(lowest[0] - lowest[1]) > 0.1:
        notes.append(
            f"The lowest scores are {lowest[0]:.2f} and {lowest[1]:.2f}. A higher cut-off costs "
            "AP, so predict both with the same conf."
        )
    if first.images < 20:
        notes.append("With fewer than 20 images the interval is likely too narrow.")
    return tuple(notes)
