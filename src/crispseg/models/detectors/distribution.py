"""A one-stage detector: a path aggregation network, and GFL's box distributions (Li et al.)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from crispseg.models.heads.prompted import Context
from crispseg.models.layers import Conv, Merge, Residual, cell_centres

STRIDES = (8, 16, 32)
BIN_COUNT = 16
"""Each box edge is a distribution over 0 to 15 strides from its anchor point."""


class PathAggregation(nn.Module):
    """A top-down and a bottom-up pass (Liu et al. 2018) over feature maps at `STRIDES`."""

    def __init__(self, input_channels: Sequence[int], width: int) -> None:
        super().__init__()
        self.top = nn.Sequential(Conv(input_channels[2], 256, 1), Conv(256, 256), Context(256))
        self.up16, self.at16 = Merge(256, input_channels[1], width), Residual(width)
        self.up8 = Merge(width, input_channels[0], width)
        self.down16, self.out16 = Conv(width, width, 3, 2), Conv(width, width)
        self.lateral32 = Conv(256, width, 1, relu=False)
        self.down32, self.out32 = Conv(width, width, 3, 2), Conv(width, width)

    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        at32 = self.top(features[2])
        at16 = self.at16(self.up16(at32, features[1]))
        at8 = self.up8(at16, features[0])
        at16 = self.out16(self.down16(at8, at16))
        return [at8, at16, self.out32(self.down32(at16, self.lateral32(at32)))]


class DistributionHead(nn.Module):
    """Pyramid levels to (N, L, K) class logits and (N, L, 4, BIN_COUNT) distance logits."""

    def __init__(self, width: int, class_count: int) -> None:
        super().__init__()
        self.classes, self.distances = nn.ModuleList(), nn.ModuleList()
        for stride in STRIDES:
            classes, distances = nn.Conv2d(width, class_count, 1), nn.Conv2d(64, 4 * BIN_COUNT, 1)
            # The prior is five objects in 384×384 pixels, with boxes of a few strides.
            prior = math.log(5 / class_count / (384 / stride) ** 2)
            nn.init.constant_(classes.get_parameter("bias"), prior)
            distances.bias = nn.Parameter(-0.3 * torch.arange(float(BIN_COUNT)).repeat(4))
            self.classes.append(nn.Sequential(Conv(width, width), classes))
            self.distances.append(nn.Sequential(Conv(width, 64), Conv(64, 64), distances))

    def forward(self, levels: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        def run_towers(towers: nn.ModuleList) -> Tensor:
            pairs = zip(towers, levels, strict=True)
            return torch.cat([tower(x).flatten(2).transpose(1, 2) for tower, x in pairs], 1)

        return run_towers(self.classes), run_towers(self.distances).unflatten(2, (4, BIN_COUNT))


def build_anchors(levels: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the (L, 2) x and y of every location, in pixels, and their (L, 1) strides."""
    points = [cell_centres(level, stride) for level, stride in zip(levels, STRIDES, strict=True)]
    strides = [torch.full_like(x[:, :1], stride) for x, stride in zip(points, STRIDES, strict=True)]
    return torch.cat(points), torch.cat(strides)


def decode_boxes(distance_logits: Tensor, points: Tensor, strides: Tensor) -> Tensor:
    """Return (..., L, 4) xyxy boxes in pixels, at each distribution's expected value."""
    bins = torch.arange(BIN_COUNT, device=points.device)
    distances = (distance_logits.float().softmax(-1) * bins).sum(-1) * strides
    return torch.cat([points - distances[..., :2], points + distances[..., 2:]], -1)
