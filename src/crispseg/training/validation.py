"""Scoring a network in training, through the driver that will later predict with it."""

import math
import time
from collections.abc import Collection, Sequence

from accelerate import Accelerator
from accelerate.utils import gather_object

from crispseg.datasets import Sample
from crispseg.evaluation import Predicted, Predictions, Scores, score
from crispseg.evaluation.scores import KINDS, IouType
from crispseg.evaluation.scoring import MODEL_CONF
from crispseg.inference.pipelines.table import PIPELINES
from crispseg.inference.pipelines.trained import Graphs, TrainedPipeline
from crispseg.inference.pyramid import Pyramid
from crispseg.inference.runtimes.pytorch import TorchGraph
from crispseg.inference.suppression import apply_mask_nms
from crispseg.model_folder import Trained
from crispseg.models.networks import Network
from crispseg.structures import Instances


def graphs_of(network: Network) -> Graphs:
    device = str(next(network.parameters()).device)
    return lambda name: TorchGraph(network.graph(name), device)


def pipeline_of(network: Network, settings: Trained) -> TrainedPipeline:
    return PIPELINES[settings.architecture](settings, graphs_of(network))


def predict(pipeline: TrainedPipeline, sample: Sample, conf: float = MODEL_CONF) -> Instances:
    """As `Model.predict` does, so that the AP and the fitted threshold are the saved model's."""
    return apply_mask_nms(pipeline(Pyramid(sample.pixels()), conf, range(len(pipeline.classes))))


def validate(
    pipeline: TrainedPipeline,
    samples: Sequence[Sample],
    split: str,
    accelerator: Accelerator | None = None,
    kinds: Collection[IouType] = KINDS,
    seconds: float = math.inf,
) -> Scores:
    """Score as many of the samples, from the first, as can be predicted in `seconds`.

    With an `accelerator`, each process predicts a share of the photos and scores them all.
    """
    rank, processes = (
        (accelerator.process_index, accelerator.num_processes) if accelerator else (0, 1)
    )
    found, deadline = [], time.monotonic() + seconds
    for row in range(rank, len(samples), processes):
        found.append((row, Predicted.from_instances(predict(pipeline, samples[row]))))
        if time.monotonic() > deadline:
            break
    if processes > 1:
        found = sorted(gather_object(found), key=lambda pair: pair[0])
    photos = [photo for place, (row, photo) in enumerate(found) if row == place]
    predictions = Predictions(pipeline.classes, photos, conf=MODEL_CONF)
    return score(predictions, pipeline.classes, samples[: len(photos)], split, kinds)
