"""Any timm model, or the shipped MobileNet, as a backbone that can be fine-tuned."""

import math
from typing import Any

import timm
import torch
from huggingface_hub.errors import HTTPError
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional as F

from crispseg.errors import CrispsegError
from crispseg.model_folder import SHIPPED
from crispseg.models.backbones.mobilenet import MobileNet
from crispseg.models.graphs import part_of
from crispseg.models.layers import Normalize
from crispseg.options import SHIPPED_BACKBONE

STRIDES = (4, 8, 16, 32)


class TimmBackbone(nn.Module):
    """(N, H, W, 3) RGB in 0..255 to maps at strides 4, 8, 16 and 32.

    A model that lacks one of these strides, as a plain transformer does, has its nearest map
    resized. One that was built for a fixed input has the photo resized to that.
    """

    gain = 1.0

    def __init__(self, name: str, pretrained: bool) -> None:
        super().__init__()
        self.body = _create(name, pretrained)
        config = self.body.pretrained_cfg
        self.normalize = Normalize()
        self.normalize.mean.copy_(255 * torch.tensor(config["mean"]).view(3, 1, 1))
        self.normalize.std.copy_(255 * torch.tensor(config["std"]).view(3, 1, 1))
        self._fixed_size = config["input_size"][1:] if config.get("fixed_input_size") else None

        stages = self.body.feature_info.get_dicts()
        self._chosen = [
            min(reversed(range(len(stages))), key=lambda i: _gap(stages[i]["reduction"], stride))
            for stride in STRIDES
        ]
        self.channels = tuple(stages[index]["num_chs"] for index in self._chosen)
        self._channels_last = str(getattr(self.body, "output_fmt", "")).endswith("NHWC")
        self._resized = [False] * 4
        with torch.no_grad():
            probes = self.eval()(torch.zeros(1, 128, 160, 3))
        self._resized = [
            level.shape[2:] != (128 // stride, 160 // stride)
            for level, stride in zip(probes, STRIDES, strict=True)
        ]

    def forward(self, pixels: Tensor) -> list[Tensor]:
        image = self.normalize(pixels)
        stages = self.body(_resize(image, self._fixed_size) if self._fixed_size else image)
        maps = []
        for index, stride, resized in zip(self._chosen, STRIDES, self._resized, strict=True):
            level = stages[index].permute(0, 3, 1, 2) if self._channels_last else stages[index]
            size = (image.shape[2] // stride, image.shape[3] // stride)
            maps.append(_resize(level, size) if resized else level)
        return maps


def _gap(stride: int, wanted: int) -> float:
    return abs(math.log2(stride / wanted))


def _resize(maps: Tensor, size: tuple[int, int]) -> Tensor:
    return F.interpolate(maps, size, mode="bilinear", align_corners=False)


def _create(name: str, pretrained: bool) -> Any:
    # This also refuses timm's `hf-hub:` names, with which loading a model folder would go online.
    if ":" in name or not timm.is_model(name):
        raise CrispsegError(
            f"unknown backbone {name!r}; give {SHIPPED_BACKBONE} or a timm model, such as resnet18"
        )
    try:
        return timm.create_model(name, pretrained=pretrained, features_only=True)
    except (OSError, HTTPError) as error:
        raise CrispsegError(
            f"cannot download the weights of {name}; check the network, or set pretrained to false"
        ) from error
    except RuntimeError as error:
        raise CrispsegError(f"{name} cannot be a backbone: {error}") from error


def shipped_weights(graph: str, part: str) -> dict[str, Tensor]:
    """The state of one submodule of one of the default model's graphs."""
    return part_of(load_file(SHIPPED / f"{graph}.safetensors"), part)


def make_backbone(name: str, pretrained: bool) -> MobileNet | TimmBackbone:
    if name != SHIPPED_BACKBONE:
        return TimmBackbone(name, pretrained)
    backbone = MobileNet()
    if pretrained:
        backbone.load_state_dict(shipped_weights("mobilenet", "mobilenet"))
    return backbone
