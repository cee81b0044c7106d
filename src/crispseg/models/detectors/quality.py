"""A one-stage detector whose class scores are the IoU that it expects of each box (Li et al. 2020).

It has no norm layers, so a crop in training and a whole photo in prediction are treated alike.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from crispseg.models.detectors.fcos import RARE, cells_of
from crispseg.models.layers import cell_centres

STRIDES = (8, 16, 32, 64)


class Guesses(NamedTuple):
    """At the L locations of all levels, for N images and K classes."""

    logits: Tensor
    """(N, L, K)."""
    boxes: Tensor
    """(N, L, 4), xyxy in pixels."""
    points: Tensor
    """(L, 2), x and y in pixels."""
    strides: Tensor
    """(L,)."""


class _Block(nn.Conv2d):
    def __init__(self, channels: int, dilation: int = 1) -> None:
        super().__init__(channels, channels, 3, padding=dilation, dilation=dilation)

    def forward(self, features: Tensor) -> Tensor:
        return features + F.relu(super().forward(features))


class QualityDetector(nn.Module):
    """Reads maps at strides 8, 16 and 32. All levels share the layers that follow the pyramid."""

    def __init__(self, inputs: Sequence[int], channels: int, classes: int) -> None:
        super().__init__()
        self.laterals = nn.ModuleList(nn.Conv2d(width, channels, 1) for width in inputs)
        # Depth goes where it is cheap, which is also where large objects need a wide view.
        self.at32 = nn.Sequential(_Block(channels), _Block(channels, 2), _Block(channels))
        self.at16 = nn.Sequential(_Block(channels), _Block(channels, 2))
        self.to32, self.to64 = (nn.Conv2d(channels, channels, 3, 2, 1) for _ in range(2))
        self.trunk = nn.Sequential(_Block(channels), _Block(channels))
        self.class_tower, self.box_tower = _Block(channels), _Block(channels)
        self.classes, self.box = nn.Conv2d(channels, classes, 1), nn.Conv2d(channels, 4, 1)
        for layer, bias in ((self.classes, RARE), (self.box, 1.0)):
            nn.init.normal_(layer.weight, std=0.01)
            nn.init.constant_(layer.get_parameter("bias"), bias)

    def forward(self, maps: Sequence[Tensor]) -> Guesses:
        at8, at16, at32 = (lateral(x) for lateral, x in zip(self.laterals, maps, strict=True))
        at32 = self.at32(at32)
        at16 = self.at16(at16 + F.interpolate(at32, scale_factor=2.0))
        at8 = at8 + F.interpolate(at16, scale_factor=2.0)
        at32 = at32 + self.to32(at16)
        levels = []
        for level, stride in zip((at8, at16, at32, self.to64(at32)), STRIDES, strict=True):
            features, points = self.trunk(level), cell_centres(level, stride)[None]
            # Less half a cell, so that an object which lies between locations can be reached.
            reach = stride * (cells_of(self.box(self.box_tower(features))).clamp(max=5).exp() - 0.5)
            levels.append(
                (
                    cells_of(self.classes(self.class_tower(features))),
                    torch.cat([points - reach[..., :2], points + reach[..., 2:]], -1),
                    points,
                    torch.full_like(points[..., 0], stride),
                )
            )
        logits, boxes, points, strides = (torch.cat(x, 1) for x in zip(*levels, strict=True))
        return Guesses(logits, boxes, points[0], strides[0])
