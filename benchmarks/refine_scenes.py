"""Photos whose masks are known to the pixel, and the rough masks that `refine` is given."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from crispseg import Mask, read_dataset
from crispseg.media import read_image

LARGE = (3000, 4000)


@dataclass(frozen=True)
class Scene:
    pixels: NDArray[np.uint8]
    masks: list[Mask]
    boxes: NDArray[np.float32]


def scene_of(pixels: NDArray[np.uint8], masks: list[Mask]) -> Scene:
    return Scene(pixels, masks, np.array([mask.box for mask in masks], np.float32))


def labelled(data: Path, every: int = 1) -> Iterator[Scene]:
    """The photos of a dataset with every `every`th of its objects, crowds apart."""
    seen = 0
    for sample in read_dataset(data).samples:
        objects = [found for found in sample.objects if not found.crowd]
        chosen = objects[-seen % every :: every]
        seen += len(objects)
        if chosen:
            boxes = np.array([found.box for found in chosen], np.float32)
            yield Scene(sample.pixels(), [found.mask() for found in chosen], boxes)


def _paste(canvas: NDArray, pixels: NDArray, mask: Mask, side: float, centre: NDArray) -> Mask:
    """Enlarge an object to `side` pixels and blend it in, along an outline one pixel sharp."""
    scale = side / max(mask.crop.shape)
    colours = cv2.copyMakeBorder(pixels[mask.window], 2, 2, 2, 2, cv2.BORDER_REPLICATE)
    smooth = cv2.GaussianBlur(np.pad(mask.crop, 2).astype(np.float32), (0, 0), 0.8)
    colours, field = (
        cv2.resize(x, None, fx=scale, fy=scale, interpolation=cv2.INTER_CUBIC)
        for x in (colours, smooth)
    )
    alpha = ((field - 0.5) * 2 * scale + 0.5).clip(0, 1)
    top, left = (centre - np.array(alpha.shape) / 2).astype(int)
    place = canvas[top : top + alpha.shape[0], left : left + alpha.shape[1]]
    place[:] = cv2.blendLinear(colours, place, alpha, 1 - alpha)
    return Mask.from_crop(alpha > 0.5, top, left, LARGE)


def composites(objects: Sequence[Scene], grounds: Sequence[Path], count: int) -> Iterator[Scene]:
    """12-megapixel photos, each with four objects of 500 to 1,400 px that do not overlap.

    A lens's blur, a sensor's noise and JPEG follow the pasting, so that no edge is a perfect step.
    """
    for number in range(count):
        random = np.random.default_rng(number)
        ground = read_image(grounds[random.integers(len(grounds))])
        canvas = cv2.resize(ground, LARGE[::-1], interpolation=cv2.INTER_CUBIC)
        masks = []
        for quarter, row in enumerate(random.choice(len(objects), 4, replace=False)):
            centre = (np.array(divmod(quarter, 2)) + 0.5) * LARGE / 2
            source = objects[row]
            masks.append(
                _paste(canvas, source.pixels, source.masks[0], random.uniform(500, 1400), centre)
            )
        noise = 3 * random.standard_normal(canvas.shape, np.float32)
        canvas = (cv2.GaussianBlur(canvas, (0, 0), 0.8) + noise).clip(0, 255).astype(np.uint8)
        _, file = cv2.imencode(".jpg", canvas[..., ::-1], (cv2.IMWRITE_JPEG_QUALITY, 90))
        yield scene_of(read_image(file.tobytes()), masks)


def benchmark_composites(data: Path, count: int = 12) -> Iterator[Scene]:
    """berkeley's objects on balloon's training photos, the largest that the data has."""
    grounds = sorted((data / "balloon" / "train2017").glob("*.jpg"))
    return composites(list(labelled(data / "berkeley")), grounds, count)


def squeezed(mask: Mask, side: int) -> Mask:
    """The mask after a trip through a side×side grid over its box, as in Mask R-CNN."""
    grid = cv2.resize(mask.crop.astype(np.float32), (side, side), interpolation=cv2.INTER_AREA)
    back = cv2.resize(grid, mask.crop.shape[::-1], interpolation=cv2.INTER_LINEAR)
    return Mask.from_crop(back > 0.5, mask.top, mask.left, mask.size)
