"""A contact sheet of annotated images, which reveals shifted or rotated annotations."""

import math
from collections.abc import Sequence

import cv2
import numpy as np
from PIL import Image

from crispseg.datasets.sample import Sample
from crispseg.datasets.shapes import Annotation
from crispseg.structures import Instances, Mask
from crispseg.visualization.text import can_render_text, render_text

_MAX_IMAGES, _MAX_COLUMNS = 20, 5
_TILE_SIZE, _GAP, _CAPTION_HEIGHT = 400, 6, 20
_BACKGROUND_COLOR, _TEXT_COLOR = (24, 26, 32), (226, 230, 238)


def draw_contact_sheet(samples: Sequence[Sample], classes: Sequence[str]) -> Image.Image:
    """Draw up to 20 images, selected to resized many classes and the whole dataset."""
    selected = _select_samples(samples)
    columns = max(min(_MAX_COLUMNS, math.ceil(math.sqrt(len(selected)))), 1)
    long_side = _TILE_SIZE if columns > 2 else 2 * _TILE_SIZE
    tiles = [draw_sample(sample, classes, long_side) for sample in selected]
    rows = [tiles[start : start + columns] for start in range(0, len(tiles), columns)]
    tops = np.cumsum([_GAP] + [max(t.height for t in row) + _CAPTION_HEIGHT + _GAP for row in rows])
    sheet = Image.new(
        "RGB", (columns * (long_side + _GAP) + _GAP, int(tops[-1])), _BACKGROUND_COLOR
    )
    for index, (sample, tile) in enumerate(zip(selected, tiles, strict=True)):
        left, top = _GAP + index % columns * (long_side + _GAP), int(tops[index // columns])
        name = (
            sample.path.name if can_render_text(sample.path.name) else ascii(sample.path.name)[1:-1]
        )
        caption = render_text(f"{name[-40:]} ({len(sample.objects)})", 13)
        sheet.paste(_TEXT_COLOR, (left, top), caption.crop((0, 0, long_side, caption.height)))
        sheet.paste(tile, (left, top + _CAPTION_HEIGHT))
    return sheet


def _select_samples(samples: Sequence[Sample]) -> list[Sample]:
    """From each of 20 ranges of `samples`, select the image with the most new classes."""
    selected: list[Sample] = []
    seen_labels: set[int] = set()
    count = min(_MAX_IMAGES, len(samples))
    for index in range(count):
        candidates = samples[index * len(samples) // count : (index + 1) * len(samples) // count]
        best = max(
            candidates,
            key=lambda s: (len({o.label for o in s.objects} - seen_labels), any(s.objects)),
        )
        seen_labels.update(annotation.label for annotation in best.objects)
        selected.append(best)
    return selected


def draw_sample(sample: Sample, classes: Sequence[str], long_side: int) -> Image.Image:
    """Resize to `long_side` before drawing, so that contours and labels stay sharp."""
    height, width = (max(round(length * long_side / max(sample.size)), 1) for length in sample.size)
    image = cv2.resize(sample.pixels(), (width, height), interpolation=cv2.INTER_AREA)
    scale = np.array([width / sample.size[1], height / sample.size[0]] * 2)
    objects = sample.objects
    instances = Instances(
        boxes=(np.reshape([o.box for o in objects], (-1, 4)) * scale).astype(np.float32),
        scores=np.ones(len(objects), np.float32),
        labels=np.arange(len(objects)),
        masks=tuple(_resize_mask(o, scale, (height, width)) for o in objects),
        classes=tuple(
            ("void" if o.is_void else classes[o.label]) + " (ignored)" * o.crowd for o in objects
        ),
        size=(height, width),
    )
    return instances.draw(image)


def _resize_mask(annotation: Annotation, scale: np.ndarray, size: tuple[int, int]) -> Mask:
    """Resize the mask. A box-only annotation gets an empty one, which is drawn as its box."""
    mask = annotation.mask()
    if not annotation.has_mask or not mask.area:
        return Mask.from_crop(np.zeros((0, 0)), 0, 0, size)
    left, top, right, bottom = np.rint(mask.box * scale).astype(int)
    extent = (max(right - left, 1), max(bottom - top, 1))
    resized = cv2.resize(
        mask.crop.view(np.uint8) * np.uint8(255), extent, interpolation=cv2.INTER_AREA
    )
    return Mask.from_crop(resized > 96, top, left, size)
