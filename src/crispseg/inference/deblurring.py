"""Telling a blurred photo from a sharp one, and undoing as much of its blur as is safe."""

import cv2
import numpy as np
from numpy.typing import NDArray

from crispseg.inference.pyramid import Pyramid
from crispseg.inference.runtimes.graph import Graph
from crispseg.inference.spectra import Floats, evidence, kernel_of
from crispseg.structures.windows import SPECTRUM_SIDE

_DIRECTIONS = np.arange(12) * np.pi / 12
SHARP_EDGES = 0.7
"""Above this `edge_sharpness` a photo has a subject in focus, however smooth the rest of it is."""
SHARP_EDGES_AT_HALF_SIZE = 0.64
"""An image enlarged up to 4× stays above this `edge_sharpness`, and filtering it lowers AP."""
MAX_ENLARGED_ANISOTROPY = 1.8
"""Enlarging softens all directions alike. A higher ratio between directions is motion blur."""
BLURRED = 0.45
"""A photo counts as blurred if it seems to have lost this share of its detail."""


def filtered(
    pixels: NDArray[np.uint8], grey: NDArray[np.uint8], gains: Floats
) -> NDArray[np.uint8]:
    """Apply `gains` to the brightness. Colour holds little detail, and would triple the time."""
    # As `cv2.filter2D` does, but in one transform, which takes half the time of its tiles.
    kernel, (height, width) = kernel_of(gains), grey.shape
    reach = len(kernel) // 2
    kernel[reach, reach] -= 1
    below, right = (cv2.getOptimalDFTSize(side + 2 * reach) - side - reach for side in grey.shape)
    padded = cv2.copyMakeBorder(grey, reach, below, reach, right, cv2.BORDER_REFLECT_101)
    laid = np.zeros(padded.shape, np.float32)
    laid[: len(kernel), : len(kernel)] = kernel
    waves = cv2.dft(padded.astype(np.float32)), cv2.dft(laid, nonzeroRows=len(kernel))
    product = cv2.mulSpectrums(*waves, 0, conjB=True)
    change = cv2.idft(product, flags=cv2.DFT_SCALE, nonzeroRows=height)[:height, :width]
    change = np.rint(change).clip(-255, 255).astype(np.int16)
    return np.asarray(cv2.add(pixels, cv2.merge([change] * 3), dtype=cv2.CV_8U))


def _steepest(grey: NDArray[np.uint8]) -> NDArray:
    """The largest gradient in each of twelve directions."""
    across, down = cv2.spatialGradient(grey)
    slopes = (cv2.addWeighted(across, np.cos(x), down, np.sin(x), 0) for x in _DIRECTIONS)
    return np.array([cv2.norm(slope, cv2.NORM_INF) for slope in slopes]) + 1


def _compute_directional_sharpness(grey: NDArray[np.uint8]) -> NDArray:
    """About 1 in each direction with a sharp edge, which is no steeper in a smaller image."""
    return _steepest(grey) / _steepest(Pyramid(grey)[2])


def edge_sharpness(grey: NDArray[np.uint8]) -> float:
    return float(_compute_directional_sharpness(grey).min())


def _is_enlarged(grey: NDArray[np.uint8]) -> bool:
    sharpness = _compute_directional_sharpness(grey)
    is_isotropic = sharpness.max() < MAX_ENLARGED_ANISOTROPY * sharpness.min()
    return bool(is_isotropic and edge_sharpness(Pyramid(grey)[1]) > SHARP_EDGES_AT_HALF_SIZE)


def deblurred(photo: Pyramid, size: tuple[int, int], deblurrer: Graph) -> Pyramid | None:
    """Filter the level that a network reads at `size`. Finer blur does that network no harm.

    None for an image that is sharp or merely enlarged, and for one too small to tell.
    """
    pixels = photo[level := photo.level_behind(size)]
    grey = np.asarray(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), np.uint8)
    if min(grey.shape) < SPECTRUM_SIDE or edge_sharpness(grey) > SHARP_EDGES or _is_enlarged(grey):
        return None
    gains, severity = deblurrer(evidence(grey)[None])
    if severity[0] < BLURRED:
        return None
    return photo.with_level(level, filtered(pixels, grey, gains[0]))
