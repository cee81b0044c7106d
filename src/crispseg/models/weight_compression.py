"""Weight matrices stored as int8, with a scale for each output channel."""

import torch
from torch import Tensor

from crispseg.models.quantization import WEIGHT_STEPS

_SCALE_SUFFIX = "_scale"


def compress_weight(key: str, weight: Tensor) -> dict[str, Tensor]:
    """Return the state dict entries that replace the (outputs, inputs) `weight`.

    It is lossless for a weight that is already rounded as int8 inference rounds it.
    """
    scales = weight.abs().amax(1).clamp(min=1e-12) / WEIGHT_STEPS
    return {key: (weight / scales[:, None]).round().to(torch.int8), key + _SCALE_SUFFIX: scales}


def decompress_weights(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return `state` with each of `compress_weight`'s pairs as one float32 weight."""
    state = dict(state)
    for key in [key for key in state if key + _SCALE_SUFFIX in state]:
        state[key] = state[key] * state.pop(key + _SCALE_SUFFIX)[:, None]
    return state
