"""What the mask prompt learns from: photos, true masks, spoilt ones, and the head's own answer."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from crispseg.inference.boundary import Patch
from crispseg.inference.prompts import coarse_masks, input_size
from crispseg.inference.pyramid import Pyramid
from crispseg.inference.runtimes import Runtime
from crispseg.media import read_image
from crispseg.model_folder import SHIPPED, ModelFolder
from crispseg.structures import Mask
from recipes.labels import Label, Source, labels_by_photo, read_photos
from recipes.mistakes import spoilt, spread

OBJECTS, VERSIONS = 8, 2


@dataclass(frozen=True)
class Case:
    truth: Mask
    given: Mask
    patch: Patch
    """The head's logits for the box of `given`."""


def _paste(canvas: NDArray, pixels: NDArray, mask: Mask, random: Generator) -> Mask:
    """Blend an object in, and return its mask, whose edge is exact at any size."""
    scale = spread(random, 0.25, 0.8) * min(canvas.shape[:2]) / max(mask.crop.shape)
    colours = cv2.copyMakeBorder(pixels[mask.window], 2, 2, 2, 2, cv2.BORDER_REPLICATE)
    smooth = cv2.GaussianBlur(np.pad(mask.crop, 2).astype(np.float32), (0, 0), 0.7)
    colours, field = (
        cv2.resize(x, None, fx=scale, fy=scale, interpolation=cv2.INTER_CUBIC)
        for x in (colours, smooth)
    )
    alpha = ((field - 0.5) * max(2 * scale / spread(random, 1, 2.5), 1) + 0.5).clip(0, 1)
    top, left = random.integers(np.subtract(canvas.shape[:2], alpha.shape) + 1)
    place = canvas[top : top + alpha.shape[0], left : left + alpha.shape[1]]
    place[:] = cv2.blendLinear(colours, place, alpha, 1 - alpha)
    return Mask.from_crop(alpha > 0.5, top, left, canvas.shape[:2])


def _chosen(labels: list[Label], random: Generator) -> list[tuple[Mask, Mask | None]]:
    """Some of the teacher's masks, each with the dataset's polygon of the same object, if any."""
    taught = [x for x in labels if x.source != Source.DATASET and x.mask.area > 80]
    odds = [x.mask.area**0.4 * (0.25 if x.source == Source.TEACHER_ON_POINT else 1) for x in taught]
    ranks = np.argsort(random.exponential(size=len(taught)) / odds)[:OBJECTS]
    drawn = [x.mask for x in labels if x.source == Source.DATASET]
    masks = [taught[rank].mask for rank in ranks]
    return [(mask, next((x for x in drawn if x.iou(mask) > 0.7), None)) for mask in masks]


def _scene(
    pixels: NDArray,
    labels: list[Label],
    donor: tuple[NDArray, list[Label]],
    random: Generator,
    mild: float,
) -> tuple[NDArray, list[tuple[Mask, Mask]]]:
    """A photo with (true, spoilt) masks: its own objects, or enlarged with one pasted on."""
    pasteable = [x for x, _ in _chosen(donor[1], random) if min(x.crop.shape) > 30]
    if pasteable and random.random() < 0.25:
        zoom = spread(random, 1, 3)
        pixels = cv2.resize(pixels, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_CUBIC)
        truth = _paste(pixels, donor[0], pasteable[0], random)
        noise = np.empty(pixels.shape, np.int16)
        cv2.randn(noise.reshape(len(noise), -1), 0, random.uniform(0, 4))
        pixels = cv2.add(pixels, noise, dtype=cv2.CV_8U)
        return pixels, [
            (truth, spoilt(truth, random, mild)) for _ in range(3 * VERSIONS) if truth.area
        ]
    pairs = [
        (truth, polygon if polygon and random.random() < 0.15 else spoilt(truth, random, mild))
        for truth, polygon in _chosen(labels, random)
        for _ in range(VERSIONS)
    ]
    if random.random() < 0.4:
        return pixels, pairs
    # The head knows these photos, but not on their side: there it errs as it does on new ones.
    turns = random.integers(1, 4)
    return np.rot90(pixels, turns).copy(), [
        tuple(Mask.from_array(np.rot90(mask.to_array(), turns)) for mask in pair) for pair in pairs
    ]


def make_cases(
    data: Path, cache: Path, part: slice, mild: float
) -> Iterator[tuple[NDArray, list[Case]]]:
    """Yield a scene for each photo in one `part` of those that are not held out, shuffled."""
    photos, labels = read_photos(data), labels_by_photo(cache)
    folder, runtime = ModelFolder.open(SHIPPED), Runtime.choose(None, None)
    backbone, head = runtime.load(folder, "mobilenet"), runtime.load(folder, "mobilenet-head")
    random, donor = np.random.default_rng(0), None
    cv2.setRNGSeed(0)
    for row in random.permutation([row for row in labels if not photos[row].held_out])[part]:
        own = read_image(photos[row].path), labels[row]
        pixels, pairs = _scene(*own, donor or own, random, mild)
        donor, photo = own, Pyramid(pixels)
        if pairs:
            size = input_size(photo.size, folder.settings.size)
            boxes = np.float32([given.box for _, given in pairs]) / np.float32(photo.size[::-1] * 2)
            maps, hints = backbone(photo.resized(size)[None]), np.zeros(len(pairs), np.int64)
            patches, _ = coarse_masks(head, maps, photo, size, boxes, hints, 0.0)
            yield pixels, [Case(*pair, patch) for pair, patch in zip(pairs, patches, strict=True)]
