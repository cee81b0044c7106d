"""A fusion stage after RefineMask's (Zhang et al. 2021), with pixels as the fine features."""

from collections.abc import Sequence

from torch import Tensor, nn

from crispseg.models.layers import Conv, Merge


class Fusion(nn.Module):
    """Gather context with parallel dilated convolutions, double the size and add finer detail."""

    def __init__(
        self, inputs: int, detail: int, outputs: int, dilations: Sequence[int], kernel: int = 1
    ) -> None:
        super().__init__()
        self.branches = nn.ModuleList(Conv(inputs, inputs, dilation=rate) for rate in dilations)
        self.merge = Merge(inputs, detail, outputs, kernel)

    def forward(self, features: Tensor, detail: Tensor) -> Tensor:
        """(K, inputs, S, S) and (K, detail, 2S, 2S) to (K, outputs, 2S, 2S)."""
        total = features
        for branch in self.branches:
            total = branch(features, total)  # Summing as a shortcut lets runtimes fuse it.
        return self.merge(total, detail)
