"""Images that differ from each other as unrelated photographs do."""

import cv2
import numpy as np

from crispseg.datasets import Annotation, Sample
from crispseg.structures import Mask


def make_texture(seed, size=(120, 160)):
    coarse = np.random.default_rng(seed).integers(0, 256, (size[0] // 20, size[1] // 20, 3))
    return cv2.resize(coarse.astype(np.uint8), size[::-1], interpolation=cv2.INTER_CUBIC)


def write_textured_sample(path, image, left=40, label=0):
    """One square object. `left` is in the pixels of an image that is 160 wide."""
    path.parent.mkdir(parents=True, exist_ok=True)
    cv2.imwrite(str(path), image)
    size, scale = image.shape[:2], image.shape[1] / 160
    side = round(20 * scale)
    mask = Mask.from_crop(np.ones((side, side)), side, round(left * scale), size)
    annotation = Annotation(label, size, mask.to_rle()["counts"], mask.box, mask.area)
    return Sample(path, size, [annotation], path.stem)
