"""What every trainable network has: a backbone, and methods that prediction calls as graphs."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from crispseg.models.backbones.pretrained import make_backbone
from crispseg.models.graphs import Input

PHOTO: Input = ((1, -1, -1, 3), torch.uint8)


def floats(*shape: int) -> Input:
    return shape, torch.float32


def to_maps(arrays: Tensor) -> Tensor:
    """The driver's (N, H, W, C) to PyTorch's (N, C, H, W)."""
    return arrays.permute(0, 3, 1, 2)


def to_arrays(maps: Tensor) -> Tensor:
    # In three dimensions, where OpenVINO has a fast transpose for maps of any size.
    return maps.flatten(2).transpose(1, 2).reshape(-1, *maps.shape[2:], maps.shape[1])


class Network(nn.Module):
    class_layers: ClassVar[tuple[str, ...]]
    """Patterns of the weights that have rows for each class, after any for the background."""

    def __init__(self, options: Any, classes: int, pretrained: bool) -> None:
        super().__init__()
        self.options, self.classes = options, classes
        self.backbone = make_backbone(options.backbone, pretrained)
        self.pretrained_parts: tuple[str, ...] = ("backbone",)
        """These learn slowly, and keep their batch norms' statistics."""

    def graphs(self) -> dict[str, tuple[Input, ...]]:
        """The inputs of each graph. The method `name_graph` computes the graph `name`."""
        raise NotImplementedError

    def graph(self, name: str) -> nn.Module:
        return _Method(self, f"{name}_graph")


class _Method(nn.Module):
    def __init__(self, network: nn.Module, name: str) -> None:
        super().__init__()
        self.network, self.name = network, name

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return getattr(self.network, self.name)(*inputs)
