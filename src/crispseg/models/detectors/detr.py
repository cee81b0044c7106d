"""DETR (Carion et al. 2020), for inference with the published ResNet-50 checkpoint.

transformers has this network too. Ours exposes the feature maps, has stable layer names for the
shipped int8 ranges, and exports for any photo shape. A test holds the two equal.
"""

import math
import re

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional as F

from crispseg.hub import fetch
from crispseg.model_folder import DETR, DETR_REVISION
from crispseg.models.backbones.resnet import ResNet50
from crispseg.models.layers import fold_norms

WIDTH, HEADS, DEPTH, QUERIES = 256, 8, 6, 100

ADAPTED = (
    "backbone.stem",
    "backbone.stages.0",
    "backbone.stages.1",
    *(f"backbone.stages.2.{block}.conv1" for block in range(6)),
    "input_projection",
)
"""The layers that have other weights for blurred photos: those that read fine detail, and a few."""

# Applied in order, these turn the checkpoint's names into ours.
_RENAMES = (
    (r"^model\.", ""),
    (r"conv_encoder\.model\.(conv|bn)1", r"stem.\1"),
    (r"conv_encoder\.model\.layer(\d)", lambda found: f"stages.{int(found[1]) - 1}"),
    (r"\.(conv|bn)(\d)\.", r".conv\2.\1."),
    (r"downsample\.0", "shortcut.conv"),
    (r"downsample\.1", "shortcut.norm"),
    (r"\.bn\.", ".norm."),
    (r"decoder\.layernorm", "decoder_norm"),
    (r"\.layers\.", "."),
    (r"(self_attn|encoder_attn)_layer_norm", r"\1.norm"),
    (r"final_layer_norm", "feed_forward.norm"),
    (r"\.(fc\d)", r".feed_forward.\1"),
    (r"query_position_embeddings\.weight", "query_positions"),
    (r"bbox_predictor\.(\d)", lambda found: f"box_predictor.{2 * int(found[1])}"),
    (r"class_labels_classifier", "classifier"),
)


