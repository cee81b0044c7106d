"""The losses of the RPN, the box head and Mask R-CNN's mask head."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.models.detection._utils import BalancedPositiveNegativeSampler
from torchvision.ops import box_area, box_iou, clip_boxes_to_image, nms, roi_align

from crispseg.models.detectors.rcnn import ANCHOR_CODER, BOX_CODER, Anchored
from crispseg.models.networks.rcnn import MaskRcnn, Rcnn
from crispseg.options import RcnnOptions
from crispseg.structures.boxes import pyramid_levels
from crispseg.training.batches import Batch, Targets
from crispseg.training.losses.terms import entropy, mean

NEGATIVE, IGNORED = -1, -2


@dataclass(frozen=True)
class Rois:
    """M boxes in a batch's images, each matched to an object."""

    boxes: Tensor
    """(M, 5): the image's index, then xyxy."""
    objects: Tensor
    labels: Tensor

    def __getitem__(self, rows: Tensor) -> Rois:
        return Rois(self.boxes[rows], self.objects[rows], self.labels[rows])


def coverage_iou(truth: Tensor, candidates: Tensor, weight: float) -> Tensor:
    """(G, P) |P∩G| / (|P∩G| + |P∖G| + λ|G∖P|). With λ = `weight` = 1 it is the IoU."""
    overlaps = []
    for axis in (0, 1):
        start = truth[:, None, axis].maximum(candidates[:, axis])
        stop = truth[:, None, axis + 2].minimum(candidates[:, axis + 2])
        overlaps.append((stop - start).clamp(min=0))
    shared = overlaps[0] * overlaps[1]
    return shared / (box_area(candidates) + weight * (box_area(truth)[:, None] - shared))


def match(overlaps: Tensor, high: float, low: float) -> Tensor:
    """(P,) each candidate's object, `NEGATIVE` or `IGNORED`, from (G, P) overlaps.

    A candidate between `low` and `high` is positive only if it is an object's best.
    """
    if not len(overlaps):
        return overlaps.new_full(overlaps.shape[1:], NEGATIVE, dtype=torch.int64)
    most, objects = overlaps.max(0)
    matched = torch.where(most >= high, objects, torch.where(most < low, NEGATIVE, IGNORED))
    best = (overlaps == overlaps.amax(1, keepdim=True)) & (overlaps >= low)
    rescued, candidates = best.nonzero(as_tuple=True)
    return matched.scatter_reduce(0, candidates, rescued, "amax", include_self=False)


def _sample(
    matched: Tensor, boxes: Tensor, target: Targets, count: int, share: float
) -> tuple[Tensor, Tensor]:
    """Draw positives and negatives. A box that lies mostly on ignored pixels is no negative."""
    kinds = (matched + 1).clamp(max=1)
    if target.ignored.any():
        sums = F.pad(target.ignored.int().cumsum(0).cumsum(1), (1, 0, 1, 0))
        inside = clip_boxes_to_image(boxes, target.size).round().long()
        x0, y0, x1, y1 = inside.unbind(1)
        covered = sums[y1, x1] - sums[y0, x1] - sums[y1, x0] + sums[y0, x0]
        kinds[(kinds == 0) & (2 * covered > box_area(inside))] = -1
    (positive,), (negative,) = BalancedPositiveNegativeSampler(count, share)([kinds])
    return positive.nonzero()[:, 0], negative.nonzero()[:, 0]


def rpn_losses(
    levels: Sequence[Anchored], targets: Sequence[Targets], coverage: float
) -> dict[str, Tensor]:
    anchors = torch.cat([level.anchors for level in levels])
    logits = torch.cat([level.logits for level in levels], 1)
    deltas = torch.cat([level.deltas for level in levels], 1)
    entropies, errors = [], []
    for image, target in enumerate(targets):
        matched = match(coverage_iou(target.boxes, anchors, coverage), 0.7, 0.3)
        positive, negative = _sample(matched, anchors, target, 256, 0.5)
        drawn = torch.cat([positive, negative])
        entropies.append(entropy(logits[image, drawn], matched[drawn] >= 0))
        wanted = ANCHOR_CODER.encode_single(target.boxes[matched[positive]], anchors[positive])
        errors.append((deltas[image, positive] - wanted).abs())
    count = max(sum(map(len, entropies)), 1)
    return {"rpn": (torch.cat(entropies).sum() + torch.cat(errors).sum()) / count}


