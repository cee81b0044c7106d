"""Conversion of pixel regions to compressed RLE counts, and the connected components of masks."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from crispseg.datasets.label_images import MAX_OBJECTS
from crispseg.errors import CrispsegError
from crispseg.structures import Mask
from crispseg.structures.rle import Size, compress


def encode_values(
    values: NDArray[Any], top: int = 0, left: int = 0, size: Size | None = None
) -> dict[int, str]:
    """Return the RLE counts of each nonzero value, in ascending order, from one scan.

    `values` is a crop at (`top`, `left`) of an image of `size`; by default it is the whole image.
    """
    size = size or (values.shape[0], values.shape[1])
    rows, columns = (np.flatnonzero(values.any(axis=axis)) for axis in (1, 0))
    if not len(rows):
        return {}
    crop = values[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
    top, left, height = top + rows[0], left + columns[0], len(crop)
    flat = crop.T.ravel()
    is_start = np.ones(len(flat), bool)
    is_start[1:] = flat[1:] != flat[:-1]
    if height < size[0]:  # Only in a crop of full height can a run continue in the next column.
        is_start[::height] = True
    starts = np.flatnonzero(is_start)
    lengths = np.diff(starts, append=len(flat))
    order = np.flatnonzero(flat[starts])
    order = order[flat[starts[order]].argsort(kind="stable")]
    starts, lengths = starts[order], lengths[order]
    distinct_values, first_runs = np.unique(flat[starts], return_index=True)
    if len(distinct_values) > MAX_OBJECTS:
        raise CrispsegError(f"over the limit of {MAX_OBJECTS:,} objects; is it a photo?")
    offsets = (starts // height + left) * size[0] + starts % height + top
    edges = np.split(np.stack([offsets, offsets + lengths], axis=1).ravel(), 2 * first_runs[1:])
    masks = {}
    for value, value_edges in zip(distinct_values.tolist(), edges, strict=True):
        runs = np.diff(value_edges, prepend=0, append=size[0] * size[1])
        masks[value] = compress(runs if runs[-1] else runs[:-1], size)["counts"]
    return masks


def encode_mask(mask: Mask) -> str:
    return str(mask.to_rle()["counts"])


def decode_mask(counts: str, size: Size) -> Mask:
    return Mask.from_rle({"size": size, "counts": counts})


def split_components(counts: str, size: Size) -> list[str]:
    """Return the RLE counts of each 8-connected component of a mask."""
    mask = decode_mask(counts, size)
    if not mask.area:
        return []
    label_count, labels = cv2.connectedComponents(mask.crop.view(np.uint8))
    if label_count == 2:  # The background and one component.
        return [counts]
    return list(encode_values(labels, mask.top, mask.left, size).values())


def merge_masks(masks: Sequence[Mask], size: Size) -> Mask:
    """Return the union of `masks`, in time proportional to their boxes and the union's."""
    masks = [mask for mask in masks if mask.area]
    if len(masks) < 2:
        return masks[0] if masks else Mask.from_crop(np.zeros((0, 0)), 0, 0, size)
    boxes = np.array([mask.box for mask in masks])
    (left, top), (right, bottom) = boxes[:, :2].min(axis=0), boxes[:, 2:].max(axis=0)
    union = Mask(np.zeros((bottom - top, right - left), bool), int(top), int(left), size)
    for mask in masks:
        union.under(mask.box)[:] |= mask.crop
    return union


def decode_row_runs(
    is_foreground: NDArray[np.bool_], lengths: NDArray[np.int64], box: Sequence[int], size: Size
) -> Mask:
    """Decode runs that fill the xyxy `box` row by row, without its empty first and last rows."""
    left, top, right, _ = box
    width, ends = right - left, lengths.cumsum()
    occupied = np.flatnonzero(is_foreground & (lengths > 0))
    if not len(occupied):
        return merge_masks([], size)
    first_row = (ends - lengths)[occupied[0]] // width
    end_row = -(-ends[occupied[-1]] // width)
    clipped_ends = ends.clip(first_row * width, end_row * width)
    rows = np.repeat(is_foreground, np.diff(clipped_ends, prepend=first_row * width))
    return Mask.from_crop(rows.reshape(-1, width), top + first_row, left, size)
