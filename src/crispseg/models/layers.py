"""Building blocks that several networks share."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import fuse_conv_bn_eval

IMAGENET_MEAN = (123.675, 116.28, 103.53)
IMAGENET_STD = (58.395, 57.12, 57.375)


class Normalize(nn.Module):
    """(N, H, W, 3) RGB in 0..255, of any dtype, to (N, 3, H, W) with ImageNet's statistics."""

    mean: Tensor
    std: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(IMAGENET_MEAN).view(3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(IMAGENET_STD).view(3, 1, 1), persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        return (pixels.permute(0, 3, 1, 2).float() - self.mean) / self.std


class Foldable(nn.Module):
    """Here each batch norm is the only consumer of the convolution declared before it."""


class Conv(Foldable):
    """Convolution, batch norm and ReLU, with an optional shortcut added before the ReLU."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: int = 3,
        stride: int = 1,
        *,
        dilation: int = 1,
        relu: bool = True,
    ) -> None:
        super().__init__()
        # An even kernel with stride 2 keeps output cells centred on the pixels that they cover.
        padding = dilation * ((kernel - 1) // 2)
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, padding, dilation, bias=False)
        self.norm: nn.Module = nn.BatchNorm2d(outputs)
        self.relu = relu

    def forward(self, features: Tensor, shortcut: Tensor | None = None) -> Tensor:
        features = self.norm(self.conv(features))
        if shortcut is not None:
            features = features + shortcut
        return F.relu(features) if self.relu else features


class ChannelScale(nn.Module):
    """A factor for each channel of the last axis."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(channels))

    def forward(self, features: Tensor) -> Tensor:
        return features * self.weight


class Residual(nn.Module):
    """Two 3×3 convolutions around a shortcut."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = Conv(channels, channels)
        self.second = Conv(channels, channels)

    def forward(self, features: Tensor) -> Tensor:
        return self.second(self.first(features), features)


def double(maps: Tensor) -> Tensor:
    """Upsample (N, C, H, W) by two, bilinearly, with pixel centres at +0.5."""
    # Autocast would widen the result to float32, doubling the traffic of the largest maps.
    with torch.autocast(maps.device.type, enabled=False):
        return F.interpolate(maps, scale_factor=2.0, mode="bilinear", align_corners=False)


def corner_double(maps: Tensor) -> Tensor:
    """Upsample (N, C, H, W) by two, bilinearly, with the corner cells' centres kept in place."""
    return F.interpolate(maps, scale_factor=2.0, mode="bilinear", align_corners=True)


def aligned_upsample(maps: Tensor, factor: int) -> Tensor:
    """Upsample (N, C, H, W) so that output j reads position (j − ⌊f/2⌋) / f, clamped."""
    if factor == 1:
        return maps
    padded = F.pad(maps, (1, 1, 1, 1), mode="replicate")
    size = [factor * (side + 1) + 1 for side in maps.shape[2:]]
    lattice = F.interpolate(padded, size, mode="bilinear", align_corners=True)
    first, last = factor - factor // 2, -(factor // 2 + 1)
    return lattice[..., first:last, first:last]


def cell_centres(maps: Tensor, stride: int) -> Tensor:
    """(H·W, 2): x and y, in pixels, of the middle of each cell of (N, C, H, W), row by row."""
    down, across = (torch.arange(side, device=maps.device) for side in maps.shape[2:])
    y, x = torch.meshgrid(down, across, indexing="ij")
    return (torch.stack([x, y], -1).flatten(0, 1).float() + 0.5) * stride


class ClassLogits(nn.Module):
    """A 1×1 convolution to a logit for each class, of which only the object's own is computed."""

    def __init__(self, inputs: int, classes: int) -> None:
        super().__init__()
        # He-normal by fan-out, as for COCO's 80 classes: with a few it would be far too large.
        self.weight = nn.Parameter((2 / 80) ** 0.5 * torch.randn(classes, inputs))
        self.bias = nn.Parameter(torch.zeros(classes))

    def forward(self, features: Tensor, labels: Tensor) -> Tensor:
        """(M, C, H, W) features and (M,) labels to (M, 1, H, W) logits."""
        logits = self.weight[labels][:, None] @ features.flatten(2) + self.bias[labels, None, None]
        return logits.reshape(-1, 1, features.shape[2], features.shape[3]).float()


class Merge(nn.Module):
    """Join features to a finer map of twice their size, then convolve."""

    def __init__(self, coarse: int, fine: int, outputs: int, kernel: int = 1) -> None:
        super().__init__()
        self.narrow = Conv(coarse, outputs, 1, relu=False)
        self.lateral = Conv(fine, outputs, kernel)
        self.smooth = Conv(outputs, outputs)

    def forward(self, coarse: Tensor, fine: Tensor) -> Tensor:
        return self.smooth(self.lateral(fine, double(self.narrow(coarse))))


def find_foldable_norms(network: nn.Module) -> Iterator[tuple[nn.Conv2d, nn.BatchNorm2d]]:
    """Yield each convolution of a `Foldable` that has a batch norm in eval mode, with that norm."""
    roots = (module for module in network.modules() if isinstance(module, Foldable))
    for parent in (module for root in roots for module in root.modules()):
        for conv, norm in pairwise(parent.children()):
            if (
                isinstance(conv, nn.Conv2d)
                and isinstance(norm, nn.BatchNorm2d)
                and not norm.training
            ):
                yield conv, norm


def get_activation(norm: nn.BatchNorm2d) -> nn.Module:
    """What remains of a folded norm: timm's `BatchNormAct2d` includes an activation."""
    return getattr(norm, "act", nn.Identity())


def fold_norms(network: nn.Module) -> None:
    """Merge batch norms into their convolutions, for inference. This also shortens conversion."""
    names = {module: name for name, module in network.eval().named_modules()}
    for conv, norm in list(find_foldable_norms(network)):
        network.set_submodule(names[conv], fuse_conv_bn_eval(conv, norm))
        network.set_submodule(names[norm], get_activation(norm))
