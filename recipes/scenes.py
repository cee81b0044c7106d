"""Training scenes: a photo scaled, turned and cropped, with objects pasted on and then degraded.

A pasted object's edge is known exactly at any size, which no label of a real photo is.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from crispseg.structures.windows import OUTSIDE
from recipes.labels import Source
from recipes.store import Store

CANVAS = 544
PASTES = 2


def uniform(low: float, high: float, *shape: int) -> Tensor:
    return torch.empty(shape).uniform_(low, high)


def chance(probability: float, *shape: int) -> Tensor:
    return torch.rand(shape) < probability


def lattice(boxes: Tensor, side: int) -> Tensor:
    """The centres (x, y) of a side×side grid over each of (M, 4) boxes: (M, side, side, 2)."""
    steps = (torch.arange(side) + 0.5) / side
    shares = torch.stack(torch.meshgrid(steps, steps, indexing="xy"), -1)
    return boxes[:, None, None, :2] + shares * (boxes[:, 2:] - boxes[:, :2])[:, None, None]


def transform(affine: Tensor, points: Tensor) -> Tensor:
    """Apply (M, 2, 3) maps to (M, H, W, 2) points."""
    affine = affine[:, None, None]
    return affine[..., 0] * points[..., :1] + affine[..., 1] * points[..., 1:] + affine[..., 2]


def read(maps: Tensor, points: Tensor) -> Tensor:
    """Read square (M, C, S, S) maps bilinearly at (M, H, W, 2) points, given in their pixels."""
    grid = points * (2 / maps.shape[-1]) - 1
    return F.grid_sample(maps, grid, align_corners=False)


@dataclass(frozen=True)
class Scenes:
    """N scenes of L layers each: the photo, then the pasted objects from back to front."""

    pixels: Tensor
    """(N, 3, CANVAS, CANVAS) in 0..255."""
    anchors: Tensor
    """(N, L): the object that placed each layer."""
    present: Tensor
    """(N, L): whether the layer is drawn."""
    to_photo: Tensor
    """(N, L, 2, 3): from the canvas to the layer's photo."""
    to_canvas: Tensor
    visible: Tensor
    """(N, L, CANVAS, CANVAS): the share of each pixel that no later layer hides."""
    sharpness: Tensor
    """(N, L): the gain that makes an enlarged mask's edge one canvas pixel wide."""

    def read_masks(self, store: Store, objects: Tensor, layers: Tensor, points: Tensor) -> Tensor:
        """What shows of (N, K) objects at (N·K, S, S, 2) canvas points."""
        count, side = len(objects), points.shape[1]
        scene = torch.arange(count)[:, None]
        inside = transform(self.to_photo[scene, layers].flatten(0, 1), points)
        masks = store.read_masks(objects.flatten(), inside)
        masks = _sharpened(masks, self.sharpness[scene, layers].flatten())
        visible = read(self.visible, points.view(count, -1, side, 2))
        visible = visible.unflatten(2, (-1, side))[scene, layers, torch.arange(layers.shape[1])]
        return masks * visible.flatten(0, 1)


def _sharpened(masks: Tensor, gain: Tensor) -> Tensor:
    return ((masks - 0.5) * gain[:, None, None] + 0.5).clamp(0, 1)


