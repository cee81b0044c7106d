"""The papers' feature pyramid (Lin et al. 2017)."""

from collections.abc import Sequence

from torch import Tensor
from torchvision.ops import FeaturePyramidNetwork
from torchvision.ops.feature_pyramid_network import ExtraFPNBlock


class Fpn(FeaturePyramidNetwork):
    """torchvision's, on a list of maps, which are first multiplied by the backbone's `gain`."""

    def __init__(
        self, inputs: Sequence[int], channels: int, gain: float, extra: ExtraFPNBlock | None
    ) -> None:
        super().__init__(list(inputs), channels, extra)
        self.gain = gain

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        scaled = maps if self.gain == 1 else [self.gain * level for level in maps]
        return list(super().forward({str(i): level for i, level in enumerate(scaled)}).values())
