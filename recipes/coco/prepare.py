"""Write the starting weights and the shards that the COCO recipe trains on."""

import math
from collections.abc import Iterable, Iterator
from itertools import batched
from pathlib import Path
from typing import Any

import cv2
import cyclopts
import numpy as np
import torch
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn import functional as F

from crispseg.files import atomic
from crispseg.models.backbones.mobilenet import MobileNet
from crispseg.models.backbones.vit import DEPTH, PATCH_SIZE, TABLE_SIZE
from recipes.coco.shards import MASK_SIZE, MAX_OBJECT_COUNT
from recipes.labels import FIRST_VOC_ID, HINT_OF_ID, mask_of, read_photos

IMAGES_PER_SHARD = 4900
SIDES = np.arange(100, 641)
SIDE_COSTS = -SIDES / 1000 - 2 * np.isin(
    SIDES, (640, 480, 427, 426, 428, 425, 424, 500, 375, 333, 360, 612, 512)
)
"""A prior for COCO's commonest image sides."""
app = cyclopts.App()


def convert_dinov2() -> dict[str, Tensor]:
    source = load_file(hf_hub_download("facebook/dinov2-small", "model.safetensors"))
    kernel = source["embeddings.patch_embeddings.projection.weight"]
    # FlexiViT's pseudo-inverse: an enlarged patch gives the embedding of the original one.
    resize = F.interpolate(torch.eye(196).view(196, 1, 14, 14), PATCH_SIZE, mode="bicubic")
    kernel = kernel.flatten(2) @ torch.linalg.pinv(resize.flatten(1)).T
    positions = source["embeddings.position_embeddings"]
    state = {
        "class_token": source["embeddings.cls_token"] + positions[:, :1],
        "position_embedding": positions[0, 1:].unflatten(0, (TABLE_SIZE, TABLE_SIZE)),
        "patch_embedding.weight": kernel.unflatten(2, (PATCH_SIZE, PATCH_SIZE)),
        "patch_embedding.bias": source["embeddings.patch_embeddings.projection.bias"],
    }
    for kind in ("weight", "bias"):
        state[f"norm.{kind}"] = source[f"layernorm.{kind}"]
        for index in range(DEPTH):
            old, new = f"encoder.layer.{index}", f"blocks.{index}"
            state[f"{new}.attn.qkv.{kind}"] = torch.cat(
                [source[f"{old}.attention.attention.{x}.{kind}"] for x in ("query", "key", "value")]
            )
            state[f"{new}.attn.proj.{kind}"] = source[f"{old}.attention.output.dense.{kind}"]
            for part in ("norm1", "norm2", "mlp.fc1", "mlp.fc2"):
                state[f"{new}.{part}.{kind}"] = source[f"{old}.{part}.{kind}"]
            for number in (1, 2):
                state[f"{new}.ls{number}.gamma"] = source[f"{old}.layer_scale{number}.lambda1"]
    return state


@app.command(name="weights")
def write_initial_weights(directory: Path) -> None:
    """Write DIRECTORY/init.safetensors: DINOv2-S and ImageNet's MobileNetV3-Large."""
    backbones = {"base": convert_dinov2(), "nano": MobileNet(imagenet=True).state_dict()}
    state = {
        f"{variant}.backbone.{name}": tensor.half().contiguous()
        for variant, tensors in backbones.items()
        for name, tensor in tensors.items()
        if tensor.is_floating_point()
    }
    with atomic(directory / "init.safetensors") as temporary_path:
        save_file(state, temporary_path)


def pad_objects(values: Iterable[Any], fill_value: int, *shape: int) -> NDArray:
    values = np.array(list(values)).reshape(-1, *shape)
    return np.concatenate([values, np.full((MAX_OBJECT_COUNT - len(values), *shape), fill_value)])


