"""`crisp`'s losses: the detector's, and the mask head's in windows around the detector's boxes."""

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import box_iou

from crispseg.inference.pipelines.crisp import STYLE
from crispseg.models.networks.crisp import Crisp
from crispseg.structures.windows import FEATURE_SIDES, OUTSIDE, WINDOW_SIDE, margins
from crispseg.training.batches import Batch, Targets
from crispseg.training.losses.mask_head import head_losses
from crispseg.training.losses.quality import quality_losses
from crispseg.training.losses.terms import mean
from crispseg.training.windows import crop

CLOSE = 0.6
"""A predicted box with a lower IoU is replaced by a noisy copy of the true one."""


def _prompts(predicted: Tensor, assigned: Tensor, target: Targets, most: int) -> tuple[Tensor, ...]:
    """Some objects' rows, and for each a box as wrong as the detector's now are."""
    rows = target.has_mask.nonzero()[:, 0]
    rows = rows[torch.randperm(len(rows))[:most]]
    true = target.boxes[rows]
    boxes = true + 0.05 * (true[:, 2:] - true[:, :2]).repeat(1, 2) * torch.randn_like(true)
    usable = (assigned == rows[:, None]) & (box_iou(true, predicted) >= CLOSE)
    found, places = (usable * (1 + torch.rand(usable.shape, device=true.device))).max(1)
    return rows, torch.where(found[:, None] > 0, predicted[places], boxes)


def _truth(target: Targets, row: int, window: Tensor) -> tuple[Tensor, Tensor]:
    """An object's share of each cell of a window, and its area beyond the window, in cells."""
    mask = target.masks[row]
    # A blank ring, since `crop` gives full weight to what it reads at a map's edge.
    ring = int((window[2:] - window[:2]).max() / WINDOW_SIDE) + 2
    pixels = F.pad(torch.from_numpy(mask.crop).to(window), [ring] * 4)[None, None]
    origin = window.new_tensor([mask.left - ring, mask.top - ring] * 2)
    shares = crop(pixels, (window - origin)[None, None], WINDOW_SIDE)
    cells = mask.area / ((window[2:] - window[:2]) / WINDOW_SIDE).prod()
    return shares, (cells - shares.sum()).clamp(min=0)[None]


def crisp_losses(network: Crisp, batch: Batch) -> dict[str, Tensor]:
    maps, levels = network.features(batch.pixels)
    guesses = network.detector(maps)
    losses, assigned = quality_losses(guesses, batch.targets)

    outside = guesses.points.new_tensor(OUTSIDE)
    colours = (batch.pixels - outside).permute(0, 3, 1, 2)
    asked, truth = [], []
    for image, target in enumerate(batch.targets):
        predicted = guesses.boxes[image].detach()
        rows, boxes = _prompts(predicted, assigned[image], target, network.options.mask_rois)
        if not len(rows):
            continue
        reach = margins(boxes[:, 2:] - boxes[:, :2])
        windows = boxes + torch.cat([-reach, reach], 1)
        crops = [
            crop(level[image, None], windows[None] / stride, side)
            for level, (stride, side) in zip(levels, FEATURE_SIDES.items(), strict=True)
        ]
        with torch.autocast(outside.device.type, enabled=False):
            pixels = crop(colours[image, None], windows[None], WINDOW_SIDE).permute(0, 2, 3, 1)
            truth += [_truth(target, *pair) for pair in zip(rows.tolist(), windows, strict=True)]
        asked.append((*crops, pixels + outside, boxes, windows))
    if not asked:  # Every weight must stay in the graph, so that all devices reduce alike.
        weights = (*network.neck.parameters(), *network.masker.parameters(), *levels)
        return losses | {"mask": 0 * torch.stack([x.sum() for x in weights]).sum()}
    *crops, pixels, boxes, windows = map(torch.cat, zip(*asked, strict=True))
    hints, style = torch.zeros_like(boxes[:, 0]).long(), torch.full_like(boxes[:, 0], STYLE)
    outputs = network.masker.head(crops, pixels, boxes, windows, hints, style)
    return losses | {"mask": mean(head_losses(*outputs, *map(torch.cat, zip(*truth, strict=True))))}
