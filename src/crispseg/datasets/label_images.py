"""Decoding of label images, whose pixel values identify objects or classes."""

from collections.abc import Iterator
from dataclasses import dataclass
from io import BytesIO
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crispseg.datasets.numpy_files import read_numpy_array
from crispseg.errors import CrispsegError
from crispseg.media import open_image, read_header, read_raw_pages
from crispseg.media.header import check_pixel_count

MAX_OBJECTS = 65_535
MAX_STACK_PIXELS = 20 * 10**9
"""Of all the pages of one file."""

_GRAY_STEP = 0x010101
_NOT_INTEGERS = "a label image must hold whole numbers; save it as a 16-bit PNG"


@dataclass(frozen=True)
class LabelImage:
    values: NDArray[Any]
    """(height, width) integers: gray levels, palette indices or, if `is_color`, 0xRRGGBB."""
    is_color: bool = False
    palette: tuple[int, ...] = ()
    """The 0xRRGGBB color of each index."""

    @property
    def size(self) -> tuple[int, int]:
        return self.values.shape[0], self.values.shape[1]

    def get_color(self, value: int) -> int | None:
        """Return the 0xRRGGBB color in which a viewer shows `value`."""
        if self.palette:
            return self.palette[value] if value < len(self.palette) else None
        return value if self.is_color else value * _GRAY_STEP


def read_ids(file: Path | bytes) -> tuple[NDArray[np.int32], bool]:
    """Return the first page's (height, width) values, and whether they were made from colors."""
    image = read_label_image(file)
    return image.values.astype(np.int32), image.is_color


def read_label_image(file: Path | bytes) -> LabelImage:
    return next(read_label_pages(file))


def read_label_pages(file: Path | bytes) -> Iterator[LabelImage]:
    """Yield each page or plane of a file, one at a time. There is always at least one."""
    if isinstance(file, Path) and file.suffix.lower() == ".npy":
        array = read_numpy_array(file)
        check_pixel_count(*array.shape[-2:])
        _check_stack_limits(len(array) if array.ndim == 3 else 1, *array.shape[-2:])
        yield from map(_from_gray, array if array.ndim == 3 else [array])
        return
    header = read_header(file)
    _check_stack_limits(header.page_count * max(header.channel_count - 3, 1), *header.size)
    palette = () if header.format == "TIFF" else _read_palette(file)
    for page in read_raw_pages(file):
        if header.format == "JPEG":
            yield _from_lossy(page)
        elif page.ndim == 2:
            yield LabelImage(page, palette=palette) if palette else _from_gray(page)
        elif header.format == "TIFF" and _holds_separate_masks(file, page, header.channel_count):
            yield from map(_from_gray, np.moveaxis(page, 2, 0))
        else:
            yield _from_channels(page)


def _check_stack_limits(page_count: int, height: int, width: int) -> None:
    if page_count > MAX_OBJECTS or page_count * height * width > MAX_STACK_PIXELS:
        raise CrispsegError(
            f"over the limit of {MAX_OBJECTS:,} pages or {MAX_STACK_PIXELS // 10**9} gigapixels; "
            "save one page in which each object has its own value"
        )


def _read_palette(file: Path | bytes) -> tuple[int, ...]:
    with open_image(file) as image:
        levels = (image.getpalette() or []) if image.mode == "P" else []
    colors = batched(levels, 3, strict=False)
    return tuple(int.from_bytes(color) for color in colors)


def _holds_separate_masks(file: Path | bytes, page: NDArray[Any], channel_count: int) -> bool:
    """Tell stacked masks from colors: tifffile saves a stack of three or four as RGB planes."""
    if channel_count == 1 or (page[..., :channel_count] == page[..., :1]).all():
        return False
    if page.dtype != np.uint8 or page.shape[2] not in (3, 4):
        return True
    import tifffile  # Slow to import.

    with tifffile.TiffFile(BytesIO(file) if isinstance(file, bytes) else file) as tiff:
        keyframe = tiff.series[0].keyframe
    if keyframe.photometric != tifffile.PHOTOMETRIC.RGB:
        return True
    is_binary = ((page == 0) | (page == page.max(axis=(0, 1)))).all()
    return bool(is_binary and keyframe.planarconfig == tifffile.PLANARCONFIG.SEPARATE)


def _from_gray(values: NDArray[Any]) -> LabelImage:
    if values.dtype == bool:
        return LabelImage(values.astype(np.uint8) * np.uint8(255))
    if values.dtype.kind == "f":
        if not (np.abs(values) < 2**24).all():
            raise CrispsegError(_NOT_INTEGERS)
        if (values % 1).any():
            if not 0 <= values.min() < 0.5 < values.max() <= 1:
                raise CrispsegError(_NOT_INTEGERS)
            return _from_gray(values >= 0.5)  # Coverage or probability.
        values = values.astype(np.int32)
    return LabelImage(values)


def _from_channels(page: NDArray[Any]) -> LabelImage:
    """Combine gray or RGB with optional alpha. Transparent pixels are background."""
    if page.shape[2] in (2, 4):
        page, alpha = page[..., :-1], page[..., -1]
        if not alpha.all():
            visible = page[alpha > 0]
            if (visible == visible[:1]).all():  # One paint color, which may be black.
                return _from_gray(alpha)
            page = page * (alpha > 0)[..., None]
    if (page == page[..., :1]).all():
        return _from_gray(page[..., 0])
    red, green, blue = np.moveaxis(page >> 8 * (page.itemsize - 1), 2, 0).astype(np.int32)
    return LabelImage(red << 16 | green << 8 | blue, is_color=True)


def _from_lossy(page: NDArray[np.uint8]) -> LabelImage:
    """JPEG changes pixel values, so only black and white can be told apart."""
    gray = page if page.ndim == 2 else page.min(axis=2)
    is_foreground = gray > 127
    is_uncertain = (np.atleast_3d(page).max(axis=2) > 63) & (gray < 192)
    if is_uncertain.sum() > is_foreground.sum() or (page.any() and not is_foreground.any()):
        raise CrispsegError("a JPEG mask must be black and white; export the masks as PNG")
    return _from_gray(is_foreground)
