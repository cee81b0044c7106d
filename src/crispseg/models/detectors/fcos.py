"""FCOS (Tian et al. 2019): a class, a box and a centre-ness at every location of a pyramid."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from crispseg.models.layers import cell_centres

RARE = -math.log(99)
"""The logit of 0.01, at which outputs start so that the many negatives do not swamp the loss."""


@dataclass(frozen=True)
class Dense:
    """Predictions at the L locations of all levels, for N images and K classes."""

    class_logits: Tensor
    """(N, L, K)."""
    distances: Tensor
    """(N, L, 4), in pixels to the box's left, top, right and bottom."""
    centre_logits: Tensor
    """(N, L)."""
    theta: Tensor
    """(N, L, P), the controller's output."""
    points: Tensor
    """(L, 2), x and y in pixels."""
    strides: Tensor
    """(L,)."""

    @property
    def boxes(self) -> Tensor:
        before, after = self.distances[..., :2], self.distances[..., 2:]
        return torch.cat([self.points - before, self.points + after], -1)

    @property
    def scores(self) -> Tensor:
        return (self.class_logits.sigmoid() * self.centre_logits.sigmoid()[..., None]).sqrt()


def _tower(channels: int, depth: int) -> nn.Sequential:
    return nn.Sequential(
        *(
            layer
            for _ in range(depth)
            for layer in (
                nn.Conv2d(channels, channels, 3, padding=1),
                nn.GroupNorm(channels // 8, channels),
                nn.ReLU(inplace=True),
            )
        )
    )


class Fcos(nn.Module):
    """Two towers shared by all levels. The box tower also gives `controls` numbers a location."""

    def __init__(
        self, channels: int, depth: int, classes: int, controls: int, strides: Sequence[int]
    ) -> None:
        super().__init__()
        self.strides = strides
        self.class_tower, self.box_tower = _tower(channels, depth), _tower(channels, depth)
        self.classes = nn.Conv2d(channels, classes, 3, padding=1)
        self.box = nn.Conv2d(channels, 4 + 1, 3, padding=1)
        self.controller = nn.Conv2d(channels, controls, 3, padding=1) if controls else None
        self.scales = nn.Parameter(torch.ones(len(strides)))
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d) and layer.bias is not None:
                nn.init.normal_(layer.weight, std=0.01)
                nn.init.constant_(layer.bias, RARE if layer is self.classes else 0)

    def forward(self, maps: Sequence[Tensor]) -> Dense:
        levels = []
        for index, (level, stride) in enumerate(zip(maps, self.strides, strict=True)):
            features = self.box_tower(level)
            box, points = cells_of(self.box(features)), cell_centres(level, stride)
            levels.append(
                (
                    cells_of(self.classes(self.class_tower(level))),
                    stride * F.relu(self.scales[index] * box[..., :4]),
                    box[..., 4],
                    cells_of(self.controller(features)) if self.controller else box[..., :0],
                    points[None],
                    torch.full_like(points[None, :, 0], stride),
                )
            )
        *outputs, points, strides = (torch.cat(column, 1) for column in zip(*levels, strict=True))
        logits, distances, centre, theta = outputs
        return Dense(logits, distances, centre, theta, points[0], strides[0])


def cells_of(maps: Tensor) -> Tensor:
    return maps.permute(0, 2, 3, 1).flatten(1, 2).float()
