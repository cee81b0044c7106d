"""Fitting the transformation network to a style, by Johnson et al.'s perceptual losses."""

import time
from collections.abc import Iterable, Sequence
from itertools import count

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from crispseg.inference.pyramid import Pyramid
from crispseg.media.kernels import blurred, random_kernel
from crispseg.models.backbones.pretrained import make_backbone
from crispseg.models.transformation import Transformation
from crispseg.options import SHIPPED_BACKBONE, Options

Pixels = NDArray[np.uint8]
PHOTOS = 48
"""The most of each kind that are read."""
STEPS, BATCH, CROP, STYLE_BATCHES = 80, 8, 96, 24
CONTENT_WEIGHT = 0.003
BLUR_RADIUS = 7
"""Of the largest random kernel, in pixels of a network's input."""


def as_seen(photos: Iterable[Pixels], options: Options) -> list[Pixels]:
    """At the size at which a network with these options sees them, and at least a crop's."""
    resized = []
    for photo in map(Pyramid, photos):
        height, width = (max(round(s * options.scale_for(photo.size)), CROP) for s in photo.size)
        resized.append(photo.resized((height, width)))
    return resized


def blurred_copies(photos: Sequence[Pixels], seed: int) -> list[Pixels]:
    """A style for those who have no blurred photos."""
    random = np.random.default_rng(seed)
    return [blurred(photo, random_kernel(random, BLUR_RADIUS)) for photo in photos]


def _crops(photos: Sequence[Pixels], random: np.random.Generator) -> Tensor:
    crops = []
    for photo in (photos[row] for row in random.integers(len(photos), size=BATCH)):
        top, left = random.integers(np.subtract(photo.shape[:2], CROP - 1))
        crops.append(photo[top : top + CROP, left : left + CROP])
    return torch.from_numpy(np.stack(crops))


def _gram(maps: Tensor) -> Tensor:
    """Of how neighbouring cells differ, which blur changes and a scene's colours do not."""
    steps = torch.cat([maps.diff(dim=axis).flatten(2) for axis in (2, 3)], 2)
    steps = steps / (steps.square().mean((1, 2), keepdim=True) + 0.01) ** 0.25
    return (steps @ steps.mT).mean(0) / steps.shape[2]


@torch.enable_grad()
def fit_transformation(
    photos: Sequence[Pixels], styles: Sequence[Pixels], seed: int, seconds: float = float("inf")
) -> Transformation:
    """Return a frozen network that makes `photos` look like `styles`, in at most `seconds`."""
    began, random = time.monotonic(), np.random.default_rng(seed)
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        network = Transformation()
        backbone = make_backbone(SHIPPED_BACKBONE, pretrained=True).eval().requires_grad_(False)

    def perceive(pixels: Tensor) -> list[Tensor]:
        return backbone(pixels)[:2]

    grams = [[*map(_gram, perceive(_crops(styles, random)))] for _ in range(STYLE_BATCHES)]
    wanted = [torch.stack(level).mean(0) for level in zip(*grams, strict=True)]
    kernels = [network.sizes, network.shapes, network.free]
    layers = [weight for name, weight in network.named_parameters() if "." in name]
    optimizer = torch.optim.Adam([{"params": kernels}, {"params": layers}], betas=(0.8, 0.95))
    for step in count():
        left = 1 - max(step / STEPS, (time.monotonic() - began) / seconds)
        if left <= 0:
            break
        for group, rate in zip(optimizer.param_groups, (0.06, 1e-3), strict=True):
            group["lr"] = rate * left
        # Two halves' errors are multiplied: a square would also punish crops for being unalike.
        sharp = _crops(photos, random)
        made, content = perceive(network(sharp)), perceive(sharp)[-1]
        loss = CONTENT_WEIGHT * F.mse_loss(made[-1], content) / content.var()
        for maps, target in zip(made, wanted, strict=True):
            first, second = (_gram(half) - target for half in maps.chunk(2))
            loss = loss + (first * second).sum() / target.square().sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return network.eval().requires_grad_(False)
