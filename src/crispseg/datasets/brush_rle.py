"""The bit-packed run-length encoding of Label Studio's brush masks.

The stream has a header: a value count (32 bits), the bits per value less one (5), and four widths
of a length field less one (4 each). Each chunk then has a repeat flag (1 bit), the index of a
width (2), its length less one, and either one repeated value or that many values. The values are
the image's RGBA channels in row order.
"""

import numpy as np

from crispseg.datasets.regions import decode_row_runs
from crispseg.datasets.shapes import MAX_RLE_LENGTH
from crispseg.errors import CrispsegError
from crispseg.structures import Mask
from crispseg.structures.rle import Size

_CHANNEL_COUNT = 4


class _BitReader:
    def __init__(self, data: bytes) -> None:
        self._data, self._position = data, 0

    def read_bits(self, bit_count: int) -> int:
        start, self._position = self._position, self._position + bit_count
        end_byte = (self._position + 7) // 8
        if end_byte > len(self._data):
            raise CrispsegError("a brush's `rle` is truncated; export it again")
        window = int.from_bytes(self._data[start // 8 : end_byte])
        return window >> (-self._position % 8) & ((1 << bit_count) - 1)


def decode_brush(data: bytes, size: Size) -> Mask:
    """Return the pixels with more than half of the highest alpha, since strokes have soft edges."""
    if len(data) > MAX_RLE_LENGTH:
        raise CrispsegError(f"a brush's `rle` is over the limit of {MAX_RLE_LENGTH:,} bytes")
    read_bits = _BitReader(data).read_bits
    value_count, value_bits = read_bits(32), read_bits(5) + 1
    length_bits = [read_bits(4) + 1 for _ in range(4)]
    if value_count != _CHANNEL_COUNT * size[0] * size[1]:
        raise CrispsegError(
            f"a brush's `rle` has {value_count:,} values, not 4 for each of {size[1]}×{size[0]} "
            "pixels; export it again"
        )
    values, ends, end = [], [], 0
    while end < value_count:
        is_repeat = read_bits(1)
        length = read_bits(length_bits[read_bits(2)]) + 1
        for _ in range(1 if is_repeat else length):
            start, end = end, min(end + (length if is_repeat else 1), value_count)
            value = read_bits(value_bits)
            if end // _CHANNEL_COUNT > start // _CHANNEL_COUNT:  # The run includes an alpha value.
                values.append(value)
                ends.append(end // _CHANNEL_COUNT)
    alphas = np.array(values)
    lengths = np.diff(ends, prepend=0)
    return decode_row_runs(alphas > alphas.max() // 2, lengths, (0, 0, size[1], size[0]), size)
