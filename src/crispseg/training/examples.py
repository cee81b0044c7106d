"""From a labelled photo to an augmented example, with each mask kept at its box's size."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from crispseg.datasets import Sample
from crispseg.inference.pyramid import Box, Pyramid, resample
from crispseg.models.transformation import Transformation
from crispseg.options import Options
from crispseg.structures import Mask
from crispseg.structures.windows import OUTSIDE
from crispseg.training.blurring import Blurs
from crispseg.training.schedule import Schedule
from crispseg.training.styling import BLUR_RADIUS

SHOWN = 0.2
"""An object of which a crop leaves a smaller share is ignored."""
_GREY = np.array([0.299, 0.587, 0.114])


@dataclass(frozen=True)
class Example:
    name: str
    pixels: NDArray[np.uint8]
    """(H, W, 3)."""
    boxes: NDArray[np.float32]
    """(G, 4)."""
    labels: NDArray[np.int64]
    masks: list[Mask]
    """Empty for an object that has only a box."""
    ignored: NDArray[np.bool_]
    """(H, W): crowd regions and slivers, which count neither as objects nor as background."""


@dataclass(frozen=True)
class _Decoded:
    """A photo and its masks, no larger than training needs them."""

    pixels: NDArray[np.uint8]
    masks: list[tuple[NDArray[np.uint8], Box]]
    """Each object's coverage from 0 to 255, stretched over a box of the original photo."""


class Examples:
    """Gives the same example for the same (photo's index, seed), in any process and order."""

    def __init__(
        self,
        samples: Sequence[Sample],
        options: Options,
        schedule: Schedule,
        cache_bytes: int,
        network: Transformation | None = None,
        flipped_labels: Sequence[int | None] = (),
    ) -> None:
        """`flipped_labels` is the result of `get_flipped_labels`."""
        self._flipped_labels = {a: b for a, b in enumerate(flipped_labels) if b is not None}
        self.blurs = Blurs(schedule.blur, schedule.transform, network)
        self._samples, self._options, self._schedule = samples, options, schedule
        self._cache: dict[int, _Decoded] = {}
        self._room = cache_bytes

    def __getitem__(self, key: tuple[int, int]) -> Example:
        index, random = key[0], np.random.default_rng(key[1])
        sample, decoded, schedule = self._samples[index], self._decode(index), self._schedule
        scale = self._options.scale_for(sample.size) * random.choice(schedule.scales)
        stretch = np.exp(random.uniform(-0.5, 0.5) * schedule.stretch * np.array([1, -1]))
        photo = np.array(sample.size[::-1])
        resized = (photo * scale * stretch).round().clip(min=1)
        canvas = np.full(2, schedule.crop) if schedule.crop else resized.astype(int)
        # A point (x, y) of the photo goes to gain × (x, y) + offset.
        gain, offset = resized / photo, (random.random(2) * (canvas - resized)).round()
        focus_boxes = [annotation.box for annotation in sample.objects if not annotation.is_void]
        if schedule.focus and focus_boxes and random.random() < schedule.focus:
            box = np.reshape(focus_boxes[random.integers(len(focus_boxes))], (2, 2)) * gain
            showing = -box[0] + random.random(2) * (canvas - (box[1] - box[0]))
            offset = showing.clip(*np.sort([np.zeros(2), canvas - resized], 0)).round()
        if schedule.flip and random.random() < 0.5:
            gain[0], offset[0] = -gain[0], canvas[0] - offset[0]

        view = _View(gain, offset, (int(canvas[1]), int(canvas[0])))
        pixels = _recoloured(decoded.pixels, random, schedule.colour_jitter)
        pixels = view.read(pixels, (0, 0, photo[0], photo[1]), np.array([0, 0, *canvas]), OUTSIDE)
        pixels = self.blurs(pixels, random, BLUR_RADIUS)
        rows, boxes, masks, ignored = [], [], [], np.zeros(view.size, bool)
        for row, (found, shape) in enumerate(zip(sample.objects, decoded.masks, strict=True)):
            mask, whole = view.mask(*shape), view.moved(found.box)
            box = whole.clip(0, np.tile(canvas, 2))
            cut = np.abs(box - whole).max() > 1
            hidden = cut and mask.area < SHOWN * found.area * abs(gain.prod())
            if found.crowd or hidden or (box[2:] - box[:2]).min() < 0.25:
                ignored[mask.window] |= mask.crop
                continue
            rows.append(row)
            boxes.append(mask.box if cut and mask.area else box)
            masks.append(mask if found.has_mask else Mask.from_crop([[]], 0, 0, view.size))
        labels = np.array([sample.objects[row].label for row in rows], np.int64)
        if gain[0] < 0:
            labels[:] = [self._flipped_labels.get(label, label) for label in labels.tolist()]
        all_boxes = np.array(boxes, np.float32).reshape(-1, 4)
        return Example(str(sample.path), pixels, all_boxes, labels, masks, ignored)

    def _decode(self, index: int) -> _Decoded:
        if index in self._cache:
            return self._cache[index]
        sample = self._samples[index]
        scale = min(self._options.scale_for(sample.size) * max(self._schedule.scales), 1)
        masks = (found.mask() for found in sample.objects)
        decoded = _Decoded(
            _shrunk(sample.pixels(), scale),
            [
                (_shrunk(mask.crop.view(np.uint8) * np.uint8(255), scale), mask.box)
                for mask in masks
            ],
        )
        self._room -= decoded.pixels.nbytes + sum(crop.nbytes for crop, _ in decoded.masks)
        if self._room >= 0:
            self._cache[index] = decoded
        return decoded


