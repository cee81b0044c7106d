"""Mosaic, blur and color augmentation, with static shapes so that a CUDA graph can replay it."""

import math
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from recipes.coco.optimization import compile_on_gpu
from recipes.coco.shards import Tiles

KERNEL_RADIUS = 31
MAX_TARGET_COUNT = 64


class Targets(NamedTuple):
    """The T objects of each of N mosaics. Boxes are xyxy on the canvas."""

    boxes: Tensor
    """(N, T, 4), clipped to the visible part of the object's image."""
    labels: Tensor
    """(N, T), -1 for padding."""
    mask_boxes: Tensor
    """(N, T, 4), not clipped. A mirrored object has x1 > x2."""
    mask_indices: Tensor


def sample_uniform(low: float, high: float, like: Tensor, *shape: int) -> Tensor:
    return torch.rand(len(like), *shape, device=like.device) * (high - low) + low


def build_grid(x: Tensor, y: Tensor) -> Tensor:
    """Return `grid_sample`'s (..., H, W, 2) grid for (..., W) and (..., H) coordinates."""
    return torch.stack(torch.broadcast_tensors(x[..., None, :], y[..., None]), -1)


@compile_on_gpu
def paint_tiles(
    images: Tensor, origin: Tensor, size: Tensor, start: Tensor, end: Tensor, canvas_size: int
) -> Tensor:
    """Draw (N, 4, S, S, 3) images, each within its cell, on (N, 3, C, C) canvases in 0..1."""
    centers = (torch.arange(canvas_size, device=images.device) + 0.5)[:, None]
    source = (centers - origin[:, :, None]) / size[:, :, None] * 2 - 1
    is_covered = (centers > start[:, :, None]) & (centers < end[:, :, None]) & (source.abs() <= 1)
    canvas = source.new_full((), 0.45 * 255)
    for index in range(4):
        grid = build_grid(*source[:, index].unbind(-1))
        tile = images[:, index].permute(0, 3, 1, 2).float()
        tile = F.grid_sample(tile, grid, padding_mode="border", align_corners=False)
        mask = is_covered[:, index, None, :, 0] & is_covered[:, index, :, None, 1]
        canvas = torch.where(mask[:, None], tile, canvas)
    return canvas / 255


