"""The standard benchmark's four kinds of blur (Hendrycks and Dietterich 2019), at five severities.

Motion and zoom move edges away from their labels, as the benchmark's do.
"""

from collections.abc import Callable

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

SEVERITIES = (1, 2, 3, 4, 5)
Floats = NDArray[np.float32]


def _defocus(pixels: Floats, _: Generator, radius: int, sigma: float) -> NDArray:
    reach = np.arange(-max(radius, 8), max(radius, 8) + 1)
    disc = (reach[:, None] ** 2 + reach**2 <= radius**2).astype(np.float32)
    side = 3 if radius <= 8 else 5
    return cv2.filter2D(pixels, -1, cv2.GaussianBlur(disc / disc.sum(), (side, side), sigma))


def shuffled(pixels: NDArray, offsets: NDArray, reach: int) -> NDArray:
    """From the bottom right, each inner pixel copies the one at its (dx, dy) in `offsets`."""
    height, width = pixels.shape[:2]
    sources = np.arange(height * width)
    inner = sources.reshape(height, width)[reach + 1 :, reach + 1 :][: -reach + 1 or None]
    inner = inner[:, : -reach + 1 or None].ravel()[::-1]
    sources[inner] = inner + offsets @ (1, width)
    # A later pixel has already been replaced, so its own source is followed, in doubling strides.
    links = np.maximum(sources, np.arange(len(sources)))
    while not np.array_equal(further := links[links], links):
        links = further
    return pixels.reshape(-1, 3)[sources[links]].reshape(pixels.shape)


def _glass(pixels: Floats, random: Generator, sigma: float, reach: int, passes: int) -> NDArray:
    def smooth(values: NDArray) -> NDArray:
        side = 2 * round(4 * sigma) + 1
        return cv2.GaussianBlur(values, (side, side), sigma, borderType=cv2.BORDER_REPLICATE)

    moved = smooth(pixels).astype(np.uint8)
    count = int(np.prod(np.maximum(np.subtract(pixels.shape[:2], 2 * reach), 0)))
    for _ in range(passes):
        moved = shuffled(moved, random.integers(-reach, reach, (count, 2)), reach)
    return smooth(moved.astype(np.float32))


def _motion(pixels: Floats, random: Generator, radius: int, sigma: float) -> NDArray:
    angle, taps = np.radians(random.uniform(-45, 45)), np.arange(2 * radius + 1)
    y, x = (np.ceil(taps * share - 0.5).astype(int) for share in (np.sin(angle), np.cos(angle)))
    kernel = np.zeros((np.ptp(y) + 1, x.max() + 1), np.float32)
    np.add.at(kernel, (y - y.min(), x), np.exp(-(taps**2) / (2 * sigma**2)))
    anchor = (0, -int(y.min()))
    return cv2.filter2D(pixels, -1, kernel / kernel.sum(), None, anchor, 0, cv2.BORDER_REPLICATE)


def _zoom(pixels: Floats, _: Generator, most: float, step: float) -> NDArray:
    size = np.array(pixels.shape[1::-1])
    factors, total = np.arange(1, most + step / 2, step), pixels.copy()
    for factor in factors:
        # The benchmark enlarges a crop of whole pixels, corner to corner.
        crop = np.ceil(size / factor)
        steps = (crop - 1) / np.maximum((crop * factor).round() - 1, 1)
        matrix = np.column_stack([np.diag(steps), (size - crop) // 2])
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        total += cv2.warpAffine(pixels, matrix, size.tolist(), None, flags, cv2.BORDER_REPLICATE)
    return total / (len(factors) + 1)


BLURS: dict[str, tuple[Callable[..., NDArray], tuple[tuple[float, ...], ...]]] = {
    "defocus": (_defocus, ((3, 0.1), (4, 0.5), (6, 0.5), (8, 0.5), (10, 0.5))),
    "glass": (_glass, ((0.7, 1, 2), (0.9, 2, 1), (1, 2, 3), (1.1, 3, 2), (1.5, 4, 2))),
    "motion": (_motion, ((10, 3), (15, 5), (15, 8), (15, 12), (20, 15))),
    "zoom": (_zoom, ((1.11, 0.01), (1.15, 0.01), (1.2, 0.02), (1.24, 0.02), (1.3, 0.03))),
}


def corrupt(
    pixels: NDArray[np.uint8], kind: str, severity: int, random: Generator
) -> NDArray[np.uint8]:
    """Blur (H, W, 3) pixels. As in the benchmark, values are cut to whole numbers, not rounded."""
    blur, levels = BLURS[kind]
    values = blur(pixels.astype(np.float32), random, *levels[severity - 1])
    return values.clip(0, 255).astype(np.uint8)
