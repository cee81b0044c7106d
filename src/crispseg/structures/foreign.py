"""Other libraries' arrays, masks and detections, to and from our own."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crispseg.errors import CrispsegError
from crispseg.extras import needing_packages
from crispseg.structures.mask import Mask
from crispseg.structures.rle import Size


def as_array(values: Any, what: str) -> NDArray:
    """Numbers from nested lists, an array, or a PyTorch tensor on any device."""
    try:
        array = np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)
    except TypeError, ValueError:
        array = np.array(None)
    if array.dtype.kind not in "biuf":
        raise CrispsegError(f"{what} must be numbers, in rows of one length")
    return array


def as_mask(value: Any, size: Size) -> Mask:
    """A `Mask`, a COCO RLE or an array, in which fractions count as probabilities."""
    if isinstance(value, Mapping):
        value = Mask.from_rle(value)
    if not isinstance(value, Mask):
        array = as_array(value, "a mask")
        array = array[0] if array.ndim == 3 and len(array) == 1 else array  # As torchvision's.
        value = Mask.from_array(array > (0.5 if array.dtype.kind == "f" else 0))
    if value.size != size:
        raise CrispsegError(
            f"a mask's (height, width) is {value.size} but the photo's is {size}; give masks at "
            "the photo's size, as Ultralytics does with retina_masks=True"
        )
    return value


def empty_masks(count: int, size: Size) -> tuple[Mask, ...]:
    return (Mask.from_crop(np.zeros((0, 0), bool), 0, 0, size),) * count


def to_detections(
    boxes: NDArray,
    scores: NDArray,
    labels: NDArray,
    names: NDArray,
    masks: Sequence[Mask],
    size: Size,
) -> Any:
    with needing_packages("to_supervision"):
        import supervision
    rles = [mask.to_rle() for mask in masks]
    pixels = supervision.CompactMask.from_coco_rle(rles, image_shape=size)
    return supervision.Detections(
        boxes.copy(), pixels, scores.copy(), labels.copy(), data={"class_name": names}
    )


def from_detections(detections: Any, size: Size | None, classes: Sequence[str] | None) -> dict:
    """The fields of `Instances`."""
    if not all(hasattr(detections, name) for name in ("xyxy", "mask", "confidence", "class_id")):
        raise CrispsegError(f"expected supervision's Detections, not {type(detections).__name__}")
    count, pixels = len(detections), detections.mask
    if size is None and pixels is None:
        raise CrispsegError("these detections have no masks; pass the photo's (height, width) size")
    height, width = map(int, (pixels.shape[1:] if size is None else size)[:2])
    size, labels = (height, width), detections.class_id
    names = detections.data.get("class_name")
    if labels is None:  # Models that are prompted with text give names alone.
        found = ["object"] * count if names is None else list(map(str, names))
        classes = list(dict.fromkeys([*(classes or ()), *found]))
        labels = np.array([classes.index(name) for name in found], np.int64)
    if classes is None:
        known = {} if names is None else dict(zip(labels.tolist(), names, strict=True))
        classes = [str(known.get(label, label)) for label in range(labels.max(initial=-1) + 1)]
    scores = np.ones(count) if detections.confidence is None else detections.confidence
    encoded = pixels.to_coco_rle() if hasattr(pixels, "to_coco_rle") else pixels
    masks = empty_masks(count, size) if pixels is None else [as_mask(x, size) for x in encoded]
    return {
        "boxes": np.array(detections.xyxy),
        "scores": np.array(scores),
        "labels": np.array(labels),
        "masks": masks,
        "classes": classes,
        "size": size,
        "track_ids": getattr(detections, "tracker_id", None),
    }
