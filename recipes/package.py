"""Turn the two training runs into a model folder: half-precision weights and int8 ranges."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import cyclopts
import numpy as np
import timm
import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from crispseg.files import atomic
from crispseg.inference.boundary import refine
from crispseg.inference.patch import Patch
from crispseg.inference.prompts import coarse_masks, input_size
from crispseg.inference.pyramid import Pyramid
from crispseg.inference.runtimes.pytorch import TorchGraph
from crispseg.media import read_image
from crispseg.model_folder import (
    FORMAT_VERSION,
    INT8_FILE,
    SETTINGS_FILE,
    SHIPPED,
    Int8Plan,
    ModelFolder,
    Settings,
    write_json,
)
from crispseg.models.backbones.mobilenet import TIMM_NAME
from crispseg.models.detectors.detr import FeedForward
from crispseg.models.graphs import BLUEPRINTS, build
from crispseg.structures import xywh_to_xyxy
from crispseg.training.int8 import typical, watching
from crispseg.training_images import TrainingImages
from recipes.labels import CACHE, FIRST_VOC_ID, HINT_OF_ID, Photo, read_photos

GRAPHS = ("detr", "detr-head", "mobilenet", "mobilenet-head", "refiner")
"""Those that `recipes.train` makes. The others have recipes of their own."""
Planner = Callable[[], Int8Plan]

# For each graph, patterns of the modules whose input, output and weights are rounded. Outputs
# that only feed an upsampling, attention or the last layer stay in float32, as MobileNet does.
_HEAD = (
    r".*\.gather",
    r"head\.(normalize|stem|at32|to16|to8|with_mask)|.*\.(first|second|lateral|expand|reduce|gather)"
    r"|.*\.branches\.\d|head\.up\d+\.smooth",
    r"(?!head\.with_mask).*\.conv",
)
INT8 = {
    "detr": (
        r"neck\.top|.*\.fc\d",
        r".*\.(normalize|stem|conv\d|0\.shortcut)|neck\.(top|\w+\.(lateral|smooth))",
        r".*\.(conv|input_projection|fc\d)",
    ),
    "detr-head": _HEAD,
    "mobilenet-head": _HEAD,
    "refiner": (
        r"",
        r"refiner\.(inputs|to_\w+|up_half\.merge\.smooth)|.*\.(first|second|lateral|branches\.\d)",
        r".*\.conv",
    ),
}


def write_weights(path: Path, weights: dict[str, Tensor]) -> None:
    with atomic(path) as scratch:
        halved = {k: x.half() for k, x in weights.items() if x.ndim > 1 and x.is_floating_point()}
        save_file({key: x.contiguous() for key, x in (weights | halved).items()}, scratch)
        scratch.chmod(0o644)


def update_int8_plans(directory: Path, plans: dict[str, Int8Plan]) -> None:
    """Replace these graphs' plans, and keep those that other recipes wrote."""
    path = directory / INT8_FILE
    stored = json.loads(path.read_bytes()) if path.exists() else {}
    write_json(path, stored | plans, indent=0)


def _write_trained(folder: ModelFolder, cache: Path) -> None:
    for name in GRAPHS:
        run = "mobilenet.pt" if name.startswith("mobilenet") else "detr.pt"
        trained = torch.load(cache / run, "cpu")["weights"]
        weights = {
            key: value
            for full, value in trained.items()
            if (key := full.removeprefix("masker.")).split(".")[0] in BLUEPRINTS[name].parts
        }
        write_weights(folder.weights(name), weights)


def write_judge(out: Path) -> None:
    """timm's ImageNet weights as they are, less the classifier."""
    body = timm.create_model(TIMM_NAME, pretrained=True, num_classes=0)
    write_weights(out / "judge.safetensors", {f"body.{k}": v for k, v in body.state_dict().items()})


