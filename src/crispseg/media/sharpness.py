"""Measures of blur that need no sharp original, and of how far a filter moves edges."""

import cv2
import numpy as np
from numpy.typing import NDArray

from crispseg.media.kernels import blurred, gaussian

TILE = 32


def _grey(pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
    return np.asarray(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), np.float32)


def blur_level(pixels: NDArray[np.uint8]) -> float:
    """From 0 for sharp to 1: the share of neighbours' contrast that more blur cannot remove.

    After Crété-Roffet et al. (2007), as the mean over the two axes.
    """
    grey, shares = _grey(pixels), []
    for axis, box in enumerate(((1, 11), (11, 1))):
        own, left = (np.abs(np.diff(x, axis=axis)) for x in (grey, cv2.blur(grey, box)))
        shares.append((np.minimum(own, left).sum() + 1) / (own.sum() + 1))
    return float(np.mean(shares))


def edge_shifts(before: NDArray[np.uint8], after: NDArray[np.uint8]) -> NDArray[np.float64]:
    """How many pixels each textured tile has moved, by Lucas and Kanade's linear fit."""
    # Both are smoothed, so that the fit is of position and not of sharpness.
    first, second = (_grey(blurred(x, gaussian(4))) for x in (before, after))
    down, across = np.gradient((first + second) / 2)
    products = [across**2, across * down, down**2, *(x * (first - second) for x in (across, down))]
    xx, xy, yy, x, y = (cv2.GaussianBlur(p, (0, 0), TILE / 2)[::TILE, ::TILE] for p in products)
    textured = (determinant := xx * yy - xy**2) > 0.25
    return np.hypot(yy * x - xy * y, xx * y - xy * x)[textured] / determinant[textured]
