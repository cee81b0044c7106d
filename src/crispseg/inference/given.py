"""What callers hand to `predict` and `refine`, checked and put in our own types."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from crispseg.errors import CrispsegError
from crispseg.media import Channels, ImageReference, ImageSource
from crispseg.structures import Instances, Mask
from crispseg.structures.foreign import as_array, as_mask, empty_masks
from crispseg.structures.rle import Size

Masks = Iterable[Any]
"""Each a `Mask`, a COCO RLE, or an array or tensor of the photo's height and width."""


def kept_source(
    image: ImageSource, pixels: NDArray[np.uint8], channels: Channels | None = None
) -> Path | ImageReference | NDArray[np.uint8]:
    """What a result keeps of its photo. The caller may reuse an array, as for video frames."""
    if isinstance(image, ImageReference):
        return ImageReference(Path(image.path).absolute(), image.page, image.channels or channels)
    if isinstance(image, str | os.PathLike):
        path = Path(image).absolute()
        return ImageReference(path, channels=channels) if channels else path
    return pixels.copy() if isinstance(image, np.ndarray) and image.flags.writeable else pixels


def given_objects(
    size: Size, objects: Instances | None, boxes: ArrayLike | None, masks: Masks | None
) -> Instances:
    """The objects to refine in a photo of `size`. One with a box alone has an empty mask."""
    if (objects is None) == (boxes is None and masks is None):
        raise CrispsegError("pass either `Instances`, or boxes=, masks= or both")
    if objects is not None:
        return _checked(objects, size)
    if masks is None:
        columns = _boxes(boxes, size)
        own = empty_masks(len(columns), size)
    else:
        own = _masks(masks, size)
        columns = _boxes([mask.box for mask in own] if boxes is None else boxes, size)
    if len(own) != len(columns):
        raise CrispsegError(f"{len(columns)} boxes and {len(own)} masks; give a box for each mask")
    ones, zeros = np.ones(len(own), np.float32), np.zeros(len(own), np.int64)
    return Instances(columns, ones, zeros, own, ("object",), size)


def _checked(objects: Instances, size: Size) -> Instances:
    if not isinstance(objects, Instances):
        raise CrispsegError(
            f"cannot refine a {type(objects).__name__}; name it as boxes= or masks=, or convert "
            "it with Instances.from_supervision"
        )
    if objects.size != size:
        raise CrispsegError(
            f"the photo's (height, width) is {size}, but these objects were found in one of "
            f"{objects.size}; pass the same photo"
        )
    if not np.isfinite(objects.boxes).all():
        raise CrispsegError("a box is not finite; correct it or leave its object out")
    return objects


def _boxes(values: ArrayLike | None, size: Size) -> NDArray[np.float32]:
    boxes = as_array(values, "boxes")
    if boxes.size and (boxes.ndim > 2 or boxes.shape[-1:] != (4,)):
        raise CrispsegError(f"boxes must be N rows of left, top, right, bottom, not {boxes.shape}")
    boxes = boxes.reshape(-1, 4)
    if not (np.abs(boxes) < 1e9).all():
        raise CrispsegError("a box is not finite; correct it or leave it out")
    if len(backwards := np.flatnonzero((boxes[:, 2:] < boxes[:, :2]).any(1))):
        raise CrispsegError(
            f"box {backwards[0]} ends before it starts; give left, top, right and bottom, and not "
            "a width and a height"
        )
    if (boxes % 1).any() and boxes.max() <= 1 < min(size):
        raise CrispsegError("the boxes look like shares of the photo; give them in pixels")
    return boxes.astype(np.float32)


def _masks(values: Any, size: Size) -> tuple[Mask, ...]:
    if isinstance(values, Mask | dict) or getattr(values, "ndim", None) == 2:
        values = [values]
    if isinstance(values, str) or not np.iterable(values):
        raise CrispsegError("masks must be a list or an array, with one mask for each object")
    return tuple(as_mask(value, size) for value in values)
