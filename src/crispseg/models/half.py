"""Half precision, in which a box's edge would be rounded by up to a pixel if nothing were done."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from crispseg.models.detectors.distribution import DistributionHead

_DETR = ("box_predictor", "classifier")
_RCNN = ("bbox_pred", "cls_logits", "cls_score")
_LAST_LAYERS = ("box", "classes", "quality", *_DETR, *_RCNN)
"""The names of the layers that give boxes and scores."""


def _in_float32(forward: Callable[..., Any], features: Tensor, *others: Tensor) -> Any:
    with torch.autocast(features.device.type, enabled=False):
        return forward(features.float(), *others)


def exempt_last_layers(network: nn.Module) -> None:
    """Make autocast leave boxes and scores in float32. Changes `network` in place."""
    for name, layer in network.named_modules():
        if isinstance(layer, DistributionHead):
            for *_, last in (*layer.classes, *layer.distances):
                last.forward = partial(_in_float32, last.forward)
        elif name.rpartition(".")[2] in _LAST_LAYERS:
            layer.forward = partial(_in_float32, layer.forward)
