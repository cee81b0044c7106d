"""Robustness to blur: mean and relative performance under corruption (mPC and rPC)."""

import os
import zlib
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crispseg.datasets import Dataset
from crispseg.errors import CrispsegError
from crispseg.evaluation.scores import KINDS, IouType, Scores
from crispseg.evaluation.scoring import Model, clear_model_channels, score_selection
from crispseg.evaluation.selection import apply_model_channels, select_images
from crispseg.media.corruptions import BLURS, SEVERITIES, corrupt
from crispseg.processes import ALONE, Processes
from crispseg.structures import Instances
from crispseg.visualization.notebook import render_table
from crispseg.visualization.tables import format_table


@dataclass(frozen=True)
class Blurring:
    """A model that blurs each image before inference."""

    model: Model
    blur: Callable[..., NDArray[np.uint8]]
    """Takes pixels, and a generator as `random`."""
    seed: int = 0

    @property
    def classes(self) -> tuple[str, ...]:
        return self.model.classes

    def predict(self, image: NDArray[np.uint8], /, *, conf: float) -> Instances:
        # Seeded by the image, so that it gets the same blur in any order, subset or process.
        random = np.random.default_rng([self.seed, zlib.crc32(np.ascontiguousarray(image).data)])
        return self.model.predict(self.blur(image, random=random), conf=conf)


@dataclass(frozen=True, repr=False)
class Robustness:
    clean: Scores
    blurred: dict[str, dict[IouType, list[float]]]
    """For each kind of blur and each measure, the AP at severities 1 to 5."""

    def mean(self, measure: IouType | None = None, blurs: Collection[str] = BLURS) -> float:
        """The mean AP over blurs and severities, known as mPC."""
        measure = measure or self.clean.primary_iou_type
        return fmean(ap for blur in blurs for ap in self.blurred[blur][measure])

    def kept(self, measure: IouType | None = None, blurs: Collection[str] = BLURS) -> float | None:
        """That mean as a percentage of the clean AP, known as rPC. None if the clean AP is 0."""
        clean = self.clean.measures[measure or self.clean.primary_iou_type].ap
        return 100 * self.mean(measure, blurs) / clean if clean else None

    def rows(self) -> list[list[str]]:
        """Return the primary IoU type's table, header first."""
        iou_type = self.clean.primary_iou_type
        rows = [[f"{iou_type} AP", "clean", *map(str, SEVERITIES), "mean", "kept"]]
        for name, blurs in (*((blur, [blur]) for blur in BLURS), ("all", list(BLURS))):
            severity_aps = np.mean([self.blurred[blur][iou_type] for blur in blurs], 0)
            aps = (self.clean.measures[iou_type].ap or 0, *severity_aps, severity_aps.mean())
            kept = self.kept(blurs=blurs)
            rows.append(
                [name, *(f"{ap:.1f}" for ap in aps), "-" if kept is None else f"{kept:.0f}%"]
            )
        return rows

    def to_dict(self) -> dict[str, Any]:
        """Return the clean images' metrics, with the others under `blur`, ready for JSON."""
        summary = {
            measure: {"mean": self.mean(measure), "kept": self.kept(measure)}
            | {blur: aps[measure] for blur, aps in self.blurred.items()}
            for measure in self.clean.measures
        }
        return self.clean.to_dict() | {"blur": summary}

    def __repr__(self) -> str:
        lines = format_table(self.rows())
        return "\n".join([repr(self.clean), "", "Under blur, at severities 1 to 5:", *lines])

    def _repr_html_(self) -> str:
        return render_table(self.rows(), ["Columns 1 to 5 are severities.", *self.clean.scope()])


def evaluate_blur(
    model: Model,
    data: Dataset | str | os.PathLike[str],
    *,
    conf: float | None = None,
    split: str | None = None,
    kinds: Collection[IouType] = KINDS,
    photos: int | None = None,
    seed: int = 0,
    include_training: bool = False,
    processes: Processes = ALONE,
) -> Robustness:
    """Evaluate a model on clean images, and under four kinds of blur at five severities.

    That predicts each image 21 times. `photos` limits the image count, by even subsampling.
    """
    if isinstance(model, str | os.PathLike):
        raise CrispsegError("blurred images need new predictions, so give a model, not a file")
    if seed < 0 or (photos is not None and photos < 1):
        raise CrispsegError("photos must be at least 1, and the seed at least 0")
    selection = select_images(data, split, [model], include_training)
    samples, model = apply_model_channels(selection.samples, model), clear_model_channels(model)
    count = min(photos or len(samples), len(samples))
    selection = replace(
        selection, samples=[samples[i * len(samples) // count] for i in range(count)]
    )
    scored = partial(
        score_selection, selection=selection, conf=conf, kinds=kinds, processes=processes
    )
    clean = scored(model)
    blurred: dict[str, dict[IouType, list[float]]] = {blur: {} for blur in BLURS}
    for blur, aps in blurred.items():
        for severity in SEVERITIES:
            scores = scored(Blurring(model, partial(corrupt, kind=blur, severity=severity), seed))
            for name, measure in scores.measures.items():
                aps.setdefault(name, []).append(measure.ap or 0.0)
    return Robustness(clean, blurred)
