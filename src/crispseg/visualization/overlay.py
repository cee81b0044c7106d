"""Instances drawn over their image: a translucent fill, a contour and a label."""

import math
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from crispseg.structures import Instances, Mask
from crispseg.visualization.label_placement import Color, draw_labels

# Light enough for dark text, and ordered so that consecutive hues are far apart.
PALETTE: tuple[Color, ...] = (
    (56, 189, 248),
    (251, 146, 60),
    (74, 222, 128),
    (244, 114, 182),
    (250, 214, 51),
    (167, 139, 250),
    (45, 226, 205),
    (255, 107, 107),
    (176, 236, 66),
    (226, 121, 249),
    (112, 156, 255),
    (255, 196, 150),
)
FILL_OPACITY = 0.36
LARGE_FONT_SIZE = 64  # Above a 4K frame's, so that labels keep one size throughout a video.


def draw_overlay(image: NDArray[np.uint8], instances: Instances) -> Image.Image:
    """Return a copy of `image` with `instances` drawn. An empty mask is drawn as its box."""
    canvas = Image.fromarray(image)
    scale = math.sqrt(canvas.width * canvas.height / (640 * 480))
    stroke_width = max(1, round(1.6 * scale))
    masks = [
        mask if mask.area else _create_box_mask(box, instances.size)
        for mask, box in zip(instances.masks, instances.boxes, strict=True)
    ]
    order = [index for index, mask in enumerate(masks) if mask.area]
    order.sort(key=lambda index: -masks[index].area)  # Small objects go on top.
    instances, masks = instances[order], [masks[index] for index in order]
    ids = instances.track_ids  # A tracked object keeps its color from frame to frame.
    colors = _assign_colors(masks) if ids is None else [PALETTE[x % len(PALETTE)] for x in ids]
    for mask, color, is_filled in zip(masks, colors, instances.areas > 0, strict=True):
        # The full stroke_width width would cover a small object.
        width = max(1, min(stroke_width, math.isqrt(mask.area) // 16))
        alpha = _compute_alpha(mask.crop, width, FILL_OPACITY if is_filled else 0)
        canvas.paste(color, mask.box, Image.fromarray(alpha))
    # In a very large image, labels that scale with the image would cover small objects.
    median_size = math.isqrt(masks[len(masks) // 2].area) if masks else 0
    font_size = min(max(11, round(12 * scale)), max(LARGE_FONT_SIZE, median_size // 4))
    draw_labels(canvas, instances, masks, colors, font_size)
    return canvas


def _create_box_mask(box: NDArray[np.float32], size: tuple[int, int]) -> Mask:
    left, top, right, bottom = np.nan_to_num(box).round().clip(0, size[::-1] * 2).astype(int)
    return Mask.from_crop(
        np.ones((max(bottom - top, 0), max(right - left, 0)), bool), top, left, size
    )


def _assign_colors(masks: list[Mask]) -> list[Color]:
    """Cycle through the palette, skipping the colors of instances whose boxes overlap."""
    boxes = np.array([mask.box for mask in masks]).reshape(-1, 4)
    color_indices = np.zeros(len(masks), np.int64)
    for index, box in enumerate(boxes):
        is_overlapping = ((boxes[:index, :2] <= box[2:]) & (boxes[:index, 2:] >= box[:2])).all(
            axis=1
        )
        use_counts = np.bincount(color_indices[:index][is_overlapping], minlength=len(PALETTE))
        candidates = (np.arange(len(PALETTE)) + index) % len(PALETTE)
        color_indices[index] = candidates[use_counts[candidates].argmin()]
    return [PALETTE[index] for index in color_indices]


def _compute_alpha(crop: NDArray[np.bool_], stroke_width: int, fill_opacity: float) -> NDArray[Any]:
    """Return 8-bit alpha: opaque along the inner contour, `fill_opacity` inside it."""
    opaque = crop.view(np.uint8) * np.uint8(255)
    # An erosion by a square and then a diamond is one by an octagon: nearly a disk, and faster.
    square = round(0.41 * stroke_width)
    inner: Any = opaque
    for element, steps in (cv2.MORPH_RECT, square), (cv2.MORPH_CROSS, stroke_width - square):
        inner = cv2.erode(
            inner, cv2.getStructuringElement(element, (3, 3)), iterations=steps, borderValue=0
        )
    # No pixel of the mask fades below a half, so thin lines show, and none outside it is touched.
    outer = cv2.min(cv2.max(_antialias_mask(opaque), opaque >> 1), opaque)
    return cv2.addWeighted(outer, 1, _antialias_mask(inner), fill_opacity - 1, 0)


def _antialias_mask(opaque: NDArray[Any]) -> NDArray[Any]:
    """Smooth jagged edges. A straight edge blurs to 1/4 and 3/4, rescaled here to 0 and 1."""
    blurred = cv2.GaussianBlur(opaque, (3, 3), 0, borderType=cv2.BORDER_CONSTANT)
    return cv2.addWeighted(blurred, 2.03, blurred, 0, -131)
