"""FCOS's assignment and losses, with CondInst's sampling around each mask's centroid."""

import math
from collections.abc import Sequence

import cv2
import numpy as np
import torch
from torch import Tensor
from torchvision.ops import box_area, generalized_box_iou_loss, sigmoid_focal_loss

from crispseg.models.detectors.fcos import Dense
from crispseg.training.batches import Targets
from crispseg.training.losses.terms import entropy, over_devices

RADIUS = 1.5


def distances_to(points: Tensor, boxes: Tensor) -> Tensor:
    """(l, t, r, b) from (..., 2) points to the sides of (..., 4) boxes."""
    return torch.cat([points - boxes[..., :2], boxes[..., 2:] - points], -1)


def centreness(distances: Tensor) -> Tensor:
    before, after = distances[..., :2], distances[..., 2:]
    return (before.minimum(after) / before.maximum(after)).prod(-1).sqrt()


def centroids(targets: Targets) -> Tensor:
    """(G, 2): each mask's centre of mass, or the box's centre where there is no mask."""
    centres = ((targets.boxes[:, :2] + targets.boxes[:, 2:]) / 2).cpu().numpy()
    for centre, mask in zip(centres, targets.masks, strict=True):
        if mask.area:
            moments = cv2.moments(mask.crop.view(np.uint8))
            within = np.array([moments["m10"], moments["m01"]]) / moments["m00"] + 0.5
            centre[:] = within + np.array([mask.left, mask.top])
    return torch.from_numpy(centres).to(targets.boxes.device)


def assign(points: Tensor, strides: Tensor, targets: Targets) -> Tensor:
    """(L,): the object that each location must find, or -1."""
    if not len(targets.boxes):
        return torch.full_like(strides, -1, dtype=torch.int64)
    distances, strides = distances_to(points[:, None], targets.boxes), strides[:, None]
    reach = distances.amax(2)
    # A level of stride s takes reaches from 4s to 8s; the first and last take all beyond.
    fits = ((reach >= 4 * strides) | (strides == strides[0])) & (
        (reach <= 8 * strides) | (strides == strides[-1])
    )
    central = (points[:, None] - centroids(targets)).abs().amax(2) < RADIUS * strides
    positive = fits & central & (distances.amin(2) > 0)
    smallest, rows = torch.where(positive, box_area(targets.boxes), math.inf).min(1)
    return torch.where(smallest.isfinite(), rows, -1)


def ignored_at(points: Tensor, targets: Sequence[Targets]) -> Tensor:
    """(N, L): whether each location is in a region that is neither object nor background."""
    ignored = torch.stack([target.ignored for target in targets])
    x, y = points.long().unbind(1)
    return ignored[:, y.clamp(max=ignored.shape[1] - 1), x.clamp(max=ignored.shape[2] - 1)]


def fcos_losses(dense: Dense, assigned: Tensor, targets: Sequence[Targets]) -> dict[str, Tensor]:
    """`assigned` is (N, L), from `assign`."""
    positive = assigned >= 0
    images, places = positive.nonzero(as_tuple=True)
    chosen = [(t, rows[rows >= 0]) for t, rows in zip(targets, assigned, strict=True)]
    boxes = torch.cat([target.boxes[rows] for target, rows in chosen])
    wanted = torch.zeros_like(dense.class_logits)
    wanted[images, places, torch.cat([target.labels[rows] for target, rows in chosen])] = 1

    ignored = ignored_at(dense.points, targets)
    focal = sigmoid_focal_loss(dense.class_logits, wanted, alpha=0.25, gamma=2).sum(2)

    central = centreness(distances_to(dense.points[places], boxes))
    count, weight = over_devices(torch.stack([positive.sum().float(), central.sum()]))
    giou = generalized_box_iou_loss(dense.boxes[positive], boxes)
    return {
        "class": (focal * (positive | ~ignored)).sum() / count.clamp(min=1),
        "box": (central * giou).sum() / weight.clamp(min=1e-6),
        "centre": entropy(dense.centre_logits[positive], central).sum() / count.clamp(min=1),
    }
