"""The box-prompted mask head: one window around a box in, mask logits and their quality out."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from crispseg.models.heads.dynamic import DynamicConvs
from crispseg.models.heads.fusion import Fusion
from crispseg.models.layers import Conv, Merge, Normalize, Residual, double
from crispseg.models.neck import CHANNELS
from crispseg.structures.windows import HINTS, WINDOW_SIDE


class Context(nn.Module):
    """Self-attention over a window's cells, so that the parts of an occluded object can agree."""

    def __init__(self, channels: int, heads: int = 4) -> None:
        super().__init__()
        self.heads = heads
        self.project = Conv(channels, 3 * channels, 1, relu=False)
        self.gather = Conv(channels, channels, 1)
        self.expand = Conv(channels, 2 * channels, 1)
        self.reduce = Conv(2 * channels, channels, 1)

    def forward(self, features: Tensor) -> Tensor:
        cells = self.project(features).flatten(2).transpose(1, 2)
        q, k, v = cells.unflatten(2, (3 * self.heads, -1)).transpose(1, 2).chunk(3, 1)
        attended = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        features = self.gather(attended.transpose(1, 2).reshape_as(features), features)
        return self.reduce(self.expand(features), features)


def box_coordinates(boxes: Tensor, windows: Tensor, side: int) -> Tensor:
    """(K, 2, S, S) x and y of each window cell, relative to the box: ±1 on its edges."""
    shares = (torch.arange(side, device=boxes.device) + 0.5) / side
    points = windows[:, :2, None] + (windows[:, 2:] - windows[:, :2])[..., None] * shares
    centres, sides = (boxes[:, :2] + boxes[:, 2:]) / 2, (boxes[:, 2:] - boxes[:, :2]).clamp(min=1)
    x, y = (2 * (points - centres[..., None]) / sides[..., None]).unbind(1)
    return torch.stack([x[:, None].expand(-1, side, -1), y[..., None].expand(-1, -1, side)], 1)


class PromptedHead(nn.Module):
    """An hourglass over the window makes mask features and the weights of dynamic convolutions.

    These give coarse logits at 32×32, which one fusion stage takes to 64×64.
    """

    def __init__(self) -> None:
        super().__init__()
        fine, middle, deep = CHANNELS
        self.normalize = Normalize()
        self.stem = Conv(3, fine, 4, 2)
        self.place = nn.Conv2d(4, fine, 1)
        self.at32 = Conv(fine, fine)
        self.to16, self.at16 = Conv(fine, middle, 3, 2), Residual(middle)
        self.to8 = Conv(middle, deep, 3, 2)
        self.at8 = nn.Sequential(Context(deep), Residual(deep), Context(deep), Context(deep))
        self.up16 = Merge(deep, middle, middle)
        self.after16 = Residual(middle)
        self.up32 = Merge(middle, fine, fine)

        self.positions = nn.Parameter(0.1 * torch.randn(deep, 8, 8))
        self.hint = nn.Parameter(torch.zeros(HINTS, deep))
        self.shape = nn.Linear(3, deep)
        self.summary = nn.Sequential(nn.Linear(2 * deep, deep), nn.ReLU())

        self.mask_features = nn.Conv2d(fine, 8, 1)
        self.dynamic = DynamicConvs(8 + 2)
        self.controller = nn.Linear(deep, self.dynamic.parameter_count)
        self.with_mask = Conv(1, fine, 1)
        self.fusion = Fusion(fine, 3, 16, dilations=(3,), kernel=3)
        self.correction = nn.Conv2d(16, 1, 1)
        self.quality = nn.Sequential(nn.Linear(deep + 3, 64), nn.ReLU(), nn.Linear(64, 1))

        # Start the dynamic layers as one ordinary random network that all objects share.
        nn.init.normal_(self.controller.weight, std=0.01)
        nn.init.normal_(self.controller.bias, std=0.35)

    def forward(
        self,
        crops: Sequence[Tensor],
        pixels: Tensor,
        boxes: Tensor,
        windows: Tensor,
        hints: Tensor,
        style: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return (M, 1, 32, 32) coarse logits, (M, 1, 64, 64) logits and (M,) logits of IoU.

        crops: the neck's three maps in each window: (M, C, S, S), with S = 32, 16 and 8.
        pixels: (M, 64, 64, 3), each window's RGB in 0..255.
        boxes, windows: (M, 4) xyxy, in pixels of the backbone's input.
        hints: (M,) each object's COCO class from 1, or 0 where it is unknown.
        style: (M,) from 0, outlines as the teacher draws them, to 1, as COCO's polygons do.
        """
        fine, middle, deep = crops
        coordinates = box_coordinates(boxes, windows, WINDOW_SIDE // 2)
        inside = (8 * (1 - coordinates.abs())).clamp(-1, 1)
        sizes = ((windows[:, 2:] - windows[:, :2]) / WINDOW_SIDE).log()
        prompt = self.shape(torch.cat([sizes, 2 * style[:, None]], 1))
        prompt = prompt + F.embedding(hints, self.hint)
        pixels = self.normalize(pixels)

        at32 = self.at32(self.stem(pixels, fine + self.place(torch.cat([coordinates, inside], 1))))
        at16 = self.at16(self.to16(at32, middle))
        at8 = self.at8(self.to8(at16, deep + (self.positions + prompt[..., None, None]).to(deep)))
        features = self.up32(self.after16(self.up16(at8, at16)), at32)

        pooled = torch.cat([at8.mean((2, 3)), at8[..., 2:6, 2:6].mean((2, 3))], 1)
        summary = self.summary(pooled)
        mask_features = torch.cat([self.mask_features(features), coordinates.to(features)], 1)
        coarse = self.dynamic(mask_features, self.controller(summary))
        fused = self.fusion(self.with_mask(coarse.sigmoid(), features), pixels)
        logits = double(coarse) + self.correction(fused)

        # How much of the mask is in doubt says most about its IoU.
        probabilities = logits.detach().float().sigmoid().flatten(1)
        area = probabilities.mean(1, keepdim=True) + 1e-3
        doubt = (probabilities * (1 - probabilities)).mean(1, keepdim=True) / area
        clues = torch.cat([summary, area, 8 * doubt, (doubt + 1e-3).log()], 1)
        return coarse, logits, self.quality(clues)[:, 0]
