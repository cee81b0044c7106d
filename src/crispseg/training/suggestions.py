"""Settings that follow from the data, the machine and the time."""

import math
from collections.abc import Sequence

import numpy as np

from crispseg.datasets import Sample
from crispseg.evaluation.accumulator import detection_cap
from crispseg.inference.deblurring import deblurred
from crispseg.inference.pipelines.trained import scaled
from crispseg.inference.pyramid import Pyramid
from crispseg.inference.runtimes.pytorch import TorchGraph
from crispseg.models.networks.crisp import shipped_deblurrer
from crispseg.options import Options
from crispseg.training.config import Knobs
from crispseg.training.schedule import Schedule

SMALL_OBJECT = 1 / 8
"""Of an architecture's default short side. Smaller objects are missed more and outlined worse."""
LARGEST_SHORT_SIDE, LARGEST_ENLARGED = 768, 512
SMALLEST_CROP, LARGEST_CPU_CROP = 256, 320
LONG_MINUTES = 20
BLUR_PHOTOS, BLURRED_SHARE = 16, 0.2


def from_data(samples: Sequence[Sample], base: Options, short_side: int | None, gpu: bool) -> Knobs:
    """A size that shows most objects well, a crop that holds most, and caps that fit."""
    sides = np.array(
        [
            np.maximum((x1 - x0, y1 - y0), 1) / min(sample.size)
            for sample in samples
            for x0, y0, x1, y1 in (found.box for found in sample.objects if not found.crowd)
        ]
    )
    small, large = np.quantile(np.sqrt(sides.prod(1)), 0.05), np.quantile(sides.max(1), 0.9)
    native = np.median([min(sample.size) for sample in samples])
    sharp = max(native, min(2 * native, LARGEST_ENLARGED))
    wanted = min(SMALL_OBJECT * base.short_side / small, sharp, LARGEST_SHORT_SIDE)
    short_side = short_side or max(32 * round(wanted / 32), base.short_side)
    crop = 32 * round(short_side * min(1.25 * large, 1) / 32)
    crop = max(crop if gpu else min(crop, LARGEST_CPU_CROP), SMALLEST_CROP)
    fullest = max(len(sample.objects) for sample in samples)
    # Smaller scales fit large objects into a crop, and show how small ones look.
    scales = np.geomspace(min(crop / short_side, 0.6), 1.1, 6).round(2).tolist()
    return {
        "scales": scales if crop < short_side else Schedule().scales,
        "short_side": short_side,
        "long_side": round(short_side * base.long_side / base.short_side),
        "crop": crop,
        "focus": 0.75 * (crop < 0.8 * short_side),
        "cached_steps": 0 if gpu else min(len(samples), 2000),
        "max_objects": detection_cap(samples),
        "proposals": max(150, 50 * math.ceil(fullest / 10)),
    }


def mostly_sharp(samples: Sequence[Sample], options: Options) -> bool:
    """If not, the model learns their blur as it is, and filtering would only make them strange."""
    graph, blurred = TorchGraph(shipped_deblurrer(), "cpu"), 0
    for photo in (Pyramid(sample.pixels()) for sample in samples):
        size = scaled(photo.size, options.scale_for(photo.size))
        blurred += deblurred(photo, size, graph) is not None
    return blurred <= BLURRED_SHARE * len(samples)


def from_means(schedule: Schedule, gpu: bool) -> Knobs:
    """What to train, and in what batches: the more computing there is, the less stays frozen."""
    if gpu:
        return {"frozen_stages": 0, "batch": 16, "device_batch": 8}
    if schedule.minutes > LONG_MINUTES:
        return {"frozen_stages": 0}
    return {}
