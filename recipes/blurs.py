"""Blur as cameras make it: of many shapes, not always everywhere, and under noise and JPEG."""

import math

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from crispseg.media.kernels import Kernel, disc, gaussian, streak

Pixels = NDArray[np.uint8]
Floats = NDArray[np.float32]
INNER = np.s_[16:-16, 16:-16]
"""A real photo's edge is blurred with what lies beyond it, and not with its own mirror image."""


def _kernel(random: Generator, radius: float) -> Kernel:
    kind, angle = random.random(), random.uniform(0, 2 * math.pi)
    if kind < 0.3:
        return disc(radius)
    if kind < 0.42:
        return gaussian(radius / 2.5)
    if kind < 0.5:  # A pan or a tilt.
        return streak(3.5 * radius, math.pi / 2 * random.integers(2))
    if kind < 0.65:
        return streak(3.5 * radius, angle)
    return streak(3.5 * radius, angle, random.normal(0, 1.2), random.normal(0, 1.8))


def _patches(random: Generator, size: tuple[int, ...]) -> Floats:
    """(H, W, 1) weights that are 1 on some large parts of a photo, and 0 on the others."""
    hills = cv2.resize(random.normal(0.3, 1, (3, 3)).astype(np.float32), size[1::-1])
    return (6 * hills[..., None] + 0.5).clip(0, 1)


def rippled(pixels: Pixels, random: Generator, reach: float) -> Pixels:
    """Move each pixel by about `reach`, as rain, hot air or a rough pane does."""
    height, width = pixels.shape[:2]
    grain = random.uniform(1, 3)
    moves = random.standard_normal((round(height / grain), round(width / grain), 2), np.float32)
    places = np.mgrid[:height, :width][::-1].transpose(1, 2, 0).astype(np.float32, order="C")
    places += reach * cv2.resize(moves, (width, height), interpolation=cv2.INTER_NEAREST)
    moved = cv2.remap(pixels, places, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)
    return np.asarray(cv2.GaussianBlur(moved, (0, 0), random.uniform(0.6, 1.7)))


def compressed(pixels: Pixels, quality: int) -> Pixels:
    file = cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, quality])[1]
    return np.asarray(cv2.imdecode(file, cv2.IMREAD_COLOR))


def _saved(pixels: Floats, random: Generator) -> Pixels:
    if random.random() < 0.45:
        grain = random.standard_normal(pixels.shape, np.float32)
        pixels = pixels + grain * np.float32(math.exp(random.uniform(-0.7, 1.6)))
    stored = pixels.round().clip(0, 255).astype(np.uint8)
    return stored if random.random() < 0.5 else compressed(stored, int(random.integers(70, 99)))


def photographed(sharp: Pixels, random: Generator, radius: float) -> Pixels:
    """Blur about as much as a disc of `radius` pixels does. No edge moves. 0 blurs nothing."""
    pixels = sharp.astype(np.float32)
    if radius:
        in_light = random.random() < 0.3  # A sensor adds up light, not its encoded values.
        pixels = pixels**2 if in_light else pixels
        smeared = cv2.filter2D(pixels, -1, _kernel(random, radius))
        if random.random() < 0.12:
            other = cv2.filter2D(pixels, -1, _kernel(random, radius * random.uniform(0.05, 1)))
            smeared = other + _patches(random, sharp.shape) * (smeared - other)
        pixels = np.sqrt(smeared.clip(min=0)) if in_light else smeared
    return _saved(pixels, random)
