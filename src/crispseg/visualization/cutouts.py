"""Instance cutouts with a transparent background."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from crispseg.structures import Mask


def extract_cutout(image: NDArray[np.uint8], mask: Mask) -> Image.Image:
    """Return an RGBA image of the mask's box, or one transparent pixel if the mask is empty."""
    if not mask.area:
        return Image.new("RGBA", (1, 1))
    height, width = mask.crop.shape
    cutout = Image.new("RGBA", (width, height))
    # Transparent pixels are zero, so that a shared cutout does not leak the background.
    cutout.paste(Image.fromarray(image[mask.window]), mask=Image.fromarray(mask.crop))
    return cutout
