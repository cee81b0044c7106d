"""The few graphs that prediction calls: one a photo, one an object and one a tile."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from crispseg.errors import CrispsegError
from crispseg.model_folder import ModelFolder
from crispseg.models.deblurrer import Deblurrer
from crispseg.models.detectors.detr import ADAPTED, Detr, published_detr
from crispseg.models.heads.prompted import PromptedHead
from crispseg.models.heads.refiner import GuidedRefiner, Refiner
from crispseg.models.layers import fold_norms
from crispseg.models.neck import CHANNELS, Neck
from crispseg.models.weight_compression import decompress_weights
from crispseg.structures.windows import FEATURE_SIDES, SPECTRUM_SIDE, TILE_SIDE, WINDOW_SIDE

Input = tuple[tuple[int, ...], torch.dtype]
"""A shape and a type. In the shape, `ROWS` is the runtime's batch, and a negative number any size:
-n has n as an example, and -1 has a photo's side.
"""
ROWS = 0

_PHOTO: Input = ((1, -1, -1, 3), torch.uint8)


class DetrGraph(nn.Module):
    """A photo to (100, 91) scores, (100, 4) boxes and the neck's three (1, C, H, W) maps."""

    def __init__(self) -> None:
        super().__init__()
        self.neck = Neck(Detr.channels)
        self.detr = published_detr()

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        maps = self.detr.encode(pixels)
        scores, boxes = self.detr.decode(maps)
        return scores.flatten(0, 1), boxes.flatten(0, 1), *self.neck(maps)


class DeblurrerGraph(nn.Module):
    """A photo's spectra to its filter's (1, S, S) gains, and the (1,) share of detail lost."""

    def __init__(self) -> None:
        super().__init__()
        self.deblurrer = Deblurrer()

    def forward(self, evidence: Tensor) -> tuple[Tensor, Tensor]:
        return self.deblurrer(evidence)


class MobileNetGraph(nn.Module):
    """A photo to the neck's three (1, C, H, W) maps."""

    def __init__(self) -> None:
        from crispseg.models.backbones.mobilenet import MobileNet  # timm takes seconds to import.

        super().__init__()
        self.mobilenet = MobileNet()
        self.neck = Neck(MobileNet.channels)

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        return self.neck(self.mobilenet(pixels))


class CocoGraph(nn.Module):
    """An image to (L, 80) scores, (L, 4) boxes in pixels and the neck's three feature maps."""

    def __init__(self, variant: str) -> None:
        from crispseg.models.detectors.coco import CocoDetector  # timm takes seconds to import.

        super().__init__()
        self.detector = CocoDetector(variant)
        self.detector.convert_for_inference()

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        return self.detector(pixels)


class HeadGraph(nn.Module):
    """K windows to (K, 64, 64) logits and (K,) expected IoUs."""

    def __init__(self) -> None:
        super().__init__()
        self.head = PromptedHead()

    def forward(
        self,
        fine: Tensor,
        middle: Tensor,
        deep: Tensor,
        pixels: Tensor,
        boxes: Tensor,
        windows: Tensor,
        hints: Tensor,
        style: Tensor,
    ) -> tuple[Tensor, Tensor]:
        _, logits, quality = self.head((fine, middle, deep), pixels, boxes, windows, hints, style)
        return logits[:, 0], quality.sigmoid()


class RefinerGraph(nn.Module):
    """T tiles' pixels and logits to (T, 48, 48) corrections."""

    def __init__(self) -> None:
        super().__init__()
        self.refiner = Refiner()

    def forward(self, pixels: Tensor, logits: Tensor) -> tuple[Tensor]:
        return (self.refiner(pixels, logits),)


class GuidedGraph(nn.Module):
    """T tiles' or windows' pixels, logits and share of the user's mask, to corrections."""

    def __init__(self) -> None:
        super().__init__()
        self.refiner = GuidedRefiner()

    def forward(self, pixels: Tensor, logits: Tensor, given: Tensor) -> tuple[Tensor]:
        return (self.refiner(pixels, logits, given),)


@dataclass(frozen=True)
class Blueprint:
    make: Callable[[], nn.Module]
    parts: tuple[str, ...]
    """The submodules whose weights are in the model folder, in the file named after the graph."""
    inputs: tuple[Input, ...]
    has_neck: bool = False
    """Whether the last outputs are the neck's feature maps."""


_HEAD = Blueprint(
    HeadGraph,
    ("head",),
    (
        *(
            ((ROWS, channels, side, side), torch.float32)
            for side, channels in zip(FEATURE_SIDES.values(), CHANNELS, strict=True)
        ),
        ((ROWS, WINDOW_SIDE, WINDOW_SIDE, 3), torch.uint8),
        ((ROWS, 4), torch.float32),
        ((ROWS, 4), torch.float32),
        ((ROWS,), torch.int64),
        ((ROWS,), torch.float32),
    ),
)
_TILES = (ROWS, TILE_SIDE, TILE_SIDE)


def _guided(side: int) -> Blueprint:
    cells = (ROWS, side, side)
    inputs = (((*cells, 3), torch.uint8), (cells, torch.float32), (cells, torch.uint8))
    return Blueprint(GuidedGraph, ("refiner",), inputs)


BLUEPRINTS: dict[str, Blueprint] = {
    "base": Blueprint(partial(CocoGraph, "base"), ("detector",), (_PHOTO,), has_neck=True),
    "base-head": _HEAD,
    "nano": Blueprint(partial(CocoGraph, "nano"), ("detector",), (_PHOTO,), has_neck=True),
    "nano-head": _HEAD,
    "detr": Blueprint(DetrGraph, ("neck",), (_PHOTO,), has_neck=True),
    "detr-adapted": Blueprint(
        DetrGraph, ("neck", *(f"detr.{x}" for x in ADAPTED)), (_PHOTO,), has_neck=True
    ),
    "detr-head": _HEAD,
    "deblurrer": Blueprint(
        DeblurrerGraph, ("deblurrer",), (((1, 3, SPECTRUM_SIDE, SPECTRUM_SIDE), torch.float32),)
    ),
    "mobilenet": Blueprint(MobileNetGraph, ("mobilenet", "neck"), (_PHOTO,), has_neck=True),
    "mobilenet-head": _HEAD,
    "refiner": Blueprint(
        RefinerGraph, ("refiner",), (((*_TILES, 3), torch.uint8), (_TILES, torch.float32))
    ),
    "mask-prompt": _guided(WINDOW_SIDE),
    "guided-refiner": _guided(TILE_SIDE),
}


def part_of(state: dict[str, Tensor], part: str) -> dict[str, Tensor]:
    """The state of one submodule."""
    return {k.removeprefix(f"{part}."): v for k, v in state.items() if k.startswith(f"{part}.")}


def build(folder: ModelFolder, name: str) -> nn.Module:
    """The graph `name` with the folder's weights, in float32 and ready for inference."""
    blueprint, file = BLUEPRINTS[name], folder.weights(name)
    network = blueprint.make()
    try:
        stored = decompress_weights(load_file(file))
        for part in blueprint.parts:
            network.get_submodule(part).load_state_dict(part_of(stored, part))
    except (OSError, SafetensorError, RuntimeError) as error:
        raise CrispsegError(f"{file} is missing or damaged; copy the model again") from error
    fold_norms(network)
    return network.requires_grad_(False)
