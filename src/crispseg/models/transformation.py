"""Chen et al.'s transformation network, read as Johnson et al.'s (2016) network for one style."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from crispseg.models.layers import Conv, Normalize, Residual, double

WIDTH, KERNELS, REACH = 8, 4, 12


class Transformation(nn.Module):
    """(N, H, W, 3) RGB in 0..255 to the same, blurred in the style that it has learned.

    Johnson's network paints pixels, which can move edges away from their labels. This one chooses,
    for each pixel, a blend of learned kernels that are symmetric about their middle.
    """

    squares: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(
            Normalize(),
            Conv(3, WIDTH, 9, 2),
            Conv(WIDTH, 2 * WIDTH, 3, 2),
            Conv(2 * WIDTH, 4 * WIDTH, 3, 2),
            *(Residual(4 * WIDTH) for _ in range(5)),
        )
        self.up, self.blend = Conv(4 * WIDTH, WIDTH), nn.Conv2d(WIDTH, KERNELS, 3, padding=1)
        # A kernel's logits are a bowl with its own size and shape, plus a coarse free part.
        self.sizes = nn.Parameter(torch.linspace(0, 1, KERNELS))
        self.shapes = nn.Parameter(torch.zeros(KERNELS, 2))
        self.free = nn.Parameter(torch.zeros(KERNELS, 1, 7, 7))
        offsets = torch.arange(-REACH, REACH + 1.0)
        y, x = torch.meshgrid(offsets, offsets, indexing="ij")
        squares = torch.stack([x * x + y * y, x * x - y * y, 2 * x * y])
        self.register_buffer("squares", squares, persistent=False)

    def kernels(self) -> Tensor:
        """(K, 2·REACH + 1, 2·REACH + 1), each of sum 1."""
        stretch = torch.column_stack([(1 + self.shapes.square().sum(1)).sqrt(), self.shapes])
        bowls = torch.einsum("k,kq,qhw->khw", (-2 * self.sizes).exp() / 2, stretch, self.squares)
        free = F.interpolate(self.free, bowls.shape[1:], mode="bilinear", align_corners=True)[:, 0]
        return ((free + free.flip(1, 2)) / 4 - bowls).flatten(1).softmax(1).view_as(bowls)

    def forward(self, pixels: Tensor) -> Tensor:
        logits = self.blend(self.up(double(self.body(pixels))))
        shares = F.interpolate(logits, pixels.shape[1:3], mode="bilinear").softmax(1)
        padded = F.pad(pixels.permute(0, 3, 1, 2).float(), [REACH] * 4, mode="replicate")
        size = [-(-side // 32) * 32 for side in padded.shape[2:]]  # A quick size to transform.
        waves = torch.fft.rfft2(padded, size)[:, :, None] * torch.fft.rfft2(self.kernels(), size)
        blurred = torch.fft.irfft2(waves, size)[..., 2 * REACH :, 2 * REACH :]
        blurred = blurred[..., : pixels.shape[1], : pixels.shape[2]]
        return (blurred * shares[:, None]).sum(2).permute(0, 2, 3, 1)
