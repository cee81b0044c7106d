"""A binary mask, stored as a tight crop and its offset in the image."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import cv2
import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from crispseg.errors import CrispsegError
from crispseg.structures.rle import Rle, Size, compress, rasterise, read_runs


@dataclass(frozen=True, eq=False, repr=False)
class Mask:
    """One object's pixels. Memory and time scale with the object's box, not the image.

    Build one with a `from_` method: they keep the crop tight and inside the image, which the
    other methods rely on. An empty mask has a 0×0 crop at (0, 0).
    """

    crop: NDArray[np.bool_]
    top: int
    left: int
    size: Size
    """The image's (height, width)."""

    @classmethod
    def from_array(cls, full: ArrayLike) -> Self:
        """Take the non-zero pixels of a (height, width) array."""
        pixels = _plane(full)
        return cls.from_crop(pixels, 0, 0, (pixels.shape[0], pixels.shape[1]))

    @classmethod
    def from_crop(cls, crop: ArrayLike, top: int, left: int, size: Size) -> Self:
        """Place `crop` with its corner at (top, left), dropping what falls off the image."""
        top, left, size = int(top), int(left), (int(size[0]), int(size[1]))
        inside = _plane(crop)[
            max(-top, 0) : max(size[0] - top, 0), max(-left, 0) : max(size[1] - left, 0)
        ]
        rows = np.flatnonzero(inside.any(axis=1))
        if not len(rows):
            return cls(np.zeros((0, 0), bool), 0, 0, size)
        inside = inside[rows[0] : rows[-1] + 1]
        columns = np.flatnonzero(inside.any(axis=0))
        # A copy, so that the mask does not keep the caller's larger array alive.
        tight = inside[:, columns[0] : columns[-1] + 1].copy()
        return cls(tight, max(top, 0) + int(rows[0]), max(left, 0) + int(columns[0]), size)

    @classmethod
    def from_polygons(cls, rings: Iterable[ArrayLike], size: Size) -> Self:
        """Rasterize the union of `rings`, each [x, y, x, y, ...] or (K, 2), as pycocotools does."""
        return cls.from_rle(rasterise(rings, size))

    @classmethod
    def from_rle(cls, rle: Mapping[str, Any]) -> Self:
        """Read a COCO RLE, whose counts are a string or a list."""
        runs, size = read_runs(rle)
        spans = runs.cumsum()[: len(runs) // 2 * 2].reshape(-1, 2)
        spans = spans[spans[:, 1] > spans[:, 0]] - (0, 1)  # Each run's first and last pixel.
        if not len(spans):
            return cls.from_crop(np.zeros((0, 0), bool), 0, 0, size)
        columns, rows = np.divmod(spans, size[0])
        left, width = int(columns[0, 0]), int(columns[-1, 1] - columns[0, 0]) + 1
        wraps = (columns[:, 0] != columns[:, 1]).any()
        top, bottom = (0, size[0]) if wraps else (int(rows.min()), int(rows.max()) + 1)
        height = bottom - top
        edges = ((columns - left) * height + rows - top + (0, 1)).ravel()
        values = (np.arange(len(edges) + 1) & 1).astype(np.uint8)
        by_column = np.repeat(values, _gaps(edges, height * width)).reshape(width, height)
        return cls(cv2.transpose(by_column).view(bool), top, left, size)

    @cached_property
    def area(self) -> int:
        """The number of pixels."""
        return int(np.count_nonzero(self.crop))

    @property
    def box(self) -> tuple[int, int, int, int]:
        """The tight box, xyxy with exclusive far edges; all zeros if the mask is empty."""
        height, width = self.crop.shape
        return self.left, self.top, self.left + width, self.top + height

    @property
    def window(self) -> tuple[slice, slice]:
        """The crop's slices: `image[mask.window][mask.crop]` is the object's pixels."""
        left, top, right, bottom = self.box
        return slice(top, bottom), slice(left, right)

    def to_array(self) -> NDArray[np.bool_]:
        """Return the mask at the image's size."""
        full = np.zeros(self.size, bool)
        full[self.window] = self.crop
        return full

    def to_rle(self) -> Rle:
        """Return COCO's compressed RLE, with its counts as a `str`."""
        pixels = self.size[0] * self.size[1]
        if not self.crop.size:
            return compress(np.array([pixels]), self.size)
        height, width = self.crop.shape
        # A blank pixel at both ends of each column closes every run inside its column.
        padded = np.zeros((width, height + 2), np.uint8)
        padded[:, 1:-1] = cv2.transpose(self.crop.view(np.uint8))
        flat = padded.ravel()
        columns, rows = np.divmod(np.flatnonzero(flat[1:] != flat[:-1]), height + 2)
        edges = (columns + self.left) * self.size[0] + rows + self.top
        if height == self.size[0]:  # Runs that meet across two columns are one run.
            edges, repeats = np.unique(edges, return_counts=True)
            edges = edges[repeats == 1]
        return compress(_gaps(edges[edges < pixels], pixels), self.size)

    def iou(self, other: Mask) -> float:
        """Return intersection over union; 0 if both masks are empty."""
        shared = self.shared_area(other)
        return shared / max(self.area + other.area - shared, 1)

    def shared_area(self, other: Mask) -> int:
        """Return the number of pixels that are in both masks."""
        if self.size != other.size:
            raise CrispsegError(f"cannot compare masks of sizes {self.size} and {other.size}")
        return int(np.count_nonzero(self.under(other.box) & other.under(self.box)))

    def under(self, box: Sequence[int]) -> NDArray[np.bool_]:
        """Return a view of the part of the crop that lies inside an xyxy box."""
        left, top, right, bottom = box
        return self.crop[
            max(top - self.top, 0) : max(bottom - self.top, 0),
            max(left - self.left, 0) : max(right - self.left, 0),
        ]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("a Mask stores only a crop, so its full array is always a copy")
        return np.asarray(self.to_array(), dtype)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Mask)
            and (self.size, self.box) == (other.size, other.box)
            and np.array_equal(self.crop, other.crop)
        )

    def __repr__(self) -> str:
        return f"Mask(area={self.area}, box={self.box}, size={self.size})"


def _plane(pixels: ArrayLike) -> NDArray[np.bool_]:
    plane = np.asarray(pixels, bool)
    if plane.ndim != 2:
        raise CrispsegError(f"a mask must be a (height, width) array, not one of {plane.shape}")
    return plane


def _gaps(edges: NDArray[np.int64], total: int) -> NDArray[np.int64]:
    """Return the lengths of the pieces that `edges` cut from 0 to `total`."""
    bounds = np.concatenate(([0], edges, [total]))
    return bounds[1:] - bounds[:-1]
