"""The training photos, and the cache of masks that `teach` writes and `train` reads."""

import json
import random
from collections import defaultdict
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Any

import numpy as np

from crispseg.files import atomic
from crispseg.structures import Mask
from crispseg.structures.coco_classes import COCO_CLASSES

CACHE = Path.home() / ".cache" / "crispseg-recipe"
FIRST_VOC_ID = 900_000_000
HINT_OF_ID = {category: hint for hint, category in enumerate(COCO_CLASSES, 1)}
HELD_OUT = 48


class Source(IntEnum):
    """Who drew a mask, and from what prompt."""

    DATASET = 0
    TEACHER_ON_DATASET_BOX = 1
    TEACHER_ON_DETECTION = 2
    TEACHER_ON_POINT = 3


@dataclass(frozen=True)
class Photo:
    path: Path
    record: dict[str, Any]
    annotations: list[dict[str, Any]]
    held_out: bool
    """Kept from training, to watch it and to choose the thresholds."""


@dataclass(frozen=True)
class Label:
    photo: int
    source: Source
    hint: int
    mask: Mask


def read_photos(folder: Path) -> list[Photo]:
    """List `folder/images` by `folder/annotations.json`, holding out some `complete` photos."""
    coco = json.loads((folder / "annotations.json").read_bytes())
    by_image = defaultdict(list)
    for annotation in coco["annotations"]:
        by_image[annotation["image_id"]].append(annotation)
    complete = [image["id"] for image in coco["images"] if image.get("complete")]
    held_out = set(random.Random(0).sample(complete, min(HELD_OUT, len(complete) // 4)))
    return [
        Photo(folder / "images" / i["file_name"], i, by_image[i["id"]], i["id"] in held_out)
        for i in coco["images"]
    ]


def mask_of(annotation: dict[str, Any], size: tuple[int, int]) -> Mask:
    shape = annotation["segmentation"]
    return Mask.from_rle(shape) if isinstance(shape, dict) else Mask.from_polygons(shape, size)


def write_shard(path: Path, labels: list[Label]) -> None:
    rows = [(x.photo, x.source, x.hint, *x.mask.box, *x.mask.size) for x in labels]
    pixels = np.concatenate([label.mask.crop.ravel() for label in labels])
    # The gaps between changes compress several times better than the pixels.
    gaps = np.diff(np.flatnonzero(np.diff(pixels, prepend=False)), prepend=0, append=len(pixels))
    with atomic(path) as scratch:
        np.savez_compressed(scratch, rows=np.array(rows), gaps=gaps.astype(np.int32))


def read_shard(path: Path) -> list[Label]:
    with np.load(path) as shard:
        rows, gaps = shard["rows"].tolist(), shard["gaps"]
    pixels = np.repeat(np.arange(len(gaps)) % 2 == 1, gaps)
    labels, start = [], 0
    for photo, source, hint, left, top, right, bottom, height, width in rows:
        stop = start + (bottom - top) * (right - left)
        crop = pixels[start:stop].reshape(bottom - top, right - left)
        labels.append(Label(photo, Source(source), hint, Mask(crop, top, left, (height, width))))
        start = stop
    return labels


def labels_by_photo(cache: Path) -> dict[int, list[Label]]:
    labels = defaultdict(list)
    for shard in sorted((cache / "labels").glob("*.npz")):
        for label in read_shard(shard):
            labels[label.photo].append(label)
    if not labels:
        raise SystemExit(f"no labels in {cache}; run `python -m recipes.teach` first")
    return labels
