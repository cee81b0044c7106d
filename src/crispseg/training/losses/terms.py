"""Terms that several losses share."""

import torch
from torch import Tensor
from torch.nn import functional as F


def dice(probabilities: Tensor, targets: Tensor) -> Tensor:
    """(M,) 1 − 2Σmg / (Σm² + Σg² + 10⁻⁵), for (M, ...) masks."""
    m, g = probabilities.flatten(1), targets.flatten(1)
    return 1 - 2 * (m * g).sum(1) / ((m**2).sum(1) + (g**2).sum(1) + 1e-5)


def entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(logits, targets.float(), reduction="none")


def mean(values: Tensor, weights: Tensor | None = None) -> Tensor:
    """The mean of nothing is a zero that stays in the graph, so that all devices reduce alike."""
    if weights is None:
        return values.sum() / max(values.numel(), 1)
    return (values * weights).sum() / weights.sum().clamp(min=1)


def over_devices(value: Tensor) -> Tensor:
    """A normaliser's mean over all processes."""
    if not torch.distributed.is_initialized():
        return value
    total = value.detach().float().clone()
    torch.distributed.all_reduce(total)
    return total / torch.distributed.get_world_size()