def write_shard(path: Path, records: Iterable[tuple], **arrays: NDArray) -> None:
    """Each record is (image file, (width, height), normalized xyxy boxes, labels, weight)."""
    files, sizes, boxes, labels, weights = zip(*records, strict=True)
    with atomic(path) as temporary_path:
        np.savez_compressed(
            temporary_path,
            jpeg=np.frombuffer(b"".join(files), np.uint8),
            offsets=np.cumsum([len(file) for file in files]),
            aspects=np.float32(sizes / np.max(sizes, 1, keepdims=True)),
            boxes=np.float32([pad_objects(x, 0, 4) for x in boxes]),
            labels=np.int8([pad_objects(x, -1) for x in labels]),
            weights=np.float32(weights),
            **arrays,
        )


def infer_side(centers: NDArray, extents: NDArray) -> int:
    """Recover an image's original side from its boxes: COCO's are multiples of 0.01 pixels."""
    values = np.concatenate([extents, centers - extents / 2])[:, None] * SIDES * 100
    mismatch_counts = (np.abs(values - values.round()) > 0.8e-4 * SIDES).sum(0)
    return int(SIDES[np.argmin(3 * mismatch_counts + SIDE_COSTS)])


@app.command(name="boxes")
def pack_boxes(image_directory: Path, label_directory: Path, directory: Path) -> None:
    """Pack train2017, resized to 256×256, and its YOLO box labels into DIRECTORY/shard-NN.npz."""
    rows = {
        path.stem: np.array(text.split(), float).reshape(-1, 5)
        for path in sorted(label_directory.glob("[0-9]*.txt"))
        if (text := path.read_text().strip())
    }
    # LVIS's repeat-factor sampling, with a threshold of 0.02.
    present = np.concatenate([np.unique(row[:, 0]) for row in rows.values()]).astype(int)
    repeat_factors = np.sqrt(0.02 * len(rows) / np.bincount(present).clip(1)).clip(1, 3)

    def iterate_records() -> Iterator[tuple]:
        for stem, row in rows.items():
            labels, centers, extents = np.split(row[:MAX_OBJECT_COUNT], [1, 3], 1)
            size = [infer_side(centers[:, axis], extents[:, axis]) for axis in (0, 1)]
            boxes = np.hstack([centers - extents / 2, centers + extents / 2])
            weight = repeat_factors[labels.astype(int)].max()
            yield (image_directory / f"{stem}.jpg").read_bytes(), size, boxes, labels[:, 0], weight

    for index, records in enumerate(batched(iterate_records(), IMAGES_PER_SHARD, strict=False)):
        write_shard(directory / f"shard-{index:02}.npz", records)


@app.command(name="polygons")
def pack_polygons(data: Path, directory: Path) -> None:
    """Pack DATA's full-size COCO images and their masks into DIRECTORY/polygons.npz."""
    records, masks, mask_indices = [], [], []
    for image in read_photos(data):
        size = (image.record["height"], image.record["width"])
        objects = [
            (HINT_OF_ID[annotation["category_id"]] - 1, mask)
            for annotation in image.annotations
            if not annotation["iscrowd"] and (mask := mask_of(annotation, size)).area
        ][:MAX_OBJECT_COUNT]
        if image.held_out or image.record["id"] >= FIRST_VOC_ID or not objects:
            continue
        mask_indices.append(pad_objects(range(len(masks), len(masks) + len(objects)), -1))
        for _, mask in objects:
            is_small = max(mask.crop.shape) < MASK_SIZE
            interpolation = cv2.INTER_LINEAR if is_small else cv2.INTER_AREA
            crop = mask.crop * np.uint8(255)
            masks.append(cv2.resize(crop, (MASK_SIZE, MASK_SIZE), interpolation=interpolation))
        boxes = np.divide([mask.box for _, mask in objects], size[::-1] * 2)
        labels = [label for label, _ in objects]
        records.append((image.path.read_bytes(), size[::-1], boxes, labels, math.sqrt(len(labels))))
    arrays = {"masks": np.stack(masks), "mask_indices": np.int32(mask_indices)}
    write_shard(directory / "polygons.npz", records, **arrays)


if __name__ == "__main__":
    app()