def _placements(store: Store, anchors: Tensor, augment: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Maps from canvas to photo and back, and their scales, for (N, L) anchors."""
    shape = anchors.shape
    boxes, sizes = store.boxes[anchors], store.sizes[store.photos[anchors]]
    centres, longest = (boxes[..., :2] + boxes[..., 2:]) / 2, (boxes[..., 2:] - boxes[..., :2])
    pasted = torch.arange(shape[1]) > 0
    fitted = CANVAS / sizes.prod(-1).sqrt()  # The scale at which prediction sees this photo.
    wanted = uniform(math.log(32), math.log(420), *shape).exp() / longest.amax(-1)
    scale = fitted * (augment * uniform(math.log(0.55), math.log(1.6), *shape)).exp()
    scale = torch.where(pasted, wanted.clamp(0.45, 3), scale)
    stretch = (augment * uniform(-0.12, 0.12, *shape)).exp()
    mirror = 1 - 2 * chance(0.5 * augment, *shape)
    angle = uniform(-0.3, 0.3, *shape) * chance(0.4 * augment, *shape) * (1 + pasted)
    turn = torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], -1).view(*shape, 2, 2)
    axes = torch.stack([scale * stretch * mirror, scale / stretch], -1)

    # The photo is shifted towards its anchor, but never far off the canvas.
    reach = CANVAS / 2 / axes.abs()
    slack = (sizes / 2 - reach).abs() + 16 * augment
    shift = centres - sizes / 2 + reach * uniform(-0.7, 0.7, *shape, 2)
    centres = torch.where(pasted[:, None], centres, sizes / 2 + shift.clamp(-slack, slack))
    targets = CANVAS * (0.5 + pasted[:, None] * uniform(-0.4, 0.4, *shape, 2))

    def affine(linear: Tensor, origin: Tensor, image: Tensor) -> Tensor:
        return torch.cat([linear, (image - (linear * origin[..., None, :]).sum(-1))[..., None]], -1)

    to_photo = affine(turn.mT / axes[..., None], targets, centres)
    return to_photo, affine(turn * axes[..., None, :], centres, targets), scale


def compose(store: Store, weights: Tensor, count: int, augment: bool = True) -> Scenes:
    """Draw `count` scenes from the objects that have a weight."""
    layers = 1 + PASTES
    pasteable = weights * (store.sources != Source.DATASET) * (store.areas > 600) + 1e-9
    anchors = torch.cat(
        [
            (weights / store.counts[store.photos].sqrt()).multinomial(count, True)[:, None],
            pasteable.multinomial(count * PASTES, True).view(count, PASTES),
        ],
        1,
    )
    present = chance(0.35 * augment, count, layers) | (torch.arange(layers) == 0)
    to_photo, to_canvas, scale = _placements(store, anchors, augment)
    sharpness = (2 * scale).clamp(min=1.5)

    canvas = lattice(CANVAS * (torch.arange(4) >= 2).float()[None], CANVAS)
    points = transform(to_photo.flatten(0, 1), canvas)
    photos = store.photos[anchors]
    colours = read(store.images[photos.flatten()].permute(0, 3, 1, 2).float(), points)
    colours, points = colours.unflatten(0, (count, layers)), points.unflatten(0, (count, layers))
    sizes = store.sizes[photos[:, 0]][:, None, None]
    on_photo = ((points[:, 0] >= 0.5) & (points[:, 0] <= sizes - 0.5)).all(-1)
    pixels, visible = colours[:, 0], [on_photo.float()]
    for layer in range(1, layers):
        alpha = store.read_masks(anchors[:, layer], points[:, layer])
        alpha = _sharpened(alpha, sharpness[:, layer]) * present[:, layer, None, None] * on_photo
        pixels = torch.lerp(pixels, colours[:, layer], alpha[:, None])
        visible = [below * (1 - alpha) for below in visible] + [on_photo.float()]
    if augment:
        pixels = _recoloured(_blurred(pixels))
    outside = torch.stack([torch.full((1, 1), float(value)) for value in OUTSIDE])
    pixels = torch.where(on_photo[:, None], pixels, outside)
    return Scenes(pixels, anchors, present, to_photo, to_canvas, torch.stack(visible, 1), sharpness)


def _blurred(pixels: Tensor) -> Tensor:
    """Blur a fifth of the scenes with centred discs and streaks, so that labels stay true."""
    count = max(len(pixels) // 5, 1)
    y, x = torch.meshgrid(torch.arange(-10.0, 11), torch.arange(-10.0, 11), indexing="ij")
    angle, strength = uniform(0, math.pi, count, 1, 1), torch.rand(count, 1, 1) ** 2
    along, across = x * angle.cos() + y * angle.sin(), y * angle.cos() - x * angle.sin()
    disc = (1.5 + 5.5 * strength - x.hypot(y)).clamp(0, 1)
    streak = (2 + 9 * strength - along.abs()).clamp(0, 1) * (1 - across.abs()).clamp(min=0)
    kernels = torch.where(chance(0.6, count, 1, 1), disc, streak)
    kernels = (kernels / kernels.sum((1, 2), keepdim=True)).repeat_interleave(3, 0)[:, None]
    padded = F.pad(pixels[:count], (10,) * 4, "replicate").flatten(0, 1)[None].contiguous()
    blurred = F.conv2d(padded, kernels, groups=3 * count)[0].unflatten(0, (count, 3))
    return torch.cat([blurred, pixels[count:]])


def _recoloured(pixels: Tensor) -> Tensor:
    each = (len(pixels), 1, 1, 1)
    grey = pixels.mean(1, keepdim=True)
    pixels = torch.lerp(grey, pixels, uniform(0.6, 1.4, *each) * chance(0.95, *each))
    pixels = torch.lerp(grey.mean((2, 3), keepdim=True), pixels, uniform(0.7, 1.3, *each))
    pixels = pixels * uniform(0.7, 1.25, *each) * uniform(0.9, 1.1, len(pixels), 3, 1, 1)
    return (pixels + torch.randn_like(pixels) * 7 * torch.rand(each) ** 3).clamp(0, 255)
