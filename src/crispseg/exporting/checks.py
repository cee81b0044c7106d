"""Comparing an export with its source: every graph on made-up inputs, and int8 on photos too."""

from collections.abc import Sequence

import numpy as np
from torch import nn

from crispseg.datasets import Sample
from crispseg.errors import CrispsegError
from crispseg.inference import Model
from crispseg.inference.runtimes.graph import Graph
from crispseg.models.graphs import Input
from crispseg.training.conversion_check import FLOAT_ERROR, compute_graph_error
from crispseg.training.int8 import LENIENCE, best_ious

INT8_ERROR = 0.5
"""In int8 one value that rounds differently changes many later ones, so only gross faults show."""
AGREEMENT = 0.9


def check_graph(
    name: str, exported: Graph, network: nn.Module, inputs: Sequence[Input], int8: bool
) -> None:
    error = compute_graph_error(exported, network, inputs)
    if error > (INT8_ERROR if int8 else FLOAT_ERROR):
        advice = "export without int8" if int8 else "try the other format"
        raise CrispsegError(
            f"the export was refused: its graph {name} is off by {error:.1%}; {advice}"
        )


def check_objects(exported: Model, source: Model, photos: Sequence[Sample]) -> float:
    """Return the mean mask IoU of each model's objects with the other's, if it is high enough."""
    # `Sample.pixels` has already selected the channels.
    exported, source, ious = exported.with_channels(None), source.with_channels(None), []
    for photo in photos:
        pixels = photo.pixels()
        pair = [model.predict(pixels, conf=LENIENCE * source.conf) for model in (exported, source)]
        for objects, others in pair, pair[::-1]:
            ious += best_ious(objects[objects.scores >= source.conf], others)
    if not ious:
        raise CrispsegError(
            "the model finds nothing in the photos, so int8 cannot be checked; "
            "give photos of its objects"
        )
    if (agreement := float(np.mean(ious))) < AGREEMENT:
        raise CrispsegError(
            f"the export was refused: in int8 its masks have a mean IoU of {agreement:.3f} with "
            f"the source's, under {AGREEMENT}; give more typical photos, or export without int8"
        )
    return agreement
