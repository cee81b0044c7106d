"""DINOv2-S (Oquab et al. 2023) with 16-pixel patches, and a convolutional stem for fine detail."""

from functools import partial
from typing import Any, cast

import torch
from timm.models.vision_transformer import Attention, Block
from torch import Tensor, nn
from torch.nn import functional as F

from crispseg.models.layers import ChannelScale, Conv, Normalize

WIDTH, DEPTH, HEAD_COUNT, PATCH_SIZE = 384, 12, 6, 16
OUTPUT_BLOCKS = (2, 5, 8, 11)
TABLE_SIZE = 37
"""DINOv2's position embedding has this many rows and columns."""
TABLE_EXTENT = 40
"""The patches that the table spans. A shorter side reads a crop of it, so that neighboring patches
are the same distance apart at every input size. A longer side stretches it."""


class SplitAttention(nn.Module):
    """timm's attention with three projections, since runtimes copy each slice of a joint one."""

    def __init__(self, source: Attention) -> None:
        super().__init__()
        self.query, self.key, self.value = layers = [nn.Linear(WIDTH, WIDTH) for _ in range(3)]
        for index, layer in enumerate(layers):
            state = {key: x.chunk(3)[index] for key, x in source.qkv.state_dict().items()}
            layer.load_state_dict(state)
        self.proj = source.proj

    def forward(self, tokens: Tensor, **_: object) -> Tensor:
        query, key, value = (
            layer(tokens).unflatten(2, (HEAD_COUNT, -1)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        attended = F.scaled_dot_product_attention(query, key, value)
        return self.proj(attended.transpose(1, 2).flatten(2))


class VisionTransformer(nn.Module):
    """(N, H, W, 3) RGB in 0..255 to feature maps at strides 4, 8, 16 and 32."""

    channels = (32, 128, WIDTH * len(OUTPUT_BLOCKS), 256)

    def __init__(self) -> None:
        super().__init__()
        layer_norm: Any = partial(nn.LayerNorm, eps=1e-6)  # timm annotates a class, but calls it.
        self.normalize = Normalize()
        self.patch_embedding = nn.Conv2d(3, WIDTH, PATCH_SIZE, PATCH_SIZE)
        self.position_embedding = nn.Parameter(torch.zeros(TABLE_SIZE, TABLE_SIZE, WIDTH))
        self.class_token = nn.Parameter(torch.zeros(1, 1, WIDTH))
        self.blocks = nn.ModuleList(
            Block(WIDTH, HEAD_COUNT, qkv_bias=True, init_values=1.0, norm_layer=layer_norm)
            for _ in range(DEPTH)
        )
        self.norm = layer_norm(WIDTH)
        self.stem4 = nn.Sequential(Conv(3, 16, 4, 2), Conv(16, 32, 3, 2))
        self.stem8 = Conv(32, 64, 3, 2)
        self.project = Conv(self.channels[2], 256, 1)
        self.to32 = Conv(256, 256, 3, 2)

    @torch.no_grad()
    def convert_for_inference(self) -> None:
        """Fold LayerScale, split attention, and add layers that equalize GELU's output for int8."""
        for block in cast("list[Any]", self.blocks):
            for linear, scale in (block.attn.proj, block.ls1), (block.mlp.fc2, block.ls2):
                gamma = scale.get_parameter("gamma")
                linear.weight.mul_(gamma[:, None])
                linear.bias.mul_(gamma)
            block.ls1, block.ls2 = nn.Identity(), nn.Identity()
            block.attn = SplitAttention(block.attn)
            block.mlp.norm = ChannelScale(block.mlp.fc2.in_features)

    def _compute_interpolation_weights(self, patch_count: int) -> Tensor:
        """Return (patch_count, TABLE_SIZE) linear weights. Training moves the crop at random."""
        device = self.position_embedding.device
        centers = torch.arange(patch_count, device=device) + 0.5
        length = centers.amax(0) + 0.5
        extent = length.clamp(min=TABLE_EXTENT)
        offset = (extent - length) * (torch.rand((), device=device) if self.training else 0.5)
        source = ((centers + offset) * TABLE_SIZE / extent - 0.5).clamp(0, TABLE_SIZE - 1)
        return (1 - (source[:, None] - torch.arange(TABLE_SIZE, device=device)).abs()).clamp(min=0)

    def embed_patches(self, images: Tensor) -> Tensor:
        """Return (N, 1 + patches, WIDTH) tokens for normalized (N, 3, H, W) images."""
        patches = self.patch_embedding(images)
        y_weights, x_weights = map(self._compute_interpolation_weights, patches.shape[2:])
        rows = (y_weights @ self.position_embedding.flatten(1)).unflatten(1, (-1, WIDTH))
        tokens = patches.flatten(2).transpose(1, 2) + (x_weights @ rows).flatten(0, 1)
        return torch.cat([self.class_token.expand(tokens.shape[0], -1, -1), tokens.float()], 1)

    def build_pyramid(self, images: Tensor, outputs: list[Tensor]) -> list[Tensor]:
        tokens = torch.cat([self.norm(output[:, 1:]) for output in outputs], 2)
        at4 = self.stem4(images)
        at16 = (
            tokens.to(at4.dtype).transpose(1, 2).unflatten(2, (images.shape[2] // PATCH_SIZE, -1))
        )
        projected = self.project(at16)
        at8 = torch.cat([F.pixel_shuffle(projected, 2), self.stem8(at4)], 1)
        return [at4, at8, at16, self.to32(projected)]

    def forward(self, images: Tensor) -> list[Tensor]:
        images = self.normalize(images)
        tokens, outputs = self.embed_patches(images), []
        for index, block in enumerate(self.blocks):
            tokens = block(tokens)
            if index in OUTPUT_BLOCKS:
                outputs.append(tokens)
        return self.build_pyramid(images, outputs)
