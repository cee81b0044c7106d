"""Small drawn datasets, and settings at which training on them takes seconds."""

import cv2
import numpy as np
import torch

from crispseg.datasets import Annotation, Sample, open_writer
from crispseg.structures import Mask
from crispseg.training.batches import Targets

SIZE = (96, 128)
CLASSES = ("disc", "wedge")
TINY = {
    "short_side": 96,
    "long_side": 128,
    "crop": 96,
    "batch": 2,
    "channels": 32,
    "max_objects": 8,
}
STILL = {"scales": [1], "crop": 0, "flip": False, "stretch": 0, "colour_jitter": 0}


def annotation(label, full, **fields):
    mask = Mask.from_array(full)
    return Annotation(label, mask.size, mask.to_rle()["counts"], mask.box, mask.area, **fields)


def draw(seed):
    """A red disc and a blue wedge, side by side on noise."""
    random = np.random.default_rng(seed)
    pixels = random.integers(90, 150, (*SIZE, 3), np.uint8)
    disc, wedge = np.zeros((2, *SIZE), np.uint8)
    (x, other), (y, top) = (
        random.permutation([32, 94]).tolist(),
        random.integers(30, 62, 2).tolist(),
    )
    cv2.circle(disc, (x, y), int(random.integers(20, 28)), (1,), -1)
    corners = [[other - 28, top + 28], [other + 28, top + 28], [other, top - 28]]
    cv2.fillPoly(wedge, [np.array(corners)], (1,))
    pixels[disc > 0], pixels[wedge > 0] = (220, 40, 40), (40, 40, 220)
    return pixels, [annotation(0, disc), annotation(1, wedge)]


def write_sample(path, seed):
    pixels, objects = draw(seed)
    path.parent.mkdir(parents=True, exist_ok=True)
    cv2.imwrite(str(path), pixels[..., ::-1])
    return Sample(path, SIZE, objects, path.stem, seed + 1)


def write_dataset(root, train, val, change=lambda sample: None):
    """A COCO dataset with the given seeds' photos, whose classes have the ids 7 and 9."""
    for split, seeds in (("train", train), ("val", val)):
        with open_writer("coco", root / split, CLASSES, (7, 9)) as writer:
            for seed in seeds:
                change(sample := write_sample(root / split / f"{seed}.png", seed))
                writer.add(sample)
    return root


def targets_of(boxes, size=(256, 256), masks=None, ignored=None):
    if masks is None:
        masks = [Mask.from_crop(np.ones((b - t, r - l)), t, l, size) for l, t, r, b in boxes]  # noqa: E741
    return Targets(
        torch.tensor(boxes, dtype=torch.float32).view(-1, 4),
        torch.zeros(len(boxes), dtype=torch.int64),
        masks,
        torch.tensor([mask.area > 0 for mask in masks], dtype=torch.bool),
        torch.zeros(size, dtype=torch.bool) if ignored is None else ignored,
        size,
    )