@dataclass(frozen=True)
class _View:
    """A scaling, perhaps a mirroring, and a shift, from a photo onto a canvas."""

    gain: NDArray[np.float64]
    offset: NDArray[np.float64]
    size: tuple[int, int]

    def moved(self, box: Box) -> NDArray[np.float64]:
        return np.sort(np.reshape(box, (2, 2)) * self.gain + self.offset, 0).ravel()

    def read(self, source: NDArray, box: Box, window: NDArray, outside: tuple) -> NDArray:
        """The canvas's whole-pixel `window`, of a `source` that covers the photo's `box`."""
        first, last = np.reshape(box, (2, 2))
        on_photo = (window.reshape(2, 2) - self.offset) / self.gain
        cells = (on_photo - first) / (last - first) * source.shape[1::-1]
        width, height = (window[2:] - window[:2]).tolist()
        return resample(source, tuple(cells.ravel()), (height, width), outside)

    def mask(self, coverage: NDArray[np.uint8], box: Box) -> Mask:
        moved = self.moved(box).clip(0, self.size[::-1] * 2)
        window = np.concatenate([np.floor(moved[:2]), np.ceil(moved[2:])]).astype(int)
        if not coverage.size or (window[2:] <= window[:2]).any():
            return Mask.from_crop([[]], 0, 0, self.size)
        crop = self.read(coverage, box, window, (0,)) > 127
        return Mask.from_crop(crop, window[1], window[0], self.size)


def _shrunk(pixels: NDArray[np.uint8], scale: float) -> NDArray[np.uint8]:
    if scale == 1 or not pixels.size:
        return pixels
    return Pyramid(pixels).resized(
        (math.ceil(len(pixels) * scale), math.ceil(pixels.shape[1] * scale))
    )


def _recoloured(pixels: NDArray, random: np.random.Generator, strength: float) -> NDArray:
    """Change saturation, colour balance, brightness and contrast, as one affine map."""
    if not strength:
        return pixels
    saturation, brightness, contrast = np.exp(random.uniform(-strength, strength, 3) * (2, 1, 1))
    gains = brightness * np.exp(random.uniform(-strength, strength, (3, 1)) / 3)
    mixing = saturation * np.eye(3) + (1 - saturation) * _GREY
    shift = np.full((3, 1), (1 - contrast) * pixels[::8, ::8].mean())
    return cv2.transform(pixels, np.hstack([contrast * gains * mixing, shift]))
