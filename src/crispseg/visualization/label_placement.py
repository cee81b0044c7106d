"""Label placement for overlays: inside the image and without overlaps."""

from functools import lru_cache

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from crispseg.structures import Instances, Mask
from crispseg.visualization.text import can_render_text, render_text

Color = tuple[int, int, int]

_TEXT_COLOR = (17, 20, 28)
_MAX_NAME_LENGTH = 32
_MAX_OCCLUSION = 0.5  # Of instances' boxes, summed; a label that covers more is omitted.
_DENSE_CLUSTER_SIZE = 10  # More small instances of one class than this share one label.


def draw_labels(
    canvas: Image.Image,
    instances: Instances,
    masks: list[Mask],
    colors: list[Color],
    font_size: int,
) -> None:
    """Label each instance, by descending score. `font_size` is in pixels.

    A label that does not fit omits its score, and then is skipped. A dense cluster gets one label.
    """
    boxes = np.array([mask.box for mask in masks]).reshape(-1, 4)
    label_boxes = np.zeros((0, 4), np.int64)
    show_scores = (instances.scores < 1).any()  # Ground truth always scores 1.
    is_clustered, labeled_clusters = _find_dense_clusters(instances, masks, font_size), set[int]()
    for index in np.argsort(-instances.scores, kind="stable"):
        label = int(instances.labels[index])
        track = "" if instances.track_ids is None else f" #{instances.track_ids[index]}"
        name = _get_display_name(instances, label) + track
        texts = [f"{name} {instances.scores[index]:.0%}", name] if show_scores else [name]
        if is_clustered[index] and label in labeled_clusters:
            texts = track.split()  # The track id is still informative.
        for text in texts:
            text_mask = render_text(text, font_size)
            label_size = _get_label_size(text_mask, font_size)
            label_box = _select_position(
                _generate_candidates(masks[index], label_size), canvas.size, label_boxes, boxes
            )
            if label_box is not None:
                left, top = label_box[:2].tolist()
                canvas.paste(colors[index], (left, top), _render_rounded_rectangle(*label_size))
                canvas.paste(
                    _TEXT_COLOR, (left + (label_size[0] - text_mask.width) // 2, top), text_mask
                )
                label_boxes = np.vstack((label_boxes, label_box))
                if is_clustered[index]:
                    labeled_clusters.add(label)
                break


def _find_dense_clusters(
    instances: Instances, masks: list[Mask], font_size: int
) -> NDArray[np.bool_]:
    """Mark instances under twice their label's area, in each class that has many of them."""
    areas = np.array([mask.area for mask in masks])
    is_clustered = np.zeros(len(masks), bool)
    for label in np.flatnonzero(np.bincount(instances.labels) > _DENSE_CLUSTER_SIZE).tolist():
        width, height = _get_label_size(
            render_text(_get_display_name(instances, label), font_size), font_size
        )
        is_small = (instances.labels == label) & (areas < 2 * width * height)
        if is_small.sum() > _DENSE_CLUSTER_SIZE:
            is_clustered |= is_small
    return is_clustered


def _get_label_size(text_mask: Image.Image, font_size: int) -> tuple[int, int]:
    return text_mask.width + 2 * round(0.4 * font_size), text_mask.height


def _get_display_name(instances: Instances, label: int) -> str:
    name = " ".join(instances.classes[label].split())
    if len(name) > _MAX_NAME_LENGTH:
        name = name[: _MAX_NAME_LENGTH - 3] + "..."
    return name if name and can_render_text(name) else f"class {label}"


def _generate_candidates(mask: Mask, label_size: tuple[int, int]) -> NDArray[np.int64]:
    """Return (K, 4) boxes of `label_size` adjacent to the instance, best first."""
    width, height = label_size
    gap = max(1, height // 8)
    left, top, right, bottom = mask.box
    top_x, bottom_x = (left + np.flatnonzero(mask.crop[row]).mean() for row in (0, -1))
    left_y, right_y = (top + np.flatnonzero(mask.crop[:, column]).mean() for column in (0, -1))
    above, below = top - gap - height / 2, bottom + gap + height / 2
    x_offset = (width - height) / 2
    centers: list[tuple[float, float]] = [
        (x + shift, y)
        for shift in (0, x_offset, -x_offset)
        for x, y in ((top_x, above), (bottom_x, below))
    ]
    centers += [(right + gap + width / 2, right_y), (left - gap - width / 2, left_y)]
    if mask.area > 3 * width * height:
        x, y = _find_innermost_point(mask)
        inside = [(x, y + rows * (height + gap)) for rows in (0, -1, 1)]
        # Inside a large instance, a label occludes little and is unambiguous.
        centers = inside + centers if mask.area > 10 * width * height else centers + inside
    corners = np.rint(np.array(centers) - (width / 2, height / 2)).astype(np.int64)
    return np.hstack((corners, corners + label_size))


def _find_innermost_point(mask: Mask) -> tuple[int, int]:
    """Return the (x, y) farthest from the edge; a centroid can fall outside a curved object."""
    step = max(1, min(mask.crop.shape) // 32)
    coarse = cv2.copyMakeBorder(
        mask.crop[::step, ::step].astype(np.uint8), 1, 1, 1, 1, cv2.BORDER_CONSTANT
    )
    x, y = cv2.minMaxLoc(cv2.distanceTransform(coarse, cv2.DIST_L2, 3))[3]
    return mask.left + (x - 1) * step, mask.top + (y - 1) * step


def _select_position(
    candidates: NDArray[np.int64],
    image_size: tuple[int, int],
    label_boxes: NDArray[np.int64],
    instance_boxes: NDArray[np.int64],
) -> NDArray[np.int64] | None:
    """Return the candidate that avoids `label_boxes` and least occludes `instance_boxes`."""
    label_size = candidates[0, 2:] - candidates[0, :2]
    if (label_size > image_size).any():
        return None
    corners = np.minimum(np.maximum(candidates[:, :2], 0), image_size - label_size)
    displacement = np.abs(corners - candidates[:, :2]) / label_size
    candidates = np.hstack((corners, corners + label_size))
    areas = (instance_boxes[:, 2:] - instance_boxes[:, :2]).prod(axis=1)
    occlusion = (_compute_intersections(candidates, instance_boxes) / areas).sum(axis=1)
    cost = occlusion + 0.03 * np.arange(len(candidates)) + 0.2 * displacement[:, 1]
    cost[
        _compute_intersections(candidates, label_boxes + np.array([-1, -1, 1, 1])).any(axis=1)
        | (occlusion > _MAX_OCCLUSION)
    ] = np.inf
    return candidates[cost.argmin()] if cost.min() < np.inf else None


def _compute_intersections(
    first: NDArray[np.int64], second: NDArray[np.int64]
) -> NDArray[np.int64]:
    sizes = np.minimum(first[:, None, 2:], second[:, 2:]) - np.maximum(
        first[:, None, :2], second[:, :2]
    )
    return np.maximum(sizes, 0).prod(axis=2)


@lru_cache(maxsize=256)
def _render_rounded_rectangle(width: int, height: int) -> Image.Image:
    """Return a label's alpha mask, supersampled because Pillow does not anti-alias."""
    large = Image.new("L", (3 * width, 3 * height))
    bounds = (0, 0, large.width - 1, large.height - 1)
    ImageDraw.Draw(large).rounded_rectangle(bounds, radius=0.8 * height, fill=240)
    return large.reduce(3)
