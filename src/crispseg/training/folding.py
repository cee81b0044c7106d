"""Batch norms that keep their statistics, applied to the weights and not to the far larger maps."""

from functools import partial

from torch import Tensor, nn
from torch.nn import functional as F

from crispseg.models.layers import find_foldable_norms, get_activation


def _convolve(conv: nn.Conv2d, norm: nn.BatchNorm2d, features: Tensor) -> Tensor:
    assert norm.running_var is not None and norm.running_mean is not None
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    weight, bias = conv.weight * scale.view(-1, 1, 1, 1), norm.bias - norm.running_mean * scale
    return F.conv2d(features, weight, bias, conv.stride, conv.padding, conv.dilation, conv.groups)


def fold_while_training(network: nn.Module) -> None:
    """Change `network` in place, but not its state or gradients. Its modes must then stay."""
    for conv, norm in find_foldable_norms(network):
        vars(conv)["forward"] = partial(_convolve, conv, norm)
        vars(norm)["forward"] = get_activation(norm).forward
