"""CondInst's dynamic convolutions (Tian et al. 2020): a tiny network with weights per object."""

from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional as F


class DynamicConvs(nn.Module):
    """1×1 convolutions, ReLU between, whose weights arrive as one vector θ for each object.

    θ holds each layer's (outputs, inputs) matrix, row by row, and then each layer's bias.
    """

    def __init__(self, inputs: int, width: int = 8, depth: int = 3) -> None:
        super().__init__()
        self.layers = list(pairwise([inputs, *[width] * (depth - 1), 1]))
        self.sizes = [i * o for i, o in self.layers] + [o for _, o in self.layers]
        self.parameter_count = sum(self.sizes)

    def forward(self, features: Tensor, theta: Tensor) -> Tensor:
        """(K, inputs, H, W) features and (K, parameter_count) θ to (K, 1, H, W) logits."""
        parts = theta.split(self.sizes, 1)
        cells = features.flatten(2)
        for index, (inputs, outputs) in enumerate(self.layers):
            weight, bias = parts[index], parts[len(self.layers) + index]
            cells = F.relu(cells) if index else cells
            cells = weight.reshape(-1, outputs, inputs) @ cells + bias[..., None]
        return cells.reshape(-1, 1, features.shape[2], features.shape[3])
