"""The losses of the box-prompted mask head."""

from torch import Tensor
from torch.nn import functional as F

from crispseg.training.losses.terms import dice, entropy


def mask_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """(M,) cross-entropy plus CondInst's Dice loss, which gives thin objects their due."""
    logits, targets = logits.float().flatten(1), targets.flatten(1)
    return entropy(logits, targets).mean(1) + dice(logits.sigmoid(), targets)


def mask_iou(logits: Tensor, targets: Tensor, beyond: Tensor) -> Tensor:
    """(M,) IoU of the thresholded masks with objects that have `beyond` cells off their windows."""
    found, targets = (logits > 0).flatten(1).float(), targets.flatten(1)
    shared = (found * targets).sum(1)
    return shared / (found.sum(1) + targets.sum(1) - shared + beyond + 1e-6)


def head_losses(
    coarse: Tensor, logits: Tensor, quality: Tensor, targets: Tensor, beyond: Tensor
) -> Tensor:
    """(M,), for the head's three outputs and the (M, 1, 64, 64) share of each cell covered."""
    return (
        mask_loss(logits, targets)
        + 0.4 * mask_loss(coarse, F.avg_pool2d(targets, 2))
        + 0.5 * entropy(quality.float(), mask_iou(logits, targets, beyond))
    )
