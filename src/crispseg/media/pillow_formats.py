"""Decoding of every container but TIFF, with no change to Pillow's process-wide settings."""

import struct
from contextlib import suppress
from io import BytesIO
from typing import IO, Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, JpegImagePlugin, UnidentifiedImageError

from crispseg.errors import CrispsegError
from crispseg.media.header import ImageHeader, check_pixel_count
from crispseg.media.pixels import Raster

# Named, because some of Pillow's other readers start a program (EPS runs Ghostscript).
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "WEBP", "TIFF", "AVIF", "JPEG2000")
_JPEG_FRAME_MARKERS = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
DECODE_ERRORS = (
    *(OSError, ValueError, SyntaxError, EOFError, RuntimeError, TypeError),
    *(LookupError, ArithmeticError, AttributeError, AssertionError, struct.error, cv2.error),
)
"""The decoders report a damaged file with any of these."""


def open_with_pillow(stream: IO[bytes]) -> Image.Image:
    """Parse the header as `Image.open` does, but against our pixel limit and not Pillow's."""
    prefix = stream.read(16)
    for name in _FORMATS:
        if name not in Image.OPEN:
            Image.init()
        factory, accepts = Image.OPEN.get(name, (None, None))
        if factory and accepts and accepts(prefix) is True:
            with suppress(SyntaxError):
                return _open_as(_open_jpeg if name == "JPEG" else factory, stream)
    if prefix[4:8] == b"ftyp":
        from pillow_heif import HeifImageFile  # Not registered, which would change `Image.open`.

        return _open_as(HeifImageFile, stream)
    raise UnidentifiedImageError("no decoder accepts the file")


def _open_as(factory: Any, stream: IO[bytes]) -> Image.Image:
    stream.seek(0)
    image: Image.Image = factory(stream, "")
    check_pixel_count(image.height, image.width)
    return image


def _open_jpeg(stream: IO[bytes], _filename: str) -> Image.Image:
    """Open a JPEG of any size. Pillow's parser itself would refuse a 200-megapixel phone photo."""
    height = width = size_offset = 0
    stream.seek(2)
    while len(segment := stream.read(9)) == 9 and segment[0] == 0xFF:
        marker, length, *size = struct.unpack(">xBHxHH", segment)
        if marker in _JPEG_FRAME_MARKERS:
            (height, width), size_offset = size, stream.tell() - 4
            break
        stream.seek(length - 7, 1)
    check_pixel_count(height, width)
    stream.seek(0)
    if height * width <= (Image.MAX_IMAGE_PIXELS or height * width):
        return JpegImagePlugin.JpegImageFile(stream)
    # The parser gets a copy that declares 1×1 pixels, and the decoder gets the original.
    copy = BytesIO(stream.read())
    copy.getbuffer()[size_offset : size_offset + 4] = struct.pack(">HH", 1, 1)
    image = JpegImagePlugin.JpegImageFile(copy)
    image.fp, image._size = stream, (width, height)
    image.tile = [image.tile[0]._replace(extents=(0, 0, width, height))]
    return image


def get_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation that remains to be applied to the decoded pixels."""
    if image.format == "TIFF":  # Pillow applies it on load.
        return 1
    try:
        # The base class's method, because PNG's own decodes the whole image to look for EXIF.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
    except DECODE_ERRORS:  # Viewers show a photo with broken EXIF as it is stored.
        return 1
    return int(orientation) if orientation in range(1, 9) else 1


class PillowReader:
    """The first frame of an open file, with the interface of `TiffReader`."""

    page_count = 1

    def __init__(self, image: Image.Image) -> None:
        self._image: Any = image

    def read_header(self, page: int) -> ImageHeader:
        if page:
            raise CrispsegError(f"page must be 0 for a file with one page, not {page}")
        image = self._image
        channel_count = 1 if Image.getmodebase(image.mode) == "L" else 3
        size = (image.height, image.width)
        return ImageHeader(size, get_orientation(image), image.format, channel_count)

    def read_values(self, _page: int) -> NDArray[Any]:
        """Return the stored (height, width, channel count) values; palette indices stay indices."""
        if has_deep_color(self._image):
            return self._decode_deep_color()
        return np.atleast_3d(np.asarray(self._image))

    def decode(self, _page: int) -> Raster:
        """Decode with OpenCV where it is faster than Pillow or keeps more bits."""
        image = self._image
        if image.format in ("JPEG", "WEBP") and image.mode in ("RGB", "L"):
            flags = cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION
            return Raster(self._decode_with_opencv(flags))
        if has_deep_color(image):
            values = self._decode_deep_color()
            return Raster(values, alpha_index=3 if values.shape[2] == 4 else None)
        return Raster.from_pillow(image)

    def _decode_deep_color(self) -> NDArray[Any]:
        values = self._decode_with_opencv(cv2.IMREAD_UNCHANGED)
        return values[..., [2, 1, 0, 3][: values.shape[2]]]

    def _decode_with_opencv(self, flags: int) -> NDArray[Any]:
        self._image.fp.seek(0)
        values = cv2.imdecode(np.frombuffer(self._image.fp.read(), np.uint8), flags)
        if values is None:
            raise OSError("OpenCV could not decode the image")
        return values


def has_deep_color(image: Any) -> bool:
    """Whether an undecoded file has color samples above 8 bits.

    Pillow keeps only their high byte, which leaves 12-bit data near black.
    """
    if "RGB" not in image.mode or not getattr(image, "tile", None):
        return False
    decoder_arguments = image.tile[0].args
    if image.format == "PPM":  # (raw mode, maximum value), unless that is 255.
        return isinstance(decoder_arguments, tuple) and decoder_arguments[1] > 255
    if image.format == "JPEG2000":
        image.fp.seek(0)
        # The codestream starts with SOC and SIZ; the first component's depth - 1 is 38 bytes on.
        _, _, siz_segment = image.fp.read(2**20).partition(b"\xff\x4f\xff\x51")
        return len(siz_segment) > 38 and siz_segment[38] & 0x7F >= 8
    return image.format in ("PNG", "TIFF") and ";16" in str(decoder_arguments)
