"""RefineMask's losses: whole masks at the first two sizes, and only outlines at the others."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import roi_align

from crispseg.models.heads.refinemask import boundary, finer_band
from crispseg.models.networks.rcnn import RefineMask
from crispseg.training.batches import Batch, Targets
from crispseg.training.losses.rcnn import detector_losses, mask_targets, pyramid_align
from crispseg.training.losses.terms import entropy, mean

STAGE_WEIGHTS = (0.25, 0.5, 0.75, 1.0)


def refinemask_losses(network: RefineMask, batch: Batch) -> dict[str, Tensor]:
    maps = network.pyramid(batch.pixels)
    losses, rois = detector_losses(network, maps, batch.targets)
    logit, details = network.semantic(maps[0])
    fine = [
        roi_align(level.float(), rois.boxes, 14 << stage, 1 / 4, aligned=True)
        for stage, level in enumerate(details)
    ]
    stages = network.head(pyramid_align(maps, rois.boxes, 14, network.options), rois.labels, fine)
    truth = [mask_targets(rois, batch.targets, logits.shape[-1]) for logits in stages]
    return losses | {
        "class": 2 * losses["class"],
        "box": 2 * losses["box"],
        "mask": stage_losses(network, stages, truth),
        "semantic": semantic_loss(logit, batch.targets),
    }


def stage_losses(network: RefineMask, stages: Sequence[Tensor], truth: Sequence[Tensor]) -> Tensor:
    options, merged, terms = network.options, network.merged([z.detach() for z in stages]), []
    for k, weight in enumerate(STAGE_WEIGHTS[: len(stages)]):
        region = None
        if k >= 2 and options.boundary_refinement:
            found, true = (
                boundary(masks, options.train_band, options.two_sided)
                for masks in (merged[k - 1] >= 0, truth[k - 1])
            )
            region = finer_band(found.maximum(true))
        terms.append(weight * mean(entropy(stages[k], truth[k]), region))
    return torch.stack(terms).sum()


def semantic_loss(logit: Tensor, targets: Sequence[Targets]) -> Tensor:
    """Cross-entropy of the (N, 1, H/4, W/4) logit e with the union of all masks."""
    union = torch.zeros(len(targets), 1, *targets[0].ignored.shape, dtype=torch.bool)
    for canvas, target in zip(union.numpy(), targets, strict=True):
        for mask in target.masks:
            canvas[0][mask.window] |= mask.crop
    wanted = F.interpolate(union.to(logit), logit.shape[2:], mode="bilinear") >= 0.5
    unknown = torch.stack([target.unknown()[None, 2::4, 2::4] for target in targets])
    return mean(entropy(logit, wanted), wanted | ~unknown)
