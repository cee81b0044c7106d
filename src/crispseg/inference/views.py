"""Coarse logits for anyone's boxes, from a few views of the photo through MobileNet."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from crispseg.inference.patch import Patch
from crispseg.inference.prompts import STRIDE, coarse_masks, input_size
from crispseg.inference.pyramid import Box, Pyramid
from crispseg.inference.runtimes.graph import Graph

SMALLEST_SIDE = 32
"""A box that the backbone would see as fewer pixels is looked at closer, if the photo has more."""
CONTEXT = 64
"""A close-up reaches this many of the backbone's pixels past its boxes."""


@dataclass(frozen=True)
class View:
    size: int
    """The long side at which a 4:3 photo is seen."""
    mirrored: bool = False


def close_ups(boxes: NDArray, photo_size: tuple[int, int], scale: float) -> dict[tuple, list[int]]:
    """Group rows by (zoom, x, y): the part of a zoom×zoom grid that holds each box's centre."""
    most = max(math.floor(-math.log2(scale)), 0)
    sides = (boxes[:, 2:] - boxes[:, :2]).max(1)
    zooms = 2 ** np.ceil(np.log2(SMALLEST_SIDE / scale / sides)).clip(0, most)
    parts = (boxes[:, :2] + boxes[:, 2:]) / 2 / photo_size[::-1] * zooms[:, None]
    groups = defaultdict(list)
    for row, key in enumerate(np.c_[zooms, parts].astype(int).tolist()):
        groups[tuple(key)].append(row)
    return groups


class Viewer:
    def __init__(self, backbone: Graph, head: Graph) -> None:
        self._backbone, self._head = backbone, head

    def __call__(
        self, photo: Pyramid, boxes: NDArray, views: Sequence[View], style: float
    ) -> list[Patch]:
        """The mean logits over `views` for each xyxy box, which must lie on the photo."""
        sizes = [input_size(photo.size, view.size) for view in views]
        scale = math.sqrt(math.prod(sizes[0]) / math.prod(photo.size))
        patches: dict[int, Patch] = {}
        for (zoom, _, _), rows in close_ups(boxes, photo.size, scale).items():
            part, corner = photo, np.zeros(2, int)
            if zoom > 1:
                reach = CONTEXT / scale / zoom
                corner = (boxes[rows, :2].min(0) - reach).clip(0).astype(int)
                right, bottom = np.ceil(boxes[rows, 2:].max(0) + reach).astype(int)
                part = Pyramid(photo[0][corner[1] : bottom, corner[0] : right])
            shift, share = np.tile(corner, 2), zoom * np.divide(part.size, photo.size)
            seen = [
                self._look(part, boxes[rows] - shift, share * size, view.mirrored, style)
                for view, size in zip(views, sizes, strict=True)
            ]
            for row, first, *others in zip(rows, *seen, strict=True):
                logits = [
                    x.sample(x.in_cells(1, *first.box), first.shape) for x in (first, *others)
                ]
                patches[row] = Patch(np.mean(logits, 0), tuple((first.box + shift).tolist()))
        return [patches[row] for row in range(len(boxes))]

    def _look(
        self, photo: Pyramid, boxes: NDArray, wanted: NDArray, mirrored: bool, style: float
    ) -> list[Patch]:
        height, width = (STRIDE * max(round(side / STRIDE), 1) for side in wanted)
        pixels, across = photo.resized((height, width)), photo.size[1]
        if mirrored:
            pixels, photo = cv2.flip(pixels, 1), _Mirrored(photo)
            boxes = _mirror(boxes, across)
        shares = (boxes / (photo.size[::-1] * 2)).astype(np.float32)
        maps, hints = self._backbone(pixels[None]), np.zeros(len(boxes), np.int64)
        patches, _ = coarse_masks(self._head, maps, photo, (height, width), shares, hints, style)
        if not mirrored:
            return patches
        return [Patch(cv2.flip(x.logits, 1), tuple(_mirror(x.box, across))) for x in patches]


def _mirror(boxes: NDArray | Box, width: int) -> NDArray:
    return np.asarray(boxes)[..., [2, 1, 0, 3]] * (-1, 1, -1, 1) + (width, 0, width, 0)


class _Mirrored(Pyramid):
    """A photo's windows as in a mirror, without a second copy of the photo."""

    def __init__(self, photo: Pyramid) -> None:
        self._photo, self.size = photo, photo.size

    def window(self, box: Box, side: int) -> NDArray[np.uint8]:
        return self._photo.window(tuple(_mirror(box, self.size[1])), side)[:, ::-1]
