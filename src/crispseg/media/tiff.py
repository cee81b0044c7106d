"""TIFF decoding with tifffile: any sample type and layout, channels stored as pages, and stacks."""

import math
import os
import struct
import threading
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import accumulate
from typing import IO, Any

import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from crispseg.errors import CrispsegError
from crispseg.media.header import ImageHeader, check_pixel_count
from crispseg.media.pixels import Raster, is_plausible_alpha

MAX_DECODED_BYTES = 2**32
"""Of one page with all its channels."""
MAX_IFD_COUNT = 200_000
"""An IFD (image file directory) describes one stored plane."""
MAX_UNDECLARED_CHANNELS = 16
"""tifffile stores an undescribed (height, width, channels) array as `height` narrow pages."""

_CHANNEL_AXES = "CES"  # tifffile's codes for channel, wavelength and sample.
_JPEG_COMPRESSIONS = (COMPRESSION.JPEG, COMPRESSION.OJPEG)
_PILLOW_MODES = {
    PHOTOMETRIC.SEPARATED: "CMYK",
    PHOTOMETRIC.YCBCR: "YCbCr",
    PHOTOMETRIC.CIELAB: "LAB",
}


class _Series:
    """One N-dimensional array of a file, viewed as pages of (height, width, channel count)."""

    def __init__(self, series: Any) -> None:
        self._series, self.keyframe = series, series.keyframe
        shape, axes = series.shape, series.axes
        if axes == "QYX" and shape[2] <= MAX_UNDECLARED_CHANNELS < min(shape[:2]):
            axes = "YXS"
        if not {"Y", "X"} <= set(axes) or series.dtype.kind not in "buif":
            raise CrispsegError(f"it holds {series.dtype} with axes {axes}, which is not an image")
        self._shape, self._axes = shape, axes
        self._stack_axes = [i for i, axis in enumerate(axes) if axis not in f"YX{_CHANNEL_AXES}"]
        self.size = (shape[axes.index("Y")], shape[axes.index("X")])
        self.page_count = math.prod(shape[i] for i in self._stack_axes)
        self.channel_count = math.prod(shape[i] for i, x in enumerate(axes) if x in _CHANNEL_AXES)

    def check_limits(self) -> None:
        check_pixel_count(*self.size)
        value_count = math.prod(self.size) * self.channel_count
        value_count = max(value_count, self.keyframe.size, math.prod(self.keyframe.chunks))
        if value_count * self._series.dtype.itemsize > MAX_DECODED_BYTES:
            raise CrispsegError(
                f"one page decodes to more than {MAX_DECODED_BYTES // 2**30} GiB; split it or "
                "save fewer channels"
            )

    def read_page(self, index: int) -> NDArray[Any]:
        """Decode only the planes that page `index` consists of."""
        shape, stack_shape = self._shape, [self._shape[i] for i in self._stack_axes]
        position = dict(zip(self._stack_axes, np.unravel_index(index, stack_shape), strict=True))
        key = [slice(position[i], position[i] + 1) if i in position else slice(None)
               for i in range(len(shape))]  # fmt: skip
        # The leading axes enumerate stored planes, and the others lie within a plane.
        split = next(i for i in range(len(shape)) if math.prod(shape[i:]) <= self.keyframe.size)
        ranges = [range(length)[part] for length, part in zip(shape[:split], key, strict=False)]
        indices = np.ravel_multi_index(np.ix_(*ranges), shape[:split]) if split else np.array(0)
        planes = [self._read_plane(int(plane_index)) for plane_index in indices.flat]
        values = planes[0] if len(planes) == 1 else np.stack(planes)
        values = values.reshape(*indices.shape, *shape[split:])[(..., *key[split:])]
        values = np.moveaxis(values, (self._axes.index("Y"), self._axes.index("X")), (0, 1))
        return values.reshape(*self.size, self.channel_count)

    def _read_plane(self, index: int) -> NDArray[Any]:
        series, keyframe = self._series, self.keyframe
        if series.is_truncated:  # ImageJ writes one IFD for a whole stack above 4 GB.
            dtype = series.dtype.newbyteorder(series.parent.byteorder)
            offset = series.dataoffset + index * keyframe.nbytes
            return series.parent.filehandle.read_array(dtype, keyframe.size, offset)
        plane = series[index]
        if plane is None or not plane.dataoffsets:
            raise ValueError(f"plane {index} is missing")
        segments = zip(plane.dataoffsets, plane.databytecounts, strict=False)
        # Some codecs fill in what a truncated strip lacks.
        if not keyframe.is_contiguous and max(map(sum, segments)) > plane.parent.filehandle.size:
            raise EOFError(f"plane {index} is truncated")
        return plane.asarray(maxworkers=1)


