"""Selection of the channels (bands) that become red, green and blue."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crispseg.errors import CrispsegError

Channels = tuple[int, ...]
"""One to three channel numbers, counted from 1 as in GDAL and ImageJ."""


def validate_channels(channels: Sequence[int] | None) -> Channels | None:
    """Return `channels` as a tuple. A single integer counts as one channel."""
    if channels is None:
        return None
    numbers = list(channels) if np.iterable(channels) else [channels]
    are_positive = all(isinstance(number, int | np.integer) and number > 0 for number in numbers)
    if not (are_positive and 1 <= len(numbers) <= 3):
        raise CrispsegError(
            f"channels must be one to three channel numbers counted from 1, such as 4,3,2; "
            f"got {channels!r}"
        )
    return tuple(map(int, numbers))


def parse_channels(text: str | None) -> Channels | None:
    """Parse the value of `--channels`, such as `4,3,2`."""
    if text is None:
        return None
    fields: list[Any] = text.replace(",", " ").split()
    return validate_channels([int(field) if field.isdecimal() else field for field in fields])


def select_channels(image: NDArray[Any], channels: Channels | None) -> NDArray[Any]:
    """Return the given `channels` of a (height, width, count) array, or its first three."""
    if channels is None:
        return image if image.shape[2] <= 3 else image[..., :3]
    if max(channels) > image.shape[2]:
        raise CrispsegError(
            f"channel {max(channels)} was requested, but the image has {image.shape[2]}; "
            "select others with --channels"
        )
    return image[..., [number - 1 for number in channels]]
