"""Scoring a model or a predictions file on a dataset."""

import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from crispseg.datasets import Dataset, Sample
from crispseg.errors import CrispsegError
from crispseg.evaluation.accumulator import Accumulator, detection_cap, is_lvis
from crispseg.evaluation.classes import abridge, match_classes
from crispseg.evaluation.predicted import Predicted, Predictions
from crispseg.evaluation.results import read_results
from crispseg.evaluation.scores import KINDS, AveragePrecision, EvaluationDetails, IouType, Scores
from crispseg.evaluation.selection import Selection, apply_model_channels, select_images
from crispseg.media import read_header
from crispseg.processes import ALONE, Processes
from crispseg.progress import track
from crispseg.structures import Instances

MODEL_CONF = 0.05
ROUND = 32
"""The images that each of several processes predicts before they exchange their results."""


class Model(Protocol):
    """Anything that finds objects in an image."""

    @property
    def classes(self) -> tuple[str, ...]: ...

    def predict(self, image: Any, /, *, conf: float) -> Instances: ...


def evaluate(
    model_or_predictions: Model | str | os.PathLike[str],
    data: Dataset | str | os.PathLike[str],
    *,
    conf: float | None = None,
    split: str | None = None,
    kinds: Collection[IouType] = KINDS,
    include_training: bool = False,
    processes: Processes = ALONE,
) -> Scores:
    """Return box AP, mask AP and Boundary AP on one split of a dataset.

    Args:
        model_or_predictions: A model, or the path of a predictions file.
        data: A dataset, or a path for `read_dataset`.
        conf: The confidence threshold; by default 0.05 for a model, and none for a file.
        split: By default `val`, else `test`, else the only one. In a dataset without it, `val` is
            the images that `train` holds out.
        kinds: The IoU types to compute, of `box`, `mask` and `boundary`.
        include_training: Also evaluate the model's training images and duplicates of the train
            split, which are otherwise excluded unless `split` is `train`.
        processes: Each rank runs the model on a shard of the images, and all return the scores.
    """
    selection = select_images(data, split, [model_or_predictions], include_training)
    return score_selection(model_or_predictions, selection, conf, kinds, processes)


def score_selection(
    source: Model | str | os.PathLike[str],
    selection: Selection,
    conf: float | None,
    kinds: Collection[IouType],
    processes: Processes,
) -> Scores:
    """Score a model or a predictions file on the selected images."""
    if conf is not None and not 0 <= conf <= 1:
        raise CrispsegError(f"conf must be from 0 to 1, not {conf}")
    dataset, split, samples = selection.dataset, selection.split, selection.samples
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        path = path / "predictions.json" if path.is_dir() else path
        predictions = read_results(path, dataset, dataset.splits[split], samples)
        floor = -np.inf if conf is None else conf
    else:
        lowest = MODEL_CONF if conf is None else conf
        samples = apply_model_channels(samples, source)
        photos = _run(clear_model_channels(source), samples, lowest, processes)
        predictions, floor = Predictions(tuple(source.classes), photos, conf=lowest), -np.inf
    scores = score(predictions, dataset.classes, samples, split, kinds, floor)
    return replace(
        scores,
        model_conf=getattr(source, "conf", None),
        excluded_images=selection.excluded_images,
        notes=(*selection.notes, *scores.notes),
    )


def clear_model_channels(model: Any) -> Model:
    """Return the model for decoded samples, whose channels are already selected."""
    return model.with_channels(None) if hasattr(model, "with_channels") else model


