"""RefineMask's mask head (Zhang et al. 2021), as the authors' released code has it."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from crispseg.models.layers import ClassLogits, corner_double, double


def _conv(inputs: int, outputs: int, kernel: int = 1, dilation: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, kernel, padding=dilation * (kernel // 2), dilation=dilation)
    assert conv.bias is not None
    nn.init.kaiming_normal_(conv.weight, mode="fan_out")
    nn.init.zeros_(conv.bias)
    return nn.Sequential(conv, nn.ReLU(inplace=True))


def _stack(*widths: int) -> nn.Sequential:
    return nn.Sequential(*(_conv(inputs, outputs, 3) for inputs, outputs in pairwise(widths)))


def boundary(masks: Tensor, width: int, two_sided: bool = True) -> Tensor:
    """B_w of (M, 1, S, S) masks: 1 where over a tenth of the window differs from its centre."""
    side, inside = 2 * width + 1, masks.float()
    with torch.autocast(masks.device.type, enabled=False):
        filled = F.conv2d(inside, inside.new_ones(1, 1, side, side), padding=width)
    differing = inside * (side**2 - filled) + (1 - inside) * filled * float(two_sided)
    return (differing > 0.1 * side**2).float()


def finer_band(band: Tensor) -> Tensor:
    return corner_double(band) >= 0.5


def merge(coarse: Tensor, band: Tensor, fine: Tensor) -> Tensor:
    """Y_k: the finer stage's logits in the coarser one's band, and the coarser one's elsewhere."""
    return torch.where(finer_band(band), fine, corner_double(coarse))


class SemanticHead(nn.Module):
    """P2 to the logit e, and for each stage its view of E with σ(e) as a last channel."""

    def __init__(self, channels: int, width: int, stage_widths: Sequence[int]) -> None:
        super().__init__()
        self.convs = _stack(channels, *[width] * 4)
        self.logit = nn.Conv2d(width, 1, 1)
        self.views = nn.ModuleList(_conv(width, outputs) for outputs in stage_widths)

    def forward(self, p2: Tensor) -> tuple[Tensor, list[Tensor]]:
        features = self.convs(p2)
        logit = self.logit(features)
        return logit.float(), [torch.cat([v(features), logit.sigmoid()], 1) for v in self.views]


class SemanticFusion(nn.Module):
    """The SFM: X_k of (M, C, S, S) to X_{k+1} of (M, C/2, 2S, 2S)."""

    def __init__(self, channels: int, dilations: Sequence[int]) -> None:
        super().__init__()
        self.semantic = _conv(channels, channels)
        self.join = _conv(2 * channels + 2, channels)
        self.branches = nn.ModuleList(_conv(channels, channels, 3, rate) for rate in dilations)
        self.gather = _conv(channels, channels)
        self.narrow = _conv(channels, channels // 2 - 2)

    def forward(self, features: Tensor, logits: Tensor, semantic: Tensor) -> Tensor:
        """`semantic` is the stage's (M, C+1, S, S) crop of the semantic head's output."""
        masks = torch.cat([logits.sigmoid(), semantic[:, -1:]], 1).to(features.dtype)
        joined = self.join(torch.cat([features, self.semantic(semantic[:, :-1]), masks], 1))
        first, *others = (branch(joined) for branch in self.branches)
        fused = self.narrow(self.gather(sum(others, first)))
        return torch.cat([double(fused), corner_double(masks)], 1)


class InstanceHead(nn.Module):
    """(M, C, 14, 14) crops to the logits Z_0 to Z_stages, each twice as fine as the last."""

    def __init__(
        self,
        channels: int,
        widths: Sequence[int],
        dilations: Sequence[int],
        classes: int,
        agnostic_last: bool,
    ) -> None:
        super().__init__()
        self.convs = _stack(channels, widths[0], widths[0])
        self.fusions = nn.ModuleList(SemanticFusion(width, dilations) for width in widths[:-1])
        self.classes = nn.ModuleList(ClassLogits(width, classes) for width in widths[:-1])
        self.last = ClassLogits(widths[-1], 1 if agnostic_last else classes)

    def forward(self, crops: Tensor, labels: Tensor, semantic: Sequence[Tensor]) -> list[Tensor]:
        features, stages = self.convs(crops), []
        for predict, fusion, fine in zip(self.classes, self.fusions, semantic, strict=True):
            stages.append(predict(features, labels))
            features = fusion(features, stages[-1], fine)
        return [*stages, self.last(features, labels.clamp(max=len(self.last.weight) - 1))]
