"""The quality detector's losses, with objects assigned to the locations that already suit them."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torchvision.ops import box_iou, generalized_box_iou_loss

from crispseg.models.detectors.quality import Guesses
from crispseg.training.batches import Targets
from crispseg.training.losses.fcos import centroids, distances_to, ignored_at
from crispseg.training.losses.terms import entropy

LOCATIONS = 8
"""The most that an object takes."""


def quality_focal(logits: Tensor, ious: Tensor) -> Tensor:
    return entropy(logits, ious) * (logits.sigmoid() - ious).square()


@torch.no_grad()
def assign(guesses: Guesses, image: int, targets: Targets) -> tuple[Tensor, Tensor]:
    """(L,) the object that each location must find, or -1, and (L,) its box's IoU with that object.

    The cost is RTMDet's (Lyu et al. 2022): the class's loss, the box's, and distance from the
    mask's centroid.
    """
    points, strides = guesses.points[:, None], guesses.strides[:, None]
    if not len(targets.boxes):
        return torch.full_like(strides[:, 0], -1).long(), torch.zeros_like(strides[:, 0])
    ious = box_iou(guesses.boxes[image], targets.boxes).nan_to_num().clamp(0, 1)
    away = (points - centroids(targets)).norm(dim=2) / strides
    cost = quality_focal(guesses.logits[image][:, targets.labels], ious)
    cost += 10 ** (away - 3).clamp(max=6) - 3 * (ious + 1e-4).log()
    # A location may lie outside a box that is too small to hold any of the finest level's.
    sides = targets.boxes[:, 2:] - targets.boxes[:, :2]
    slack = ((guesses.strides[0] - sides) / 2).clamp(min=0).repeat(1, 2)
    cost[(distances_to(points, targets.boxes) + slack).amin(2) < 0] = math.inf
    cheapest = cost.topk(min(LOCATIONS, len(cost)), 0, largest=False).values[-1]
    least, rows = torch.where(cost <= cheapest, cost, math.inf).min(1)
    found = least.isfinite()
    return torch.where(found, rows, -1), found * ious.gather(1, rows[:, None])[:, 0]


def quality_losses(
    guesses: Guesses, targets: Sequence[Targets]
) -> tuple[dict[str, Tensor], Tensor]:
    """The losses, and (N, L) the object of each location."""
    pairs = (assign(guesses, image, target) for image, target in enumerate(targets))
    assigned, ious = map(torch.stack, zip(*pairs, strict=True))
    positive = assigned >= 0
    chosen = [(t, rows[rows >= 0]) for t, rows in zip(targets, assigned, strict=True)]
    labels = torch.cat([target.labels[rows] for target, rows in chosen])
    boxes = torch.cat([target.boxes[rows] for target, rows in chosen])
    wanted = torch.zeros_like(guesses.logits)
    wanted[(*positive.nonzero(as_tuple=True), labels)] = ious[positive]

    counted = positive | ~ignored_at(guesses.points, targets)
    focal = quality_focal(guesses.logits, wanted).sum(2)[counted]
    weights = ious[positive] + 0.1  # A box that misses altogether must still learn.
    # A batch with few objects must not outweigh the others.
    total = weights.sum().clamp(min=LOCATIONS * len(targets) / 2)
    giou = generalized_box_iou_loss(guesses.boxes[positive], boxes)
    return {"class": focal.sum() / total, "box": 2 * (weights * giou).sum() / total}, assigned
