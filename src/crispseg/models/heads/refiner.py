"""The boundary refiner. It reads only pixels and coarse logits, so it can follow any model."""

import torch
from torch import Tensor, nn

from crispseg.models.heads.fusion import Fusion
from crispseg.models.layers import Conv, Normalize, Residual


class Refiner(nn.Module):
    """Two fusion stages that correct the logits in small tiles along an outline."""

    def __init__(self, masks: int = 1) -> None:
        super().__init__()
        self.normalize = Normalize()
        self.inputs = nn.Identity()  # A name for the int8 range of the joined inputs.
        self.to_half = Conv(3 + masks, 16, 4, 2)
        self.to_quarter = Conv(16, 32, 3, 2)
        self.at_quarter: nn.Module = Residual(32)
        self.up_half = Fusion(32, 16, 16, dilations=(1, 3, 5))
        self.up_full = Fusion(16, 3 + masks, 8, dilations=(), kernel=3)
        self.correction = nn.Conv2d(8, masks, 1)
        nn.init.zeros_(self.correction.weight)

    def forward(self, pixels: Tensor, logits: Tensor, *others: Tensor) -> Tensor:
        """(T, S, S, 3) RGB in 0..255 and (T, S, S) logits to what should be added to the logits."""
        return 2 * self.outputs(pixels, logits, *others)[:, 0]

    def outputs(self, pixels: Tensor, logits: Tensor, *others: Tensor) -> Tensor:
        """A map for the logits, and one for each of the (T, 1, S, S) `others`."""
        colours = self.normalize(pixels)
        # An edge looks the same on a dark tile as on a bright one.
        colours = colours - colours.mean((2, 3), keepdim=True)
        full = self.inputs(torch.cat([colours, 2 * (logits[:, None] / 4).tanh(), *others], 1))
        half = self.to_half(full)
        quarter = self.at_quarter(self.to_quarter(half))
        return self.correction(self.up_full(self.up_half(quarter, half), full))


class _Overview(nn.Module):
    """Tell each cell what the whole tile holds: a mask that is rough here is rough there too."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.summary = nn.Sequential(
            nn.Linear(channels, channels), nn.ReLU(), nn.Linear(channels, channels)
        )
        for weight in self.summary[-1].parameters():
            nn.init.zeros_(weight)

    def forward(self, features: Tensor) -> Tensor:
        return (features + self.summary(features.mean((2, 3)))[..., None, None]).relu()


class GuidedRefiner(Refiner):
    """A refiner that also reads the user's mask, and decides cell by cell how far to trust it."""

    def __init__(self) -> None:
        super().__init__(masks=2)
        self.at_quarter = nn.Sequential(self.at_quarter, _Overview(32))

    def forward(self, pixels: Tensor, logits: Tensor, *others: Tensor) -> Tensor:
        """The one other input is (T, S, S): how much of each cell the mask covers, in 0..255."""
        given = others[0].float() / 127.5 - 1
        change, trust = self.outputs(pixels, logits, 2 * given[:, None]).unbind(1)
        return 2 * change + 4 * trust * given
