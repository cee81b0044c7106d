"""Turn the COCO training runs into the bundled `base` and `nano`: weights, plans and settings."""

from pathlib import Path
from typing import Literal

import cyclopts
import torch
from msgspec import structs
from safetensors.torch import load_file
from torch import Tensor, nn

from crispseg.inference.prompts import input_size
from crispseg.inference.pyramid import Pyramid
from crispseg.inference.runtimes.pytorch import TorchGraph
from crispseg.media import read_image
from crispseg.model_folder import SHIPPED, Int8Plan, ModelFolder, get_settings_path, write_json
from crispseg.models.backbones.vit import VisionTransformer
from crispseg.models.detectors.coco import CocoDetector
from crispseg.models.graphs import build, part_of
from crispseg.models.weight_compression import compress_weight
from crispseg.training_images import TrainingImages
from recipes.coco.vit_quantization import prepare_linear_layers
from recipes.labels import Photo, read_photos
from recipes.package import (
    INT8,
    collect_coco_ids,
    planning,
    segment_annotations,
    update_int8_plans,
    write_weights,
)

Variant = Literal["base", "nano"]
VIT_IMAGE_COUNT = 16

# Patterns of the modules whose input, output and weights are quantized. Outputs that only feed
# upsampling, attention or a last layer stay in float32.
INT8_LINEARS = r"blocks\.\d+\.(attn\.(query|key|value|proj)|mlp\.fc[12])"
INT8_INPUTS = r"backbone\.(stem4|project)|pyramid\.top(\.2\.gather)?|.*\.lateral"
INT8_OUTPUTS = (
    r"backbone\.(stem4\.\d|stem8|project)|neck\.top|head\.distances\.\d\.0"
    r"|pyramid\.(top\.[01]|down\d+|out\d+)|.*\.(lateral|smooth|first|second|gather|expand|reduce)"
)
INT8_WEIGHTS = r"(?!backbone\.stages).*\.conv"
HEADROOM = {"query": 1.2, "key": 1.2, "value": 1.2, "proj": 1.2, "fc1": 1.2, "fc2": 1.6}
"""By Linear layer. Clipping an outlier costs more than coarser steps, above all after GELU."""


def get_int8_patterns(linears: str) -> tuple[str, str, str]:
    inputs, weights = (rf"{x}|backbone\.({linears})" for x in (INT8_INPUTS, INT8_WEIGHTS))
    return rf"detector\.({inputs})", rf"detector\.({INT8_OUTPUTS})", rf"detector\.({weights})"


def read_input(image: Photo, size: int) -> Tensor:
    pixels = Pyramid(read_image(image.path))
    return torch.tensor(pixels.resized(input_size(pixels.size, size))[None])


def write_variant(run_directory: Path, output: ModelFolder, images: list[Photo]) -> None:
    """Write the weights of the detector that `output.settings` names, and of its mask head."""
    name = output.settings.detector
    state = part_of(load_file(run_directory / "detectors.safetensors"), name)
    mask_state = part_of(load_file(run_directory / "mask-heads.safetensors"), name)
    neck_state = {f"neck.{key}": x for key, x in part_of(mask_state, "neck").items()}
    detector = CocoDetector(name).eval()
    detector.load_state_dict(state | neck_state)
    detector.convert_for_inference()
    if isinstance(detector.backbone, VisionTransformer):
        inputs = (read_input(x, output.settings.size) for x in images[:VIT_IMAGE_COUNT])
        prepare_linear_layers(detector.backbone, inputs)
    state = detector.state_dict(prefix="detector.")
    for key, layer in detector.named_modules(prefix="detector"):
        if isinstance(layer, nn.Linear):  # In float16 the wheel would be too large.
            state |= compress_weight(f"{key}.weight", layer.weight.detach())
    write_weights(output.weights(name), state)
    head_state = {key: x for key, x in mask_state.items() if key not in neck_state}
    write_weights(output.weights(f"{name}-head"), head_state)


def compute_int8_plans(
    directory: ModelFolder, images: list[Photo], linears: str
) -> dict[str, Int8Plan]:
    name = directory.settings.detector
    detector, head = build(directory, name), build(directory, f"{name}-head")
    graphs = {name: TorchGraph(detector, "cpu"), f"{name}-head": TorchGraph(head, "cpu")}
    with (
        planning(detector, *get_int8_patterns(linears)) as get_detector_plan,
        planning(head, *INT8["mobilenet-head"]) as get_head_plan,
    ):
        for image in images:
            pixels = Pyramid(read_image(image.path))
            segment_annotations(graphs, name, image, pixels, directory.settings)
    plan = get_detector_plan()
    headrooms = {
        key: HEADROOM[key.rpartition(".")[2]]
        for key in plan.inputs
        if isinstance(detector.get_submodule(key), nn.Linear)
    }
    plan = structs.replace(plan, asymmetric_inputs=headrooms)
    return {name: plan, f"{name}-head": get_head_plan()}


def main(
    run_directory: Path,
    data: Path,
    train2017: Path,
    *,
    out: Path = SHIPPED,
    models: tuple[Variant, ...] = ("base", "nano"),
    size: int = 448,
    image_count: int = 32,
    int8_linears: str = INT8_LINEARS,
) -> None:
    """Package RUN_DIRECTORY's weights. `recipes.coco.calibrate` then chooses the thresholds.

    Args:
        data: The dataset that the mask heads saw. Its complete images calibrate int8.
        train2017: The directory of the detectors' training images, named by their COCO ids.
        int8_linears: A pattern of the ViT's Linear layers that run in int8.
    """
    images = read_photos(data)
    coco_ids = collect_coco_ids(images) | {int(path.stem) for path in train2017.glob("*.jpg")}
    images = [x for x in images if x.record.get("complete") and x.annotations][:image_count]
    shared = ModelFolder.open(SHIPPED).settings
    for name in models:
        settings = structs.replace(
            shared,
            detector=name,
            size=size,
            conf=0.35,
            refine_style=shared.style,
            training_images=TrainingImages.from_coco_ids(coco_ids),
        )
        output = ModelFolder(out, settings)
        write_variant(run_directory, output, images)
        update_int8_plans(out, compute_int8_plans(output, images, int8_linears))
        write_json(get_settings_path(out, name), settings)


if __name__ == "__main__":
    cyclopts.run(main)
