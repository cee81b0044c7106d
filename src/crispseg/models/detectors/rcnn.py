"""Faster R-CNN (Ren et al. 2015), from torchvision's RPN head and box head."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torchvision.models.detection._utils import BoxCoder
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.rpn import RPNHead

from crispseg.models.layers import cell_centres

ANCHOR_CODER = BoxCoder((1.0, 1.0, 1.0, 1.0))
BOX_CODER = BoxCoder((10.0, 10.0, 5.0, 5.0))
ANCHOR_SIDES = (32, 64, 128, 256, 512)
RATIOS = (0.5, 1.0, 2.0)


@dataclass(frozen=True)
class Anchored:
    """One level's A anchors, and the predictions for them in N images."""

    anchors: Tensor
    """(A, 4)."""
    logits: Tensor
    """(N, A)."""
    deltas: Tensor
    """(N, A, 4)."""


class Rpn(nn.Module):
    """Scores and moves three anchors at each cell of P2 to P6.

    Without `exact`, anchors are rounded and spaced as in torchvision.
    """

    shapes: Tensor

    def __init__(self, channels: int, anchor_scale: float, exact: bool) -> None:
        super().__init__()
        self.head, self.exact = RPNHead(channels, len(RATIOS)), exact
        tall = torch.tensor(RATIOS).sqrt()
        shapes = torch.stack([-1 / tall, -tall, 1 / tall, tall], 1) / 2
        shapes = anchor_scale * torch.tensor(ANCHOR_SIDES).view(-1, 1, 1) * shapes
        self.register_buffer("shapes", shapes if exact else shapes.round(), persistent=False)

    def forward(self, maps: Sequence[Tensor]) -> list[Anchored]:
        levels = []
        for index, (logits, deltas) in enumerate(zip(*self.head(maps), strict=True)):
            x, y = (cell_centres(logits, 1) - 0.5).unbind(1)
            if self.exact:
                x, y = (4 << index) * x, (4 << index) * y
            else:  # P6's stride comes out under 64 when P5 has an odd side.
                x = x * (4 * maps[0].shape[3] // logits.shape[3])
                y = y * (4 * maps[0].shape[2] // logits.shape[2])
            anchors = torch.stack([x, y, x, y], 1)[:, None] + self.shapes[index]
            logits = logits.permute(0, 2, 3, 1).flatten(1).float()
            deltas = deltas.permute(0, 2, 3, 1).reshape(deltas.shape[0], -1, 4).float()
            levels.append(Anchored(anchors.flatten(0, 1), logits, deltas))
        return levels


class BoxHead(nn.Module):
    """(R, C, 7, 7) crops to (R, 1+K) logits and (R, 1+K, 4) deltas, with the background first."""

    def __init__(self, channels: int, width: int, classes: int) -> None:
        super().__init__()
        self.layers = TwoMLPHead(channels * 7 * 7, width)
        self.predictor = FastRCNNPredictor(width, 1 + classes)
        for layer, spread in ((self.predictor.cls_score, 0.01), (self.predictor.bbox_pred, 0.001)):
            nn.init.normal_(layer.weight, std=spread)
            nn.init.zeros_(layer.bias)

    def forward(self, crops: Tensor) -> tuple[Tensor, Tensor]:
        logits, deltas = self.predictor(self.layers(crops))
        return logits.float(), deltas.unflatten(1, (-1, 4)).float()