def _run(
    model: Model, samples: list[Sample], conf: float, processes: Processes
) -> Iterator[Predicted]:
    for sample in samples:  # A missing photo is reported now, not after minutes of predicting.
        read_header(sample.photo())
    count = processes.count
    step = 1 if count == 1 else ROUND * count
    for start in range(0, len(samples), step):
        part = samples[start : start + step]
        shares = processes.gather([_predict(model, x, conf) for x in processes.share(part)])
        yield from (shares[row % count][row // count] for row in range(len(part)))


def _predict(model: Model, sample: Sample, conf: float) -> Predicted:
    found = model.predict(sample.pixels(), conf=conf)
    if found.size != sample.size or found.classes != tuple(model.classes):
        raise CrispsegError(
            f"{sample.path}: a result must have the photo's size and its model's classes"
        )
    return Predicted.from_instances(found)


def score(
    predictions: Predictions,
    classes: tuple[str, ...],
    samples: Sequence[Sample],
    split: str,
    kinds: Collection[IouType] = KINDS,
    floor: float = -np.inf,
) -> Scores:
    """Evaluate predictions in memory: one `Predicted` for each sample, in the same order.

    `classes` are the samples' own, and `split` only names them. `floor` is the confidence
    threshold.
    """
    if not kinds or not set(kinds) <= set(KINDS):
        raise CrispsegError(f"kinds must be a list of some of {', '.join(KINDS)}")
    counted = [true for sample in samples for true in sample.objects if not true.crowd]
    if not counted:
        raise CrispsegError(f"split {split} has no labelled objects, crowd regions aside, to score")
    lvis, cap = is_lvis(samples), detection_cap(samples)
    matches = match_classes(predictions.classes, classes, lvis=lvis)
    shared = set(matches.tolist())
    unknown = [classes[label] for label in sorted({true.label for true in counted} - shared)]
    counted = [true for true in counted if true.label in shared]
    if not counted:
        raise CrispsegError(
            f"split {split} has objects only of classes never predicted: {abridge(unknown)}"
        )
    boxes_only = sum(not true.has_mask for true in counted)
    if not predictions.has_masks or boxes_only == len(counted):
        kinds = [kind for kind in kinds if kind == "box"]

    accumulator = Accumulator(matches, kinds, cap, lvis=lvis)
    photos = zip(samples, predictions.photos, strict=True)
    for sample, found in track(photos, "Scoring", len(samples)):
        accumulator.add(sample, found, floor)
    measures, outcomes = {}, {}
    for kind in kinds:
        table, outcomes[kind] = accumulator.table(kind, len(classes))
        best = outcomes[kind].best_threshold(max(floor, MODEL_CONF))
        measures[kind] = AveragePrecision.from_table(table, classes, best)

    conf = max(floor, -np.inf if predictions.conf is None else predictions.conf)
    notes = [
        (
            conf > MODEL_CONF,
            f"The confidence threshold {conf:g} understates AP; predict and score with "
            f"--conf {MODEL_CONF}.",
        ),
        (
            unknown,
            f"Labelled classes that the model lacks, not scored: {abridge(unknown)}.",
        ),
        (
            accumulator.foreign,
            f"Predictions of classes that the data lacks, not scored: {accumulator.foreign:,}.",
        ),
        (
            accumulator.limited_image_count,
            f"Images that reached the model's detection limit: "
            f"{accumulator.limited_image_count:,}.",
        ),
        (accumulator.over_cap, f"Predictions over the cap, not scored: {accumulator.over_cap:,}."),
        (boxes_only, f"Objects with a box alone, which count only in box AP: {boxes_only:,}."),
        (not predictions.has_masks, "The predictions have no masks."),
    ]
    return Scores(
        box=measures.get("box"),
        mask=measures.get("mask"),
        boundary=measures.get("boundary"),
        split=split,
        images=len(samples),
        objects=len(counted),
        predictions=accumulator.scored,
        rules="LVIS" if lvis else "COCO",
        max_detections=cap,
        notes=(*predictions.notes, *(note for applies, note in notes if applies)),
        record=EvaluationDetails(
            classes, tuple(samples), outcomes, accumulator.predicted, sorted(shared - {-1})
        ),
        conf=conf if np.isfinite(conf) else None,
    )
