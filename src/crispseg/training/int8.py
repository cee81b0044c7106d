"""Int8 ranges for a wide network, kept only if its validation AP holds with them."""

import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from msgspec import structs
from torch import Tensor, nn

from crispseg.datasets import Sample
from crispseg.evaluation import Predicted, Predictions, Scores, score
from crispseg.evaluation.scoring import MODEL_CONF
from crispseg.files import atomic
from crispseg.inference import load
from crispseg.model_folder import (
    INT8_FILE,
    SETTINGS_FILE,
    Int8Plan,
    Trained,
    TrainedFolder,
    write_json,
)
from crispseg.models.networks import Network
from crispseg.options import Options
from crispseg.progress import console
from crispseg.structures import Instances
from crispseg.training.validation import pipeline_of, predict

CALIBRATION_IMAGE_COUNT = 8
COMPILE_SECONDS = 25
MAX_AP_LOSS = 1.0
LENIENCE = 0.75
"""An object near the threshold may fall just under it, so it is sought down to this share of it."""
_OUTPUTS = (".controller", ".classes", ".cls_score", ".bbox_pred")
_ALL_LEVELS = ("detector.trunk.", "detector.box_tower", "detector.class_tower")
"""In `crisp` these have no norm and serve every level, so one range is too coarse for most."""
HEADROOM = 1.1
"""Ranges come from a few photos, and others will exceed them a little."""


def gains_from_int8(options: Options) -> bool:
    return options.channels >= 128


def _suits_int8(name: str, layer: nn.Module) -> bool:
    """Wide, hidden layers. The backbone would add most of the error and little of the gain."""
    return (
        isinstance(layer, nn.Conv2d | nn.Linear)
        and min(layer.weight.shape[:2]) >= 64
        and not name.startswith(("backbone.", "judge.", "fpn.inner_blocks.", *_ALL_LEVELS))
        and not name.endswith(_OUTPUTS)
    )


Spans = dict[str, list[tuple[float, float]]]
"""By a module's name, the lowest and highest value in each call."""


@contextmanager
def watching(
    network: nn.Module, inputs: Iterable[str], outputs: Iterable[str] = ()
) -> Iterator[tuple[Spans, Spans]]:
    """Record what enters the modules `inputs`, and what leaves the modules `outputs`."""
    seen: tuple[Spans, Spans] = {}, {}

    def note(name: str, _: nn.Module, arguments: tuple[Tensor], *result: Tensor) -> None:
        low, high = (result or arguments)[0].aminmax()
        seen[len(result)].setdefault(name, []).append((low.item(), high.item()))

    with ExitStack() as hooks:
        for name in inputs:
            hooks.push(network.get_submodule(name).register_forward_pre_hook(partial(note, name)))
        for name in outputs:
            hooks.push(network.get_submodule(name).register_forward_hook(partial(note, name)))
        yield seen


def typical(seen: Spans) -> dict[str, tuple[float, float]]:
    """The mean extremes, to four digits: DETR's rare outliers are better clipped."""
    means = {name: [float(f"{x:.4g}") for x in np.mean(spans, 0)] for name, spans in seen.items()}
    return {name: (low, max(high, 1e-6)) for name, (low, high) in means.items()}


def calibrate(network: Network, settings: Trained, samples: Sequence[Sample]) -> Int8Plan:
    """The plan for what the network's layers see in `samples`."""
    layers = [name for name, layer in network.named_modules() if _suits_int8(name, layer)]
    pipeline = pipeline_of(network, settings)
    with watching(network, layers) as (seen, _):
        for sample in samples:
            predict(pipeline, sample, LENIENCE * settings.conf)
    ranges = {
        name: (min(HEADROOM * np.min(spans).item(), 0), max(HEADROOM * np.max(spans).item(), 1e-6))
        for name, spans in seen.items()
    }
    return Int8Plan(ranges, {}, list(ranges))


def best_ious(objects: Instances, others: Instances) -> list[float]:
    """Each object's mask IoU with the closest of the `others` of its class."""
    return [
        max((mask.iou(other) for other in others[others.labels == label].masks), default=0.0)
        for mask, label in zip(objects.masks, objects.labels, strict=True)
    ]


def int8_plan(
    network: Network, folder: TrainedFolder, samples: Sequence[Sample], float_scores: Scores
) -> Int8Plan | None:
    """Calibrate on `samples`; return None if any AP falls over `MAX_AP_LOSS` below `float_scores`.

    `folder` has the network's weights. The trial is compiled as prediction will compile it, since
    a runtime's integer kernels can go wrong where PyTorch's imitation of them does not.
    """
    settings = structs.replace(folder.settings, int8=True)
    plan = calibrate(network, settings, samples)
    with TemporaryDirectory(prefix=".", dir=folder.path) as scratch:
        with atomic(TrainedFolder(Path(scratch), settings).weights()) as weights:
            shutil.copyfile(folder.weights(), weights)
        write_json(Path(scratch, INT8_FILE), plan, indent=0)
        write_json(Path(scratch, SETTINGS_FILE), settings)
        fast = load(scratch, device="cpu", precision="int8").with_channels(None)
    record = float_scores.record
    results = (fast.predict(sample.pixels(), conf=MODEL_CONF) for sample in record.samples)
    predictions = Predictions(fast.classes, map(Predicted.from_instances, results))
    scores = score(predictions, record.classes, record.samples, "val", list(float_scores.measures))
    ap_loss = max(
        (measure.ap or 0) - (scores.measures[kind].ap or 0)
        for kind, measure in float_scores.measures.items()
    )
    precision = "int8" if ap_loss <= MAX_AP_LOSS else "float32"
    console.print(f"int8 changes validation AP by {-ap_loss:+.1f}, so the model uses {precision}.")
    return plan if precision == "int8" else None
