"""CondInst's losses: FCOS's, Dice on each positive location's mask, and the semantic term."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import sigmoid_focal_loss

from crispseg.evaluation.matching import ranks_within
from crispseg.models.detectors.fcos import Dense
from crispseg.models.layers import aligned_upsample
from crispseg.models.networks.condinst import CondInst
from crispseg.training.batches import Batch, Targets
from crispseg.training.losses.fcos import assign, fcos_losses
from crispseg.training.losses.terms import dice, mean

A_DEVICE, AN_IMAGE = 500, 64


def condinst_losses(network: CondInst, batch: Batch) -> dict[str, Tensor]:
    maps = network.pyramid(batch.pixels)
    dense = network.fcos(maps)
    assigned = torch.stack([assign(dense.points, dense.strides, t) for t in batch.targets])
    losses = fcos_losses(dense, assigned, batch.targets)

    images, places = choose_masks(dense, assigned, batch.targets, network.options.mask_sampling)
    features = network.branch(maps).index_select(0, images)
    theta = dense.theta[images, places]
    logits = network.head(features, theta, dense.points[places], dense.strides[places])
    logits = aligned_upsample(logits, network.options.upsampling)[:, 0]
    stride = 8 // network.options.upsampling
    objects = list(zip(images.tolist(), assigned[images, places].tolist(), strict=True))
    grids = {key: batch.targets[key[0]].sampled(key[1], stride) for key in set(objects)}
    truth = torch.from_numpy(np.array([grids[key] for key in objects], bool)).to(logits)
    losses["mask"] = mean(dice(logits.sigmoid(), truth.view_as(logits)))
    if network.semantic:
        losses["semantic"] = semantic_loss(network.semantic(maps[0]), batch.targets)
    return losses


def choose_masks(
    dense: Dense, assigned: Tensor, targets: Sequence[Targets], sampling: str
) -> tuple[Tensor, Tensor]:
    """The images and locations of the positives whose masks are trained."""
    chosen = []
    for image, (rows, target) in enumerate(zip(assigned, targets, strict=True)):
        places = (rows >= 0).nonzero()[:, 0]
        places = places[target.has_mask[rows[places]]]
        if sampling == "ranked" and len(places) > AN_IMAGE:
            merit = dense.scores[image, places, target.labels[rows[places]]]
            places = places[merit.argsort(descending=True)]
            turns = ranks_within(rows[places].cpu().numpy())
            places = places[np.argsort(turns, kind="stable")[:AN_IMAGE]]
        chosen.append(torch.stack([torch.full_like(places, image), places], 1))
    pairs = torch.cat(chosen)
    if sampling == "random" and len(pairs) > A_DEVICE:
        pairs = pairs[torch.randperm(len(pairs))[:A_DEVICE]]
    return pairs[:, 0], pairs[:, 1]


def semantic_loss(logits: Tensor, targets: Sequence[Targets]) -> Tensor:
    """Focal loss of (N, K, H/8, W/8) logits against the class of each cell's smallest mask."""
    count, classes, height, width = logits.shape
    painted = np.full((count, height, width), classes)
    for canvas, target in zip(painted, targets, strict=True):
        labels = target.labels.tolist()
        for row in np.argsort([-mask.area for mask in target.masks]).tolist():
            canvas[target.sampled(row, 8)] = labels[row]
    cells = torch.from_numpy(painted).to(logits.device)
    wanted = F.one_hot(cells, classes + 1)[..., :classes].permute(0, 3, 1, 2).float()
    known = (cells < classes) | ~torch.stack([target.unknown()[4::8, 4::8] for target in targets])
    focal = sigmoid_focal_loss(logits, wanted, alpha=0.25, gamma=2).sum(1)
    return (focal * known).sum() / wanted.sum().clamp(min=1)
