"""What the refiner is trained to minimise. The head's loss is the one that `crisp` has."""

import torch
from torch import Tensor
from torch.nn import functional as F

from crispseg.training.losses.terms import mean
from recipes.tiles import boundary


def refiner_loss(
    before: Tensor, after: Tensor, targets: Tensor, usable: Tensor
) -> tuple[Tensor, Tensor]:
    """RefineMask's boundary-aware loss, and the share of wrong pixels that is left.

    Pixels off both outlines keep a small weight, because whole tiles are used in prediction.
    """
    truth = targets > 0.5
    band = boundary(before[:, None] > 0, 2).maximum(boundary(truth[:, None], 2))[:, 0]
    weights = (band + 0.15) * usable[:, None, None]
    entropy = F.binary_cross_entropy_with_logits(after, targets, reduction="none")
    was, left = (mean((x > 0) != truth, weights) for x in (before, after))
    return mean(entropy, weights), left / torch.clamp(was, min=1e-6)
