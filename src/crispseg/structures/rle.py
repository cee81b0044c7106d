"""COCO's run-length encoding, checked on the way in.

Runs alternate background and object, starting with background, down each column of the photo
in turn. Library decoders trust their counts and fill a whole photo, so reading is done here.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import batched
from typing import Any

import numpy as np
from hotcoco import mask as coco_mask
from numpy.typing import ArrayLike, NDArray

from crispseg.errors import CrispsegError

Rle = dict[str, Any]
Size = tuple[int, int]

MAX_AREA = 2**32 - 1  # COCO's runs are 32-bit.
# The rasteriser stores five samples for each pixel of outline, on the photo or off it.
MAX_OUTLINE = 10_000_000
_MAX_DIGITS = 7  # Of five bits each: enough for a signed difference of two runs.
_NOT_COUNTS = "an RLE mask's `counts` is not a COCO string; export it again"


def read_runs(rle: Mapping[str, Any]) -> tuple[NDArray[np.int64], Size]:
    """Return the runs and (height, width) of an RLE whose counts are a string or a list."""
    if not isinstance(rle, Mapping) or "size" not in rle or "counts" not in rle:
        raise CrispsegError("an RLE mask needs `size` and `counts`")
    size, counts = _whole_numbers(rle["size"], "size").tolist(), rle["counts"]
    if len(size) != 2 or not 0 < size[0] * size[1] <= MAX_AREA:
        raise CrispsegError("an RLE mask's `size` must be [height, width], under 2^32 pixels")
    if isinstance(counts, str):
        counts = counts.encode(errors="surrogatepass")
    runs = _whole_numbers(_decompress(counts) if isinstance(counts, bytes) else counts, "counts")
    height, width = size
    if runs.sum() != height * width:
        raise CrispsegError(
            f"an RLE mask's runs sum to {runs.sum()}, not {height}×{width}; export it again"
        )
    return runs, (height, width)


def checked_areas(counts: Sequence[str], size: Size) -> NDArray[np.int64]:
    """Return the areas of many compressed masks, having checked each as `read_runs` does.

    One pass over all the text spares NumPy's cost per call, which dwarfs the work on one mask.
    """
    if not counts:
        return np.zeros(0, np.int64)
    if not all(text and text.isascii() and text[-1] < "P" for text in counts):  # "P" is "more".
        raise CrispsegError(_NOT_COUNTS)
    numbers, last = _stored_numbers("".join(counts).encode())
    ends = np.searchsorted(last, np.cumsum([len(text) for text in counts]))
    lengths = np.diff(ends, prepend=0)
    # Lay the masks out as (background, object) pairs, so that both columns sum down at once.
    numbers = np.insert(numbers, ends[lengths % 2 == 1], 0).reshape(-1, 2)
    pairs = (lengths + 1) // 2
    stops = pairs.cumsum()
    starts = stops - pairs
    leading = numbers[starts, 0]
    numbers[starts, 0] = 0
    numbers[starts[1:]] -= np.add.reduceat(numbers, starts)[:-1]  # Restart the sum at each mask.
    runs = numbers.cumsum(axis=0)
    runs[starts, 0] = leading
    runs[stops[lengths % 2 == 1] - 1, 1] = 0
    totals = np.add.reduceat(runs, starts)
    if runs.min() < 0 or runs.max() > MAX_AREA or (totals.sum(axis=1) != size[0] * size[1]).any():
        raise CrispsegError(
            f"an RLE mask's runs do not sum to {size[0]}×{size[1]}; export it again"
        )
    return totals[:, 1]


def compress(runs: NDArray[np.int64], size: Size) -> Rle:
    """Return valid `runs` as a compressed RLE that is ready for JSON."""
    counts = coco_mask.rle_to_string({"size": list(size), "counts": runs.tolist()})
    return {"size": list(size), "counts": counts}


def rasterise(rings: Iterable[ArrayLike], size: Size) -> Rle:
    """Return the union of polygons as a compressed RLE, pixel for pixel as pycocotools does.

    A ring is [x, y, x, y, ...] or (K, 2). One of fewer than three points covers no pixel.
    """
    height, width = int(size[0]), int(size[1])
    if min(height, width) < 1 or height * width > MAX_AREA:
        raise CrispsegError(f"cannot draw a polygon on an image of {width}×{height} pixels")
    parts = [
        coco_mask.fr_poly(points.ravel().tolist(), height, width)
        for points in map(_points, rings)
        if len(points) >= 3
    ]
    if not parts:
        return compress(np.array([height * width]), (height, width))
    while len(parts) > 1:  # As a tree, since one `merge` of many parts takes quadratic time.
        parts = [coco_mask.merge(list(group)) for group in batched(parts, 16, strict=False)]
    return {"size": [height, width], "counts": parts[0]["counts"].decode()}


def _points(ring: ArrayLike) -> NDArray[np.float64]:
    try:
        points = np.asarray(ring, np.float64).reshape(-1, 2)
    except (TypeError, ValueError, OverflowError) as error:
        raise CrispsegError("a polygon must be a list of x, y pairs of numbers") from error
    reach = np.abs(points).max(initial=0)
    # `not <=` also refuses NaN. The first bound on the outline spares most rings the second.
    if not reach <= MAX_OUTLINE or (
        4 * reach * len(points) > MAX_OUTLINE
        and np.abs(points - np.roll(points, 1, axis=0)).sum() > MAX_OUTLINE
    ):
        raise CrispsegError(
            f"a polygon's coordinates and length must be finite and under {MAX_OUTLINE:,} pixels"
        )
    return points


def _whole_numbers(values: Any, field: str) -> NDArray[np.int64]:
    problem = f"an RLE mask's `{field}` must be whole numbers, none negative"
    try:
        numbers = np.asarray(values)
    except ValueError as error:
        raise CrispsegError(problem) from error
    kind = numbers.dtype.kind
    if (
        numbers.ndim != 1
        or kind not in "iuf"
        or not 0 <= numbers.min(initial=0) <= numbers.max(initial=0) <= MAX_AREA
        or (kind == "f" and (numbers % 1).any())
    ):
        raise CrispsegError(problem)
    return numbers.astype(np.int64, copy=False)


def _decompress(text: bytes) -> NDArray[np.int64]:
    runs, _ = _stored_numbers(text)
    # From the fourth on, each run is stored as its difference from the run two before.
    runs[1::2] = runs[1::2].cumsum()
    runs[2::2] = runs[2::2].cumsum()
    return runs


def _stored_numbers(text: bytes) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the numbers in COCO's signed LEB128, and the index of each one's last character.

    A character holds six bits, counted from "0": five of the number, lowest first, and "more".
    """
    digits = np.frombuffer(text, np.uint8) - np.uint8(48)
    if not len(digits) or digits.max() > 63 or digits[-1] >= 32:
        raise CrispsegError(_NOT_COUNTS)
    last = np.flatnonzero(digits < 32)
    numbers = ((digits[last] ^ 16).view(np.int8) - 16).astype(np.int64)  # Signed, five bits.
    longer = np.arange(len(last))
    # Going back from the first character wraps to the last, which ends a number as it should.
    for back in range(1, _MAX_DIGITS + 1):
        digit = digits[last[longer] - back]
        more = np.flatnonzero(digit >= 32)
        if not len(more):
            return numbers, last
        longer = longer[more]
        numbers[longer] = numbers[longer] * 32 + (digit[more] - 32)
    raise CrispsegError(_NOT_COUNTS)