class TiffReader:
    """The pages of one file. It holds no file descriptor between calls; threads may share it."""

    def __init__(self, file: str | IO[bytes]) -> None:
        # An OME-TIFF can name other files, which are not ours to open.
        with tifffile.TiffFile(file, _multifile=False) as tiff:
            _check_ifd_chain(tiff)
            self._series = [_Series(series) for series in _find_image_series(tiff)]
        self._tiff, self._lock = tiff, threading.Lock()
        self._starts = [0, *accumulate(series.page_count for series in self._series)]
        self.page_count = self._starts[-1]

    def read_header(self, page: int) -> ImageHeader:
        series, _ = self._locate_page(page)
        keyframe = series.keyframe
        with self._reopen():
            orientation = keyframe.tags.valueof("Orientation", 1)
        channel_count = series.channel_count - (_find_alpha_index(series) is not None)
        if keyframe.photometric in (PHOTOMETRIC.PALETTE, PHOTOMETRIC.SEPARATED):
            channel_count = 3 if series.channel_count == keyframe.samplesperpixel else channel_count
        orientation = int(orientation) if orientation in range(1, 9) else 1
        return ImageHeader(series.size, orientation, "TIFF", channel_count, self.page_count)

    def read_values(self, page: int) -> NDArray[Any]:
        """Return the stored (height, width, channel count) values; palette indices stay indices."""
        series, index = self._locate_page(page)
        with self._reopen():
            return series.read_page(index)

    def decode(self, page: int) -> Raster:
        values, (series, _) = self.read_values(page), self._locate_page(page)
        with self._reopen():  # Long tag values are loaded on first use.
            return _interpret_values(values, series)

    def _locate_page(self, page: int) -> tuple[_Series, int]:
        if not 0 <= page < self.page_count:
            raise CrispsegError(f"page must be from 0 to {self.page_count - 1}, not {page}")
        series_index = bisect_right(self._starts, page) - 1
        self._series[series_index].check_limits()
        return self._series[series_index], page - self._starts[series_index]

    @contextmanager
    def _reopen(self) -> Iterator[None]:
        with self._lock:
            self._tiff.filehandle.open()
            try:
                yield
            finally:
                self._tiff.filehandle.close()


