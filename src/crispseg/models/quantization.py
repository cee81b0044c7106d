"""Mark a network for int8 from stored ranges, so that users need no calibration photos.

The marks are PyTorch's fake-quantise operations, which runtimes turn into integer kernels.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization

from crispseg.model_folder import Int8Plan
from crispseg.models.detectors.detr import FeedForward

# Processors without VNNI add pairs of products in 16 bits, which 8-bit weights can overflow.
WEIGHT_STEPS = 63


@torch.library.register_fake("aten::fake_quantize_per_tensor_affine_cachemask")
def _infer_fake_quantize_shapes(values: Tensor, *_: float) -> tuple[Tensor, Tensor]:
    """PyTorch has no shape function for this operator, and exporting dynamic shapes needs one."""
    return torch.empty_like(values), torch.empty_like(values, dtype=torch.bool)


def _rounded(values: Tensor, low: float, high: float) -> Tensor:
    if low >= 0:
        return torch.fake_quantize_per_tensor_affine(values, high / 255, 0, 0, 255)
    return torch.fake_quantize_per_tensor_affine(values, max(-low, high) / 127, 0, -128, 127)


def _round_input(span: tuple[float, float], _: nn.Module, inputs: tuple) -> tuple:
    return _rounded(inputs[0], *span), *inputs[1:]


def _round_input_asymmetric(low: float, high: float, _: nn.Module, inputs: tuple) -> Tensor:
    step = (high - min(low, 0)) / 255
    return torch.fake_quantize_per_tensor_affine(
        inputs[0], step, max(round(-low / step), 0), 0, 255
    )


def _round_output(span: tuple[float, float], _: nn.Module, _inputs: tuple, out: Tensor) -> Tensor:
    return _rounded(out, *span)


def balanced_round(values: Tensor) -> Tensor:
    """Round so that the errors in each row sum to at most a half (SQuant, Guo et al. 2022).

    Neighbouring pixels are alike, so errors of one sign in a kernel would add up.
    """
    rounded = values.round()
    errors = values - rounded
    missing = errors.sum(-1, keepdim=True).round()
    if not missing.any():  # Sorting takes seconds, and weights stored as integers need none.
        return rounded
    ranks = (errors * missing).argsort(dim=-1, descending=True, stable=True).argsort(-1)
    return rounded + missing.sign() * (ranks < missing.abs())


class _RoundedWeights(nn.Module):
    """Stands between a layer and its weight, which it rounds with a scale for each output."""

    scales: Tensor
    zeros: Tensor

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        largest = weight.detach().abs().flatten(1).amax(1).clamp(min=1e-8)
        self.register_buffer("scales", largest / WEIGHT_STEPS)
        self.register_buffer("zeros", torch.zeros_like(largest, dtype=torch.int32))
        scales = self.scales.view(-1, *[1] * (weight.ndim - 1))
        steps = (weight.detach() / scales).flatten(2 if weight[0, 0].numel() > 1 else 1)
        weight.data = balanced_round(steps).view_as(weight) * scales

    def forward(self, weight: Tensor) -> Tensor:
        # No weight comes near either limit, but each runtime wants its own.
        low = -128 if torch.onnx.is_in_onnx_export() else -127
        return torch.fake_quantize_per_channel_affine(weight, self.scales, self.zeros, 0, low, 127)


def quantize(network: nn.Module, plan: Int8Plan) -> None:
    """Change `network` in place."""
    for name, bits in plan.busy_units.items():
        block = network.get_submodule(name)
        assert isinstance(block, FeedForward)
        block.keep(torch.from_numpy(np.unpackbits(np.frombuffer(bits, np.uint8))).bool())
    for name in plan.weights:
        layer = network.get_submodule(name)
        register_parametrization(layer, "weight", _RoundedWeights(layer.get_parameter("weight")))
    for name, span in plan.inputs.items():
        hook: Callable = partial(_round_input, span)
        if headroom := plan.asymmetric_inputs.get(name):
            hook = partial(_round_input_asymmetric, headroom * span[0], headroom * span[1])
        network.get_submodule(name).register_forward_pre_hook(hook)
    for name, span in plan.outputs.items():
        network.get_submodule(name).register_forward_hook(partial(_round_output, span))