def build_mosaics(
    tiles: Tiles, canvas_size: int, mosaic_probability: Tensor | float, log_zoom: float = 0
) -> tuple[Tensor, Targets]:
    """Place four tiles around a random point, or the first tile alone."""
    like = tiles.aspects
    is_mosaic = sample_uniform(0, 1, like, 1, 1) < mosaic_probability
    log_scale = torch.where(
        is_mosaic, sample_uniform(-0.7, 0.35, like, 4, 1), sample_uniform(-0.1, 0.5, like, 4, 1)
    )
    log_scale = log_scale + log_zoom + sample_uniform(-0.1, 0.1, like, 4, 2)
    size = canvas_size * tiles.aspects * log_scale.exp()
    quadrant = torch.arange(4, device=like.device)
    is_far = torch.stack([quadrant % 2, quadrant // 2], 1).bool()
    split = (canvas_size * sample_uniform(0.25, 0.75, like, 1, 2)).round()
    split = split.masked_fill(~is_mosaic, canvas_size)
    start, end = split * is_far, split * ~is_far + canvas_size * is_far
    origin = start + (end - start - size) * sample_uniform(0, 1, like, 4, 2)
    is_flipped = (sample_uniform(0, 1, like, 4, 1) < 0.5) & (quadrant[:2] == 0)
    origin, size = origin + size * is_flipped, torch.where(is_flipped, -size, size)

    corners = origin[:, :, None, None] + tiles.boxes.unflatten(-1, (2, 2)) * size[:, :, None, None]
    ordered = torch.stack([corners.amin(3), corners.amax(3)], 3)
    clipped = ordered.maximum(start[:, :, None, None]).minimum(end[:, :, None, None])
    clipped_size, full_size = (x[..., 1, :] - x[..., 0, :] for x in (clipped, ordered))
    clipped_area, full_area = (x[..., 0] * x[..., 1] for x in (clipped_size, full_size))
    is_visible = (clipped_size > 2).all(-1) & (clipped_area > 0.15 * full_area)
    labels = tiles.labels.masked_fill(~is_visible, -1).flatten(1)
    # A random order within the visible objects, so that the cap favors no quadrant.
    order = ((labels >= 0) + torch.rand_like(labels, dtype=torch.float32)).topk(MAX_TARGET_COUNT)[1]
    boxes, mask_boxes = (
        x.flatten(1, 2).flatten(2).gather(1, order[..., None].expand(-1, -1, 4))
        for x in (clipped, corners)
    )
    mask_indices = tiles.mask_indices.flatten(1).gather(1, order)
    targets = Targets(boxes, labels.gather(1, order), mask_boxes, mask_indices)
    return paint_tiles(tiles.images, origin, size, start, end, canvas_size), targets


def build_blur_kernels(count: int) -> Tensor:
    """Return defocus disks, Gaussians, streaks, camera trajectories and one-sided trails."""
    rng = np.random.default_rng(0)
    offsets = np.arange(-KERNEL_RADIUS, KERNEL_RADIUS + 1)
    radius, limits = np.hypot(offsets[:, None], offsets), [(offsets[0] - 0.5, offsets[-1] + 0.5)]
    kernels = []
    for index in range(count):
        kind = index % 5
        if kind == 0:
            kernel = np.clip(rng.uniform(1.5, 7.5) - radius + 0.5, 0, 1)
        elif kind == 1:
            kernel = np.exp(-(radius**2) / (2 * rng.uniform(0.8, 3.5) ** 2))
        else:
            angles = rng.uniform(0, 2 * math.pi) + np.cumsum(rng.normal(0, 0.2 * (kind == 3), 100))
            points = np.cumsum(np.stack([np.cos(angles), np.sin(angles)], 1), 0)
            points *= rng.uniform(5, 28) / 100
            exposure = np.ones(100)
            if kind == 4:  # The object stays at the trail's bright end.
                exposure = np.exp(-((np.linspace(0, 1, 100) / rng.uniform(0.2, 0.45)) ** 2) / 2)
            else:
                points -= points.mean(0)
            kernel = np.histogram2d(*points.T, len(offsets), 2 * limits, weights=exposure)[0]
            kernel = cv2.GaussianBlur(kernel, (3, 3), 0.4)
        kernels.append(kernel / kernel.sum())
    return torch.tensor(np.stack(kernels), dtype=torch.float32)


def apply_blur_kernels(images: Tensor, kernels: Tensor) -> Tensor:
    """Convolve each of (N, 3, C, C) images with a random one of `kernels`."""
    padded = F.pad(images, [KERNEL_RADIUS + 1] * 4, mode="replicate")
    size = padded.shape[-2:]
    kernels = kernels[torch.randint(len(kernels), (len(images),), device=images.device), None]
    blurred = torch.fft.irfft2(torch.fft.rfft2(padded) * torch.fft.rfft2(kernels, size), size)
    window = slice(2 * KERNEL_RADIUS + 1, 2 * KERNEL_RADIUS + 1 + images.shape[-1])
    return blurred[..., window, window]


def apply_zoom_blur(images: Tensor, step_count: int = 12) -> Tensor:
    """Average enlargements about the center, by factors from 1 to a random 1.04 to 1.3."""
    fractions = torch.arange(step_count, device=images.device) / (step_count - 1)
    factors = 1 + sample_uniform(0.04, 0.3, images, 1) * fractions
    size = images.shape[-1]
    axis = ((torch.arange(size, device=images.device) + 0.5) * 2 / size - 1) / factors[..., None]
    grid = build_grid(axis, axis).flatten(1, 2)
    copies = F.grid_sample(images, grid, padding_mode="border", align_corners=False)
    return copies.unflatten(2, (step_count, size)).mean(2)


def blur_batch(images: Tensor, boxes: Tensor, kernels: Tensor) -> Tensor:
    """Blur about a fifth of a batch: whole images, the first object of others, and by zooming."""
    count = max(len(images) // 32, 1)
    whole, partial, zoomed = images[: 9 * count // 2], images[-2 * count : -count], images[-count:]
    centers = (torch.arange(images.shape[-1], device=images.device) + 0.5)[:, None]
    box = boxes[-2 * count : -count, :1]
    # Opacity falls off around the box, as a moving object's trail does.
    ramps = ((centers - box[..., :2]).minimum(box[..., 2:] - centers) / 8 + 1).clamp(0, 1)
    opacity = (ramps[:, :, None, 1] * ramps[:, None, :, 0])[:, None]
    parts = [
        apply_blur_kernels(whole, kernels),
        images[len(whole) : -2 * count],
        partial.lerp(apply_blur_kernels(partial, kernels), opacity),
        apply_zoom_blur(zoomed),
    ]
    return torch.cat(parts)


@compile_on_gpu
def jitter_colors(images: Tensor) -> Tensor:
    """(N, 3, C, C) in 0..1 to (N, C, C, 3) in 0..255, as the networks take them."""

    def sample_factor(low: float, high: float, channels: int = 1) -> Tensor:
        return sample_uniform(low, high, images, channels, 1, 1)

    # Sharpening offsets the enlargement of the 256-pixel sources.
    detail = images - F.avg_pool2d(images, 3, 1, 1, count_include_pad=False)
    images = images + sample_factor(-1, 2).clamp(min=0) * detail
    gray = images.mean(1, keepdim=True)
    images = gray + (images - gray) * sample_factor(0.55, 1.4)
    images = (images - 0.45) * sample_factor(0.8, 1.2) + 0.45
    images = images * sample_factor(0.7, 1.25) * sample_factor(0.95, 1.05, 3)
    images = images + torch.randn_like(images) * sample_factor(-0.02, 0.03).clamp(min=0)
    return (255 * images.clamp(0, 1)).permute(0, 2, 3, 1).contiguous()
