"""What the head is asked and should answer: boxes as wrong as a detector's, and their masks."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from crispseg.structures.windows import OUTSIDE, WINDOW_SIDE, margins
from crispseg.training.windows import crop
from recipes.labels import Source
from recipes.scenes import CANVAS, Scenes, chance, lattice, transform, uniform
from recipes.store import Store


@dataclass(frozen=True)
class Prompts:
    """K objects in each of N scenes, M = N·K in all."""

    objects: Tensor
    """(N, K) rows of the store."""
    layers: Tensor
    boxes: Tensor
    """(N, K, 4) on the canvas, as are `windows`."""
    windows: Tensor
    pixels: Tensor
    """(M, 64, 64, 3)."""
    hints: Tensor
    style: Tensor
    targets: Tensor
    """(M, 1, 64, 64): the share of each cell that the object covers."""
    beyond: Tensor
    """(M,): the object's area outside its window, in cells."""
    usable: Tensor
    """(M,): 0 where too little of the object shows."""


def _bounds(affine: Tensor, boxes: Tensor) -> Tensor:
    """The upright boxes around (M, 4) boxes after (M, 2, 3) maps."""
    x, y = boxes[:, None, 0::2].expand(-1, 2, 2), boxes[:, 1::2, None].expand(-1, 2, 2)
    corners = transform(affine, torch.stack([x, y], -1))
    return torch.cat([corners.amin((1, 2)), corners.amax((1, 2))], 1)


def _sides(boxes: Tensor) -> Tensor:
    return boxes[..., 2:] - boxes[..., :2]


def _choose(store: Store, weights: Tensor, scenes: Scenes, each: int) -> tuple[Tensor, ...]:
    """Draw objects that are on the canvas. Returns their rows, layers and loose boxes."""
    count, depth = scenes.anchors.shape
    photos, slots = store.photos[scenes.anchors[:, :1]], torch.arange(store.most)
    rows = store.firsts[photos] + slots.minimum(store.counts[photos] - 1)
    odds = torch.cat([weights[rows] * (slots < store.counts[photos]), 2 * scenes.present[:, 1:]], 1)
    rows = torch.cat([rows, scenes.anchors[:, 1:]], 1)
    layers = torch.cat([0 * slots, torch.arange(1, depth)]).expand(count, -1)
    affine = scenes.to_canvas[torch.arange(count)[:, None], layers].flatten(0, 1)
    whole = _bounds(affine, store.boxes[rows.flatten()]).view(count, -1, 4)
    shown = whole.clamp(0, CANVAS)
    odds = odds * (_sides(shown).prod(-1) > 0.3 * _sides(whole).prod(-1)) + 1e-9
    picks = odds.multinomial(each, True)
    return rows.gather(1, picks), layers.gather(1, picks), shown.take_along_dim(picks[..., None], 1)


def draw_prompts(store: Store, weights: Tensor, scenes: Scenes, each: int, noise: float) -> Prompts:
    objects, layers, loose = _choose(store, weights, scenes, each)
    count, loose = len(objects), loose.flatten(0, 1)

    # Cropping and pasting change an object's box, so measure it from what shows.
    points = lattice(loose, 96)
    shown = scenes.read_masks(store, objects, layers, points)
    cell, solid = _sides(loose) / 96, (shown > 0.4)[..., None]
    first = torch.where(solid, points, CANVAS).amin((1, 2)) - cell / 2
    last = torch.where(solid, points, 0).amax((1, 2)) + cell / 2
    area = shown.sum((1, 2)) * cell.prod(-1)
    linear = scenes.to_canvas[torch.arange(count)[:, None], layers].flatten(0, 1)
    zoom = (linear[:, 0, 0] * linear[:, 1, 1] - linear[:, 0, 1] * linear[:, 1, 0]).abs()
    usable = (area > 12) & (area > 0.2 * zoom * store.areas[objects.flatten()])
    usable &= (last > first).all(1)
    tight = torch.where(usable[:, None], torch.cat([first, last], 1), loose)

    total = len(tight)
    spread = (0.035 * _sides(tight) + 1.3).repeat(1, 2) * noise
    spread = spread * (0.6 * torch.randn(total, 1)).exp() * uniform(0, 1.6, total, 1).clamp(max=1)
    boxes = (tight + spread * torch.randn(total, 4)).clamp(0, CANVAS)
    boxes = torch.cat([boxes[:, :2], boxes[:, 2:].maximum(boxes[:, :2] + 2)], 1)
    margin = margins(_sides(boxes))
    windows = boxes + torch.cat([-margin, margin], 1)

    targets = scenes.read_masks(store, objects, layers, lattice(windows, 2 * WINDOW_SIDE))
    targets = F.avg_pool2d(targets[:, None], 2)
    cells = area / (_sides(windows) / WINDOW_SIDE).prod(-1)
    outside = torch.stack([torch.full((1, 1), float(value)) for value in OUTSIDE])
    windows = windows.view(count, each, 4)
    pixels = crop(scenes.pixels - outside, windows, WINDOW_SIDE) + outside
    return Prompts(
        objects=objects,
        layers=layers,
        boxes=boxes.view(count, each, 4),
        windows=windows,
        pixels=pixels.permute(0, 2, 3, 1).contiguous(),
        hints=store.hints[objects.flatten()],
        style=(store.sources[objects.flatten()] == Source.DATASET).float(),
        targets=targets,
        beyond=(cells - targets.sum((1, 2, 3))).clamp(min=0),
        usable=usable.float(),
    )


def sometimes_without(hints: Tensor) -> Tensor:
    """Hide the class from a third of the prompts, so that the head also works without one."""
    return hints * chance(2 / 3, len(hints))
