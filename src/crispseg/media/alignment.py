"""Reading an image in the coordinate frame of the boxes or masks that come with it."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from crispseg.media.images import ImageSource, read_image


def read_aligned_image(
    source: ImageSource,
    size: tuple[int, int] | None = None,
    origin: ImageSource | None = None,
    channels: Sequence[int] | None = None,
) -> NDArray[np.uint8]:
    """Return RGB pixels on which objects of an image of (height, width) `size` line up.

    A PIL image with an EXIF orientation has two frames: its own, which every other library
    sees, and the upright one, which `predict` uses. Its own is the default. `origin` is the
    image that the objects were predicted on, and decides where both frames have one size.
    """
    if not isinstance(source, Image.Image):
        return read_image(source, channels=channels)
    stored = read_image(source, upright=False, channels=channels)
    if size is None or (size == stored.shape[:2] and origin is None):
        return stored
    if isinstance(origin, np.ndarray) and np.array_equal(origin, stored):
        return stored
    upright = read_image(source, channels=channels)
    return upright if upright.shape[:2] == size else stored
