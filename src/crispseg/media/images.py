"""The one image reader: any photo becomes upright 8-bit RGB."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError

from crispseg.errors import CrispsegError, explained
from crispseg.media.channels import Channels, validate_channels
from crispseg.media.header import MAX_PIXELS as MAX_PIXELS
from crispseg.media.header import ImageHeader
from crispseg.media.pillow_formats import (
    DECODE_ERRORS,
    PillowReader,
    get_orientation,
    has_deep_color,
    open_with_pillow,
)
from crispseg.media.pixels import Raster

if TYPE_CHECKING:
    from crispseg.media.tiff import TiffReader

_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


@dataclass(frozen=True)
class ImageReference:
    """A file, with the page and channels that `read_image` is to read from it."""

    path: Path
    page: int | None = None
    channels: Channels | None = None


ImageFile = str | os.PathLike[str] | bytes
"""A path, or the contents of an image file."""
ImageSource = ImageFile | ImageReference | Image.Image | NDArray[Any]


def read_image(
    source: ImageSource,
    *,
    upright: bool = True,
    channels: Sequence[int] | None = None,
    page: int | None = None,
) -> NDArray[np.uint8]:
    """Return (height, width, 3) C-contiguous RGB. An array already in that form is not copied.

    With `upright=False` the EXIF orientation is ignored, giving the pixels as they are stored.
    `channels` selects one to three channels, counted from 1; the default is the first three.
    `page`, counted from 0, is required for a TIFF stack. An `ImageReference`'s own values win.
    """
    if isinstance(source, ImageReference):
        page = page if source.page is None else source.page
        channels, source = source.channels or channels, source.path
    channels = validate_channels(channels)
    if isinstance(source, str | os.PathLike | bytes):
        with _open_reader(source, cached=page is not None) as reader:
            if page is None and reader.page_count > 1:
                raise CrispsegError(
                    f"it is a stack of {reader.page_count:,} pages; use `crispseg predict` or "
                    "`Model.predict_pages`, or save each page as a file"
                )
            orientation = reader.read_header(page or 0).orientation
            pixels = reader.decode(page or 0).to_rgb(channels)
    elif page:
        raise CrispsegError(f"page={page} needs a TIFF file, not {type(source).__name__}")
    elif isinstance(source, np.ndarray):
        return Raster.from_array(source).to_rgb(channels)
    elif isinstance(source, Image.Image):
        if (contents := _read_undecoded_file(source)) is not None:
            return read_image(
                contents, upright=upright or source.format == "TIFF", channels=channels
            )
        with _reporting(getattr(source, "filename", "") or "the image"):
            orientation = get_orientation(source)
            pixels = Raster.from_pillow(source).to_rgb(channels)
    else:
        raise CrispsegError(
            f"an image must be a path, a PIL image or a NumPy array, not {type(source).__name__}"
        )
    return turn_upright(pixels, orientation if upright else 1)


def read_header(file: ImageFile, page: int = 0) -> ImageHeader:
    """Return the size, orientation and channel count of a file's `page` without decoding it."""
    with _open_reader(file, cached=page > 0) as reader:
        return reader.read_header(page)


def read_raw_pages(file: ImageFile) -> Iterator[NDArray[Any]]:
    """Yield each page's unscaled values, upright, as (height, width) or with channels last.

    This is for label images: a palette image gives its indices.
    """
    with _open_reader(file) as reader:
        for page in range(reader.page_count):
            values = reader.read_values(page)
            values = values[..., 0] if values.shape[2] == 1 else values
            yield turn_upright(values, reader.read_header(page).orientation)


def image_size(file: ImageFile) -> tuple[int, int]:
    """Return the (height, width) that `read_image` gives, from the header alone."""
    return read_header(file).size


def turn_upright(pixels: NDArray[Any], orientation: int) -> NDArray[Any]:
    """Turn stored pixels, or a label image on them, as an EXIF orientation asks."""
    if orientation == 1:
        return pixels
    if pixels.dtype not in (np.uint8, np.uint16, np.int32):  # OpenCV would refuse or narrow it.
        as_bytes = np.ascontiguousarray(pixels).view(np.uint8).reshape(*pixels.shape[:2], -1)
        turned = turn_upright(as_bytes, orientation)
        return turned.view(pixels.dtype).reshape(*turned.shape[:2], *pixels.shape[2:])
    if orientation >= 5:
        pixels = cv2.transpose(pixels)
    flip = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}.get(orientation)
    return pixels if flip is None else cv2.flip(pixels, flip)


@contextmanager
def open_image(file: ImageFile) -> Iterator[Image.Image]:
    """Open a file in Pillow, undecoded. Failures, in the block too, become `CrispsegError`."""
    with _open_stream(file) as stream, open_with_pillow(stream) as image:
        yield image


@contextmanager
def _open_reader(file: ImageFile, cached: bool = False) -> Iterator[PillowReader | TiffReader]:
    """Choose the decoder by the file's signature. `cached` is for reading a stack page by page."""
    with _open_stream(file) as stream:
        signature = stream.read(4)
        stream.seek(0)
        if signature in _TIFF_SIGNATURES:
            from crispseg.media.tiff import TiffReader, open_stack  # Slow to import.

            is_cacheable = cached and not isinstance(file, bytes)
            yield open_stack(os.fsdecode(file)) if is_cacheable else TiffReader(stream)
        else:
            with open_with_pillow(stream) as image:
                yield PillowReader(image)


@contextmanager
def _open_stream(file: ImageFile) -> Iterator[IO[bytes]]:
    with (
        _reporting("the embedded image" if isinstance(file, bytes) else os.fspath(file)),
        BytesIO(file) if isinstance(file, bytes) else Path(file).open("rb") as stream,
    ):
        if not stream.read(1):
            raise CrispsegError("the file is empty; replace or remove it")
        stream.seek(0)
        yield stream


def _read_undecoded_file(image: Any) -> bytes | None:
    """Return the file behind a PIL image that is not loaded yet, if Pillow would misread it."""
    if not (getattr(image, "tile", None) and getattr(image, "fp", None)) or image.fp.closed:
        return None
    if getattr(image, "is_animated", False) or not (
        image.format == "TIFF" or has_deep_color(image)
    ):
        return None
    image.fp.seek(0)
    return image.fp.read()


@contextmanager
def _reporting(name: str) -> Iterator[None]:
    try:
        yield
    except CrispsegError as error:
        raise CrispsegError(f"cannot read {name}: {error}") from error
    except Image.DecompressionBombError as error:
        problem = "it exceeds Pillow's pixel limit for its format; save it as PNG or TIFF"
        raise CrispsegError(f"cannot read {name}: {problem}") from error
    except UnidentifiedImageError as error:
        problem = "it is damaged or not an image; save it as JPEG or PNG"
        raise CrispsegError(f"cannot read {name}: {problem}") from error
    except DECODE_ERRORS as error:
        problem = "it is truncated or damaged; copy it again"
        if isinstance(error, OSError) and error.strerror:
            problem = explained(error)
        raise CrispsegError(f"cannot read {name}: {problem}") from error
