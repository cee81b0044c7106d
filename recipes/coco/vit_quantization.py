"""Prepare the ViT's Linear layers for int8: equalize their input channels, and round their weights.

The first is SmoothQuant (Xiao et al. 2023), and the second GPTQ (Frantar et al. 2023).
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from crispseg.models.backbones.vit import VisionTransformer
from crispseg.models.quantization import WEIGHT_STEPS

MIGRATION_STRENGTH = 0.5
"""SmoothQuant's alpha: 0 equalizes the weights' columns, and 1 the activations' channels."""
DAMPING, BLOCK_SIZE = 0.02, 64


class InputStatistics:
    """A forward pre-hook that accumulates the extremes and moments of a layer's input."""

    def __init__(self, channels: int) -> None:
        self.count, self.magnitudes = 0, torch.zeros(channels)
        self.sums, self.products = torch.zeros(channels), torch.zeros(channels, channels)

    def __call__(self, _: nn.Module, inputs: tuple[Tensor]) -> None:
        tokens = inputs[0].flatten(0, 1)
        self.count += len(tokens)
        self.magnitudes = self.magnitudes.maximum(tokens.abs().amax(0))
        self.sums += tokens.sum(0)
        self.products.addmm_(tokens.T, tokens)


def iterate_groups(backbone: VisionTransformer) -> Iterator[tuple[nn.Module, list[nn.Linear]]]:
    """Yield each module whose output channels can be scaled, with the layers that read them."""
    for block in backbone.blocks:
        attention, mlp = block.attn, block.mlp
        # Attention averages the values, so their scale passes through it. This group comes first,
        # since it changes `value`, which the next one rounds.
        yield attention.value, [attention.proj]
        yield block.norm1, [attention.query, attention.key, attention.value]
        yield block.norm2, [mlp.fc1]
        yield mlp.norm, [mlp.fc2]


def equalize_input(source: nn.Module, layers: Sequence[nn.Linear], magnitudes: Tensor) -> Tensor:
    """Divide `source`'s output by a scale for each channel, undo it in `layers`, and return it."""
    magnitudes = magnitudes.clamp(min=magnitudes.median() / 2)  # Some are rarely active.
    # Each output row has its own int8 scale, so columns compare only after normalizing rows.
    rows = F.normalize(torch.cat([layer.weight for layer in layers]), torch.inf)
    column_norms = rows.norm(dim=0).clamp(min=1e-3)
    scale = magnitudes**MIGRATION_STRENGTH / column_norms ** (1 - MIGRATION_STRENGTH)
    scale /= scale.median()
    for layer in layers:
        layer.weight *= scale
    for parameter in source.parameters():
        parameter.view(len(scale), -1).div_(scale[:, None])
    return scale


def round_weights(weight: Tensor, covariance: Tensor) -> Tensor:
    """Round to `WEIGHT_STEPS` a column at a time, and compensate each error in later columns."""
    order = covariance.diagonal().argsort(descending=True)
    hessian = covariance[order][:, order]
    hessian.diagonal().add_(DAMPING * hessian.diagonal().mean())
    factor = torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(hessian))).T
    factor = factor / factor.diagonal()[:, None]
    steps = weight.abs().amax(1).clamp(min=1e-8) / WEIGHT_STEPS
    columns = (weight.T[order] / steps).contiguous()
    # Each row's largest weight must stay, since inference derives the row's step from it.
    is_largest = columns.abs() == columns.abs().amax(0)
    lows = columns.round().where(is_largest, -WEIGHT_STEPS)
    highs = columns.round().where(is_largest, WEIGHT_STEPS)
    errors = torch.empty_like(columns)
    for start in range(0, len(columns), BLOCK_SIZE):
        stop = min(start + BLOCK_SIZE, len(columns))
        for index in range(start, stop):
            column = columns[index] - factor[start:index, index] @ errors[start:index]
            columns[index] = column.round().clamp(lows[index], highs[index])
            errors[index] = column - columns[index]
        columns[stop:] -= factor[start:stop, stop:].T @ errors[start:stop]
    return (columns[order.argsort()] * steps).T


@torch.no_grad()
def prepare_linear_layers(backbone: VisionTransformer, images: Iterable[Tensor]) -> None:
    """Change a backbone in place, after `convert_for_inference`."""
    groups = [(*x, InputStatistics(x[1][0].in_features)) for x in iterate_groups(backbone)]
    with ExitStack() as hooks:
        for _, layers, statistics in groups:
            hooks.push(layers[0].register_forward_pre_hook(statistics))
        for image in images:
            backbone(image)
    for source, layers, statistics in groups:
        scale = equalize_input(source, layers, statistics.magnitudes)
        mean = statistics.sums / statistics.count / scale
        covariance = statistics.products / statistics.count / scale.outer(scale) - mean.outer(mean)
        rounded = round_weights(torch.cat([layer.weight for layer in layers]), covariance)
        for layer, weight in zip(layers, rounded.chunk(len(layers)), strict=True):
            layer.bias += (layer.weight - weight) @ mean
            layer.weight.copy_(weight)