@torch.no_grad()
def propose(levels: Sequence[Anchored], image: int, size: tuple[int, int], count: int) -> Tensor:
    """Training keeps twice as many of each level as prediction does."""
    found, merits = [], []
    for level in levels:
        logits, rows = level.logits[image].topk(min(2 * count, len(level.anchors)))
        boxes = ANCHOR_CODER.decode_single(level.deltas[image, rows], level.anchors[rows])
        boxes = clip_boxes_to_image(boxes, size)
        kept = nms(boxes, logits, 0.7)
        kept = kept[(boxes[kept, 2:] - boxes[kept, :2]).amin(1) >= 0.01]
        found.append(boxes[kept])
        merits.append(logits[kept])
    return torch.cat(found)[torch.cat(merits).argsort(descending=True)[:count]]


def align(level: Tensor, boxes: Tensor, side: int, stride: int, options: RcnnOptions) -> Tensor:
    exact = options.geometry == "aligned"
    return roi_align(level.float(), boxes, side, 1 / stride, -1 if exact else 2, aligned=exact)


def pyramid_align(maps: Sequence[Tensor], boxes: Tensor, side: int, options: RcnnOptions) -> Tensor:
    """(M, C, side, side) crops of (M, 5) boxes, each from the level that suits its size."""
    levels = pyramid_levels(boxes[:, 1:])
    crops = [align(maps[k], boxes[levels == k], side, 4 << k, options) for k in range(4)]
    return torch.cat(crops).index_select(0, levels.argsort(stable=True).argsort())


def detector_losses(
    network: Rcnn, maps: Sequence[Tensor], targets: Sequence[Targets]
) -> tuple[dict[str, Tensor], Rois]:
    """The RPN's and the box head's losses, and the positive proposals that train masks."""
    options, levels = network.options, network.rpn(maps)
    found, negatives, wanted, for_masks = [], [], [], []
    for image, target in enumerate(targets):
        boxes = torch.cat([propose(levels, image, target.size, options.proposals), target.boxes])
        matched = match(box_iou(target.boxes, boxes), 0.5, 0.5)
        positive, negative = _sample(matched, boxes, target, options.rois, 0.25)
        positive = positive[torch.randperm(len(positive))]
        objects, indexed = matched[positive], F.pad(boxes, (1, 0), value=image)
        found.append((indexed[positive], objects, target.labels[objects]))
        negatives.append(indexed[negative])
        wanted.append(BOX_CODER.encode_single(target.boxes[objects], boxes[positive]))
        usable = target.has_mask[objects]
        for_masks.append(usable & (usable.cumsum(0) <= options.mask_rois))
    rois = Rois(*map(torch.cat, zip(*found, strict=True)))

    logits, deltas = network.box_head(
        pyramid_align(maps, torch.cat([rois.boxes, *negatives]), 7, options)
    )
    classes = F.pad(rois.labels + 1, (0, len(logits) - len(rois.labels)))
    errors = deltas[torch.arange(len(rois.labels)), rois.labels + 1] - torch.cat(wanted)
    losses = rpn_losses(levels, targets, options.coverage) | {
        "class": mean(F.cross_entropy(logits, classes, reduction="none")),
        "box": errors.abs().sum() / max(len(logits), 1),
    }
    return losses, rois[torch.cat(for_masks)]


def mask_targets(rois: Rois, targets: Sequence[Targets], side: int) -> Tensor:
    """(M, 1, side, side): each object's mask in its proposal, by RoIAlign and then ≥ 0.5."""
    grids = rois.boxes.new_zeros(len(rois.boxes), 1, side, side)
    owners = torch.stack([rois.boxes[:, 0].long(), rois.objects], 1)
    for owner in owners.unique(dim=0):
        mask, rows = targets[int(owner[0])].masks[int(owner[1])], (owners == owner).all(1)
        # A blank ring, since RoIAlign repeats a map's last pixel.
        crop = F.pad(torch.from_numpy(mask.crop).to(grids), (1, 1, 1, 1))[None, None]
        boxes = rois.boxes[rows, 1:] - grids.new_tensor([mask.left - 1, mask.top - 1] * 2)
        grids[rows] = roi_align(crop, [boxes], side, aligned=True)
    return grids >= 0.5


def maskrcnn_losses(network: MaskRcnn, batch: Batch) -> dict[str, Tensor]:
    maps = network.pyramid(batch.pixels)
    losses, rois = detector_losses(network, maps, batch.targets)
    logits = network.fcn(pyramid_align(maps, rois.boxes, 14, network.options), rois.labels)
    truth = mask_targets(rois, batch.targets, logits.shape[-1])
    return losses | {"mask": mean(entropy(logits, truth))}