def _busy_units(energy: Tensor) -> bytes:
    """Bits for the units that give 99.95% of a block's output, in whole vectors of 32."""
    ranked, order = energy.sort(descending=True)
    needed = int((ranked.cumsum(0) < 0.9995 * ranked.sum()).sum())
    return np.packbits((order.argsort() < 32 * (needed // 32 + 1)).numpy()).tobytes()


@contextmanager
def planning(network: nn.Module, inputs: str, outputs: str, weights: str) -> Iterator[Planner]:
    """Watch a network run. What is yielded gives the int8 plan for all that it has seen."""
    modules = {name: module for name, module in network.named_modules() if name}
    energy: dict[str, Tensor | float] = defaultdict(float)

    def matching(pattern: str) -> list[str]:
        return [name for name in modules if re.fullmatch(pattern, name)]

    def note_units(name: str, layer: nn.Conv2d, given: tuple[Tensor]) -> None:
        energy[name] += given[0].square().sum((0, 2, 3)) * layer.weight.square().sum((0, 2, 3))

    def plan() -> Int8Plan:
        busy = {name: _busy_units(units) for name, units in energy.items()}
        return Int8Plan(*map(typical, seen), matching(weights), busy)

    for name, module in modules.items():
        if isinstance(module, FeedForward):
            module.fc2.register_forward_pre_hook(partial(note_units, name))
    with watching(network, matching(inputs), matching(outputs)) as seen:
        yield plan


def segment_annotations(
    graphs: dict[str, TorchGraph], name: str, photo: Photo, pixels: Pyramid, settings: Settings
) -> list[Patch]:
    """Run the graph `name`, and its mask head on the annotated boxes."""
    size = input_size(pixels.size, settings.size)
    boxes = xywh_to_xyxy([a["bbox"] for a in photo.annotations]) / (pixels.size[::-1] * 2)
    hints = np.array([HINT_OF_ID[a["category_id"]] for a in photo.annotations])
    prompts = size, boxes.astype(np.float32), hints, settings.style
    maps = graphs[name](pixels.resized(size)[None])[-3:]
    return coarse_masks(graphs[f"{name}-head"], maps, pixels, *prompts)[0]


def _int8_plans(folder: ModelFolder, photos: list[Photo]) -> dict[str, Int8Plan]:
    networks = {name: build(folder, name) for name in GRAPHS}
    graphs = {name: TorchGraph(network, "cpu") for name, network in networks.items()}
    with ExitStack() as stack:
        plans = {name: stack.enter_context(planning(networks[name], *INT8[name])) for name in INT8}
        for photo in photos:
            pixels = Pyramid(read_image(photo.path))
            for backbone in ("detr", "mobilenet"):
                patches = segment_annotations(graphs, backbone, photo, pixels, folder.settings)
                refine(patches, pixels, graphs["refiner"])
    return {name: plan() for name, plan in plans.items()}


def collect_coco_ids(images: list[Photo]) -> set[int]:
    return {x.record["id"] for x in images if x.record["id"] < FIRST_VOC_ID}


def main(
    data: Path, *, out: Path = SHIPPED, size: int = 544, photos: int = 160, cache: Path = CACHE
) -> None:
    """Write the model folder, with int8 ranges from `photos` training photos of DATA.

    Its threshold is 0.5 until `recipes.calibrate` sets it.
    """
    images = read_photos(data)
    settings = Settings(
        FORMAT_VERSION,
        "prompted",
        size,
        conf=0.5,
        style=0.5,
        quality_power=0.5,
        training_images=TrainingImages.from_coco_ids(collect_coco_ids(images)),
    )
    folder = ModelFolder(out, settings)
    _write_trained(folder, cache)
    write_judge(out)
    complete = [p for p in images if p.record.get("complete") and p.annotations]
    update_int8_plans(out, _int8_plans(folder, complete[:photos]))
    write_json(out / SETTINGS_FILE, settings)


if __name__ == "__main__":
    cyclopts.run(main)
