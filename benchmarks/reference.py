"""Reference implementations of the fast paths, as in the papers' code, for tests and timing."""

import math

import numpy as np
import torch
from torch.nn import functional as F
from torchvision.models.detection import maskrcnn_resnet50_fpn

from crispseg.models.layers import aligned_upsample, cell_centres
from crispseg.models.torchvision_checkpoint import PREFIXES
from crispseg.training.losses.rcnn import align, pyramid_align


def convert_to_tensors(maps):
    """The driver's (H, W, C) arrays as (1, C, H, W) tensors."""
    return [torch.tensor(x).reshape(1, *x.shape[-3:]).permute(0, 3, 1, 2) for x in maps]


def condinst_masks(network, frame, features, theta, points, strides):
    """Grouped convolutions, and every mask upsampled over the whole frame."""
    count, (height, width) = len(theta), features.shape[2:]
    offsets = (points[:, None] - cell_centres(features, 8)) / (8 * strides[:, None, None])
    offsets = offsets.permute(0, 2, 1).reshape(count, 2, height, width)
    cells = torch.cat([offsets, features.repeat(count, 1, 1, 1)], 1).view(1, -1, height, width)
    layers, parts = network.head.convs.layers, theta.split(network.head.convs.sizes, 1)
    for index, (inputs, _) in enumerate(layers):
        weight, bias = parts[index].reshape(-1, inputs, 1, 1), parts[len(layers) + index].flatten()
        cells = F.conv2d(cells.relu() if index else cells, weight, bias, groups=count)
    factor = network.options.upsampling
    probabilities = aligned_upsample(cells.view(count, 1, height, width), factor).sigmoid()
    whole = aligned_upsample(probabilities, 8 // factor)[..., : frame.size[0], : frame.size[1]]
    return (F.interpolate(whole, frame.photo.size, mode="bilinear")[:, 0] > 0.5).numpy()


def paste(grid, box, size):
    """An (S, S) grid on the pixels that `box` touches, with those pixels as slices."""
    x0, y0, x1, y1 = box
    rows = slice(max(math.floor(y0), 0), min(math.ceil(y1), size[0]))
    columns = slice(max(math.floor(x0), 0), min(math.ceil(x1), size[1]))
    y = (torch.arange(rows.start, rows.stop) + 0.5 - y0) / (y1 - y0)
    x = (torch.arange(columns.start, columns.stop) + 0.5 - x0) / (x1 - x0)
    points = 2 * torch.stack(torch.meshgrid(x, y, indexing="xy"), -1) - 1
    crop = F.grid_sample(grid[None, None], points[None].float(), align_corners=False)
    return crop[0, 0], (rows, columns)


def _pasted_masks(grids, frame, boxes, decide):
    masks = np.zeros((len(boxes), *frame.photo.size), bool)
    for mask, grid, box in zip(masks, grids, frame.on_photo(boxes.numpy()).tolist(), strict=True):
        probabilities, window = paste(grid, box, frame.photo.size)
        mask[window] = decide(probabilities, window).numpy()
    return masks


def refinemask_masks(network, frame, maps, boxes, labels):
    """The semantic head over the whole frame, and every stage over every cell."""
    rois, (_, details) = F.pad(boxes, (1, 0)), network.semantic(maps[0])
    fine = [align(x, rois, 14 << k, 4, network.options) for k, x in enumerate(details)]
    stages = network.head(pyramid_align(maps, rois, 14, network.options), labels, fine)
    grids = network.merged(stages)[-1][:, 0].sigmoid()
    return _pasted_masks(grids, frame, boxes, lambda probabilities, _: probabilities >= 0.5)


def convcrf(crf, logits, colours):
    """(H, W) logits and (3, H, W) colours, with each pixel's window gathered by `unfold`."""
    height, width = logits.shape

    def pooled(maps):
        pooling = crf.pooling
        return F.avg_pool2d(maps[None], pooling, ceil_mode=True) if pooling > 1 else maps[None]

    def windows(maps):
        gathered = F.unfold(maps, crf.window, padding=crf.window // 2)
        return gathered.view(maps.shape[1], crf.window**2, *maps.shape[2:])

    colours = pooled(colours)
    steps = crf.pooling * (torch.arange(crf.window) - crf.window // 2)
    apart = (steps[:, None] ** 2 + steps**2).view(-1, 1, 1)
    unlike = (windows(colours) - colours[0, :, None]).square().sum(0) / (2 * crf.colour_scale**2)
    if crf.position_scale:
        unlike = unlike + apart / (2 * crf.position_scale**2)
    kernel = crf.smooth_weight * (-apart / (2 * crf.smooth_scale**2)).exp()
    kernel = kernel + crf.colour_weight * (-unlike).exp()
    beliefs = logits
    for step in range(crf.iterations):
        votes = beliefs if step == 0 and crf.start == "reference" else (beliefs / 2).tanh()
        message = (kernel * windows(pooled(votes[None]))[0]).sum(0)
        if crf.pooling > 1:
            message = F.interpolate(message[None, None], scale_factor=crf.pooling, mode="bilinear")
            message = message[0, 0, :height, :width]
        beliefs = (1 - crf.omega) * logits + crf.omega * message
    return beliefs


def crf_masks(network, crf, frame, maps, boxes, labels):
    crops = pyramid_align(maps, F.pad(boxes, (1, 0)), 14, network.options)

    def decide(probabilities, window):
        colours = torch.tensor(frame.photo[0][window]).permute(2, 0, 1).float().contiguous()
        return convcrf(crf, probabilities.logit(1e-6), colours) >= 0

    return _pasted_masks(network.fcn(crops, labels)[:, 0].sigmoid(), frame, boxes, decide)


def torchvision_twin(network):
    """torchvision's Mask R-CNN with the weights of our paper-sized `maskrcnn`."""
    twin = maskrcnn_resnet50_fpn(
        weights=None, weights_backbone=None, num_classes=1 + network.classes
    )
    state = twin.state_dict()
    for key, value in network.state_dict().items():
        theirs, ours = next((x for x in PREFIXES.items() if key.startswith(x[1])), ("", ""))
        target = state[theirs + key.removeprefix(ours)]
        target = target[1:] if key.startswith("fcn.classes.") else target
        target.copy_(value.reshape(target.shape))
    return twin.eval()
