"""Blur kernels whose centre of mass is their middle, so that they move no edge."""

import math

import cv2
import numpy as np
from numpy.typing import NDArray

Kernel = NDArray[np.float32]


def disc(radius: float) -> Kernel:
    """A lens out of focus."""
    reach = np.arange(-math.ceil(radius), math.ceil(radius) + 1)
    weights = (radius + 0.5 - np.hypot(reach[:, None], reach)).clip(0, 1)
    return (weights / weights.sum()).astype(np.float32)


def gaussian(sigma: float) -> Kernel:
    taps = cv2.getGaussianKernel(2 * math.ceil(3 * sigma) + 1, sigma, cv2.CV_32F)
    return np.asarray(taps @ taps.T, np.float32)


def streak(length: float, angle: float, bend: float = 0, fade: float = 0) -> Kernel:
    """A camera's path, which turns by `bend` radians and dims by a factor of e^`fade`."""
    along = np.linspace(-0.5, 0.5, 4 * math.ceil(length) + 1)
    path = np.cumsum(np.exp(1j * (angle + bend * along))) * length / len(along)
    light = np.exp(-fade * along)
    path -= np.average(path, weights=light)
    reach = math.ceil(np.abs(path).max())
    cells = np.arange(-reach, reach + 1)[:, None]
    down, across = ((1 - np.abs(cells - axis)).clip(min=0) for axis in (path.imag, path.real))
    return ((down * light) @ across.T / light.sum()).astype(np.float32)


def random_kernel(random: np.random.Generator, radius: float) -> Kernel:
    """A disc of up to `radius` pixels, or a Gaussian or a streak that blurs about as much."""
    size, kind = radius * random.uniform(0.15, 1), random.random()
    if kind < 0.35:
        return disc(size)
    if kind < 0.5:
        return gaussian(size / 2)
    angle, bend, fade = random.uniform(0, 2 * math.pi), random.normal(0, 0.8), random.normal(0, 1)
    return streak(3.5 * size, angle, bend, fade)


def blurred(pixels: NDArray[np.uint8], kernel: Kernel) -> NDArray[np.uint8]:
    return np.asarray(cv2.filter2D(pixels, -1, kernel), np.uint8)
