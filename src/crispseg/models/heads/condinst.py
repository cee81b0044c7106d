"""CondInst's masks (Tian et al. 2020): one map for the photo, and a tiny network an object."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from crispseg.models.detectors.fcos import RARE
from crispseg.models.heads.dynamic import DynamicConvs
from crispseg.models.layers import Conv, aligned_upsample, cell_centres


class MaskBranch(nn.Module):
    """P3 to P5, to F_mask: (N, outputs, H/8, W/8)."""

    def __init__(self, channels: int, width: int, depth: int, outputs: int) -> None:
        super().__init__()
        self.levels = nn.ModuleList(Conv(channels, width) for _ in range(3))
        self.blocks = nn.Sequential(*(Conv(width, width) for _ in range(depth)))
        self.features = nn.Conv2d(width, outputs, 1)

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        p3, p4, p5 = (block(level) for block, level in zip(self.levels, maps, strict=False))
        return self.features(self.blocks(p3 + aligned_upsample(p4, 2) + aligned_upsample(p5, 4)))


class SemanticHead(nn.Module):
    """P3 to (N, K, H/8, W/8) logits. It serves only the optional loss."""

    def __init__(self, channels: int, width: int, classes: int) -> None:
        super().__init__()
        self.blocks = nn.Sequential(Conv(channels, width), Conv(width, width))
        self.classes = nn.Conv2d(width, classes, 1)
        assert self.classes.bias is not None
        nn.init.constant_(self.classes.bias, RARE)

    def forward(self, p3: Tensor) -> Tensor:
        return self.classes(self.blocks(p3)).float()


def relative_coordinates(cells: Tensor, points: Tensor, strides: Tensor) -> Tensor:
    """(M, 2, L): (q − p) / 8s for (L, 2) cells p, and M objects at q on levels of stride s."""
    return (points[:, :, None] - cells.T) / (8 * strides[:, None, None])


class DynamicHead(nn.Module):
    def __init__(self, channels: int, width: int, depth: int, coordinates: str) -> None:
        super().__init__()
        self.coordinates = coordinates
        self.convs = DynamicConvs(channels + 2 * (coordinates != "none"), width, depth)

    def forward(self, features: Tensor, theta: Tensor, points: Tensor, strides: Tensor) -> Tensor:
        """Each object's (M, C, H, W) F_mask, θ, location and stride, to (M, 1, H, W) logits."""
        cells = cell_centres(features, 8)
        if self.coordinates != "none":
            if self.coordinates == "relative":
                places = relative_coordinates(cells, points, strides)
            else:
                grid = 2 * (cells - 4) / (cells[-1] - 4).clamp(min=1) - 1
                places = grid.T.expand(features.shape[0], -1, -1)
            places = places.reshape(-1, 2, features.shape[2], features.shape[3])
            features = torch.cat([places, features], 1)
        return self.convs(features, theta).float()