class Attention(nn.Module):
    """Multi-head attention with its shortcut and norm. All tensors are (N, tokens, 256)."""

    def __init__(self) -> None:
        super().__init__()
        self.q_proj, self.k_proj = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.v_proj, self.out_proj = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, tokens: Tensor, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        q, k, v = (
            projected.unflatten(2, (HEADS, WIDTH // HEADS)).transpose(1, 2)
            for projected in (self.q_proj(queries), self.k_proj(keys), self.v_proj(values))
        )
        attended = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        return self.norm(tokens + self.out_proj(attended))


class FeedForward(nn.Module):
    """Two linear layers, as convolutions, whose int8 kernels in OpenVINO are twice as fast."""

    def __init__(self) -> None:
        super().__init__()
        self.fc1, self.fc2 = nn.Conv2d(WIDTH, 2048, 1), nn.Conv2d(2048, WIDTH, 1)
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, tokens: Tensor) -> Tensor:
        update = self.fc2(F.relu(self.fc1(tokens.transpose(1, 2)[:, :, None])))
        return self.norm(tokens + update.flatten(2).transpose(1, 2))

    def keep(self, units: Tensor) -> None:
        """Drop the hidden units that are False in (2048,) `units`. Many of DETR's never fire."""
        assert self.fc1.bias is not None
        self.fc1.weight = nn.Parameter(self.fc1.weight[units], requires_grad=False)
        self.fc1.bias = nn.Parameter(self.fc1.bias[units], requires_grad=False)
        self.fc2.weight = nn.Parameter(self.fc2.weight[:, units], requires_grad=False)


class EncoderLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.self_attn, self.feed_forward = Attention(), FeedForward()

    def forward(self, cells: Tensor, positions: Tensor) -> Tensor:
        placed = cells + positions
        return self.feed_forward(self.self_attn(cells, placed, placed, cells))


class DecoderLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.self_attn, self.encoder_attn = Attention(), Attention()
        self.feed_forward = FeedForward()

    def forward(self, objects: Tensor, positions: Tensor, keys: Tensor, cells: Tensor) -> Tensor:
        placed = objects + positions
        objects = self.self_attn(objects, placed, placed, objects)
        return self.feed_forward(self.encoder_attn(objects, objects + positions, keys, cells))


def sine_positions(maps: Tensor) -> Tensor:
    """The fixed position code of each cell of (N, C, H, W) maps, as (1, H·W, 256)."""
    ones = torch.ones_like(maps[:1, 0], dtype=torch.float32)
    rows, columns = ones.cumsum(1), ones.cumsum(2)
    turns = torch.stack([rows / rows[:, -1:], columns / columns[:, :, -1:]], -1).flatten(1, 2)
    frequencies = 2 * math.pi / 10_000 ** (torch.arange(64, device=maps.device) / 64)
    angles = turns[..., None] * frequencies
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(2)


class Detr(nn.Module):
    """Photos to 100 scored boxes each, and the feature maps that were computed on the way."""

    channels = (*ResNet50.channels[:3], 2 * WIDTH)

    def __init__(self) -> None:
        super().__init__()
        self.backbone = ResNet50()
        self.input_projection = nn.Conv2d(2048, WIDTH, 1)
        self.encoder = nn.ModuleList(EncoderLayer() for _ in range(DEPTH))
        self.decoder = nn.ModuleList(DecoderLayer() for _ in range(DEPTH))
        self.decoder_norm = nn.LayerNorm(WIDTH)
        self.query_positions = nn.Parameter(torch.randn(QUERIES, WIDTH))
        self.classifier = nn.Linear(WIDTH, 92)
        self.box_predictor = nn.Sequential(
            nn.Linear(WIDTH, WIDTH),
            nn.ReLU(),
            nn.Linear(WIDTH, WIDTH),
            nn.ReLU(),
            nn.Linear(WIDTH, 4),
        )

    def load_published(self, checkpoint: dict[str, Tensor]) -> None:
        """Take the weights of `facebook/detr-resnet-50`, under the names in its file."""
        state = {}
        for name, tensor in checkpoint.items():
            for pattern, replacement in _RENAMES:
                name = re.sub(pattern, replacement, name)
            state[name] = tensor[..., None, None] if re.search(r"fc\d.weight", name) else tensor
        self.load_state_dict(state)

    def encode(self, pixels: Tensor) -> list[Tensor]:
        """(N, H, W, 3) RGB in 0..255 to maps at strides 4 to 32.

        The last map holds the encoder's input and then its output, which tells neighbouring
        objects apart.
        """
        *maps, deepest = self.backbone(pixels)
        projected = self.input_projection(deepest)
        cells, positions = projected.flatten(2).transpose(1, 2), sine_positions(projected)
        for layer in self.encoder:
            cells = layer(cells, positions)
        return [*maps, torch.cat([projected, cells.transpose(1, 2).reshape_as(projected)], 1)]

    def decode(self, maps: list[Tensor]) -> tuple[Tensor, Tensor]:
        """`encode`'s maps to scores and boxes.

        Scores are (N, 100, 91) probabilities by COCO category id. Boxes are (N, 100, 4), xyxy,
        as shares of the photo's width and height.
        """
        cells = maps[-1][:, WIDTH:].flatten(2).transpose(1, 2)
        keys = cells + sine_positions(maps[-1])
        positions = self.query_positions[None]
        objects = torch.zeros_like(positions).expand(cells.shape[0], -1, -1)
        for layer in self.decoder:
            objects = layer(objects, positions, keys, cells)
        objects = self.decoder_norm(objects)
        centres, sides = self.box_predictor(objects).float().sigmoid().split(2, -1)
        scores = self.classifier(objects).float().softmax(-1)[..., :-1]
        return scores, torch.cat([centres - sides / 2, centres + sides / 2], -1)


def published_detr() -> Detr:
    """The COCO-trained network, frozen and ready for inference. Downloads it on first use."""
    network = Detr()
    network.load_published(
        load_file(fetch(DETR, "config.json", DETR_REVISION) / "model.safetensors")
    )
    fold_norms(network)
    return network.requires_grad_(False)