def open_stack(path: str) -> TiffReader:
    """Return a cached reader, since parsing every IFD for each page would be quadratic."""
    status = os.stat(path)  # noqa: PTH116
    signature = (os.getpid(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return _open_cached(os.path.realpath(path), signature)


@lru_cache(maxsize=8)
def _open_cached(path: str, _signature: tuple[int, ...]) -> TiffReader:
    return TiffReader(path)


def _check_ifd_chain(tiff: Any) -> None:
    """Refuse too many IFDs, and a chain that is cut short, which tifffile would only log."""
    if len(tiff.pages) > MAX_IFD_COUNT:
        raise CrispsegError(f"it has more than {MAX_IFD_COUNT:,} planes; split it")
    if not tiff.pages:
        raise EOFError("the file has no IFD")
    if (position := tiff.pages.next_page_offset) is not None:
        tiff.filehandle.seek(position)
        field = tiff.filehandle.read(tiff.tiff.offsetsize)
        if struct.unpack(tiff.tiff.offsetformat, field)[0] >= tiff.filehandle.size:
            raise EOFError("an IFD lies past the end of the file")


def _find_image_series(tiff: Any) -> list[Any]:
    """Return the full-resolution series, without thumbnails, masks and slide labels."""
    # Appending pages one by one makes each a series, and tifffile matches series in quadratic time.
    description = tiff.pages[1].aspage().shaped_description if len(tiff.pages) > 1 else None
    is_appended = description is not None and "truncated" not in description
    all_series = [] if is_appended else list(tiff.series)
    if is_appended:
        all_series = [tifffile.TiffPageSeries([plane.aspage()]) for plane in tiff.pages]
    elif all_series[0].kind == "generic" and len(all_series) > 1:
        # Grouping by shape has reordered the pages.
        planes = sorted((x for series in all_series for x in series), key=lambda x: x.treeindex)
        all_series = [tifffile.TiffPageSeries([plane]) for plane in planes]
    elif all_series[0].kind not in ("shaped", "ome"):
        return all_series[:1]
    images = [x for x in all_series if not (x.keyframe.is_reduced or x.keyframe.is_mask)]
    return images or all_series[:1]


def _find_alpha_index(series: _Series) -> int | None:
    """Return the index of the channel that ExtraSamples declares to be alpha."""
    keyframe = series.keyframe
    if series.channel_count != keyframe.samplesperpixel:
        return None
    if keyframe.photometric == PHOTOMETRIC.RGB and not keyframe.extrasamples:
        return 3 if series.channel_count == 4 else None  # OpenCV omits the tag.
    first_extra = series.channel_count - len(keyframe.extrasamples)
    kinds = enumerate(keyframe.extrasamples, first_extra)
    return next((index for index, kind in kinds if kind != EXTRASAMPLE.UNSPECIFIED), None)


def _interpret_values(values: NDArray[Any], series: _Series) -> Raster:
    """Apply the photometric interpretation, ExtraSamples and GDAL_NODATA tags."""
    keyframe, alpha_index = series.keyframe, _find_alpha_index(series)
    photometric, bit_depth = keyframe.photometric, keyframe.bitspersample
    is_decoded_rgb = photometric == PHOTOMETRIC.YCBCR and keyframe.compression in _JPEG_COMPRESSIONS
    has_own_color_space = series.channel_count == keyframe.samplesperpixel and not is_decoded_rgb
    rgb = None
    if has_own_color_space and photometric == PHOTOMETRIC.PALETTE:
        palette = keyframe.colormap.T  # 16 bits by the specification, but 8 from some writers.
        palette = (palette >> 8 if palette.max() > 255 else palette).astype(np.uint8)
        rgb = palette.take(values[..., 0], axis=0)
    elif has_own_color_space and photometric in _PILLOW_MODES:
        rgb = _convert_color_space(values, _PILLOW_MODES[photometric])
    elif bit_depth in (1, 2, 4):
        values = values.astype(np.uint8) * np.uint8(255 // (2**bit_depth - 1))
    if alpha_index is not None and not is_plausible_alpha(values[..., alpha_index]):
        alpha_index = None
    if rgb is not None and alpha_index is None:
        return Raster(rgb)
    if rgb is not None:
        return Raster(np.dstack([rgb, _get_high_byte(values[..., alpha_index])]), alpha_index=3)
    # tifffile's own `nodata` is 0 both for a missing tag and for a value that it cannot cast.
    nodata = keyframe.tags.valueof("GDAL_NODATA")
    return Raster(
        values,
        alpha_index,
        is_premultiplied=EXTRASAMPLE.ASSOCALPHA in keyframe.extrasamples,
        is_inverted=photometric == PHOTOMETRIC.MINISWHITE,
        nodata=float(nodata.replace(",", ".")) if nodata else None,
    )


def _get_high_byte(values: NDArray[Any]) -> NDArray[np.uint8]:
    return (values >> 8 * (values.itemsize - 1)).astype(np.uint8)


def _convert_color_space(values: NDArray[Any], mode: str) -> NDArray[np.uint8]:
    data = _get_high_byte(values[..., : Image.getmodebands(mode)]).tobytes()
    return np.array(Image.frombytes(mode, values.shape[1::-1], data).convert("RGB"))
