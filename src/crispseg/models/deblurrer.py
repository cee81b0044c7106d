"""A network that designs a photo's own Wiener filter from its spectrum."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from crispseg.models.layers import Conv, Residual
from crispseg.structures.windows import SPECTRUM_SIDE

WIDTH, CELL = 32, 4


def _ripples(values: Tensor) -> Tensor:
    rows = F.avg_pool2d(values, (1, 9), 1, (0, 4), count_include_pad=False)
    return values - F.avg_pool2d(rows, (9, 1), 1, (4, 0), count_include_pad=False)


class Deblurrer(nn.Module):
    """Each frequency's gain is a blend: of a streak's inverse, a disc's, and a smooth curve.

    The network sets their shares and the noise levels, so it can trust a bent streak's first lobes
    alone, and leave a sharp photo as it is.
    """

    frequency: Tensor

    def __init__(self) -> None:
        super().__init__()
        cycles = torch.arange(SPECTRUM_SIDE) / SPECTRUM_SIDE - 0.5
        frequency = torch.hypot(cycles[:, None], cycles)[None, None]
        self.register_buffer("frequency", frequency, persistent=False)
        self.stem = Conv(9, WIDTH, CELL, CELL)
        self.stem.conv.padding = (0, 0)
        self.blocks = nn.ModuleList(Residual(WIDTH) for _ in range(2))
        self.contexts = nn.ModuleList(
            nn.Sequential(
                Conv(WIDTH, WIDTH, 4, 4),
                nn.Flatten(),
                nn.Linear(WIDTH * (SPECTRUM_SIDE // CELL // 4) ** 2, WIDTH),
                nn.ReLU(),
                nn.Linear(WIDTH, WIDTH),
            )
            for _ in range(2)
        )
        self.knobs = nn.Conv2d(WIDTH, 6, 1)
        self.severity = nn.Linear(WIDTH, 1)

    def forward(self, evidence: Tensor) -> tuple[Tensor, Tensor]:
        """(N, 3, S, S) evidence to (N, S, S) gains, and (N,) shares of detail lost."""
        spectrum, blurs = evidence[:, :1], evidence[:, 1:]
        whitened = (spectrum + 2.4 * (self.frequency + 0.01).log()) / 3
        ripples, expected = _ripples(whitened), _ripples((blurs.square() + 1e-3).log()) / 2
        place = 4 * self.frequency.expand_as(spectrum)
        parts = [whitened, spectrum / 5, ripples, place, blurs.abs().sqrt(), 4 * ripples * expected]
        features = self.stem(torch.cat([*parts, 4 * ripples.square()], 1))
        for block, context in zip(self.blocks, self.contexts, strict=True):
            features = block(features + context(features)[..., None, None])
        knobs = F.interpolate(self.knobs(features), scale_factor=float(CELL), mode="bilinear")
        shares, noise, smooth = knobs[:, :3].softmax(1), (knobs[:, 3:5] - 4).exp(), knobs[:, 5:]
        inverses = blurs * (1 + noise) / (blurs.square() + noise)
        gains = (shares * torch.cat([inverses, (4 * self.frequency * smooth).exp()], 1)).sum(1)
        return gains, self.severity(features.mean((2, 3)))[:, 0].sigmoid()
