"""The rules that turn any pixel format into 8-bit RGB."""

from dataclasses import dataclass
from typing import Any, Self, cast

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from crispseg.errors import CrispsegError
from crispseg.media.channels import Channels, select_channels
from crispseg.media.scaling import scale_to_uint8

_FULL_SCALE_VALUES = (1, 2**8 - 1, 2**10 - 1, 2**12 - 1, 2**14 - 1, 2**16 - 1, 2**32 - 1)


@dataclass(frozen=True, eq=False)
class Raster:
    """Decoded values, and how to interpret them. Every decoder returns one."""

    values: NDArray[Any]
    """(height, width, channel count), of any numeric dtype."""
    alpha_index: int | None = None
    is_premultiplied: bool = False
    is_inverted: bool = False
    """Whether the lowest value is white."""
    nodata: float | None = None

    @classmethod
    def from_array(cls, array: NDArray[Any]) -> Self:
        """Wrap gray, gray and alpha, RGB, RGBA or multi-band values with channels last."""
        values = array[..., None] if array.ndim == 2 else array
        if (
            values.ndim != 3
            or values.shape[2] > max(4, min(values.shape[:2]))  # Channels first.
            or not values.size
            or values.dtype.kind not in "buif"
        ):
            raise CrispsegError(
                "an image array must hold numbers as (height, width) or (height, width, "
                f"channels), not {array.dtype} as {array.shape}"
            )
        has_alpha = values.shape[2] in (2, 4) and is_plausible_alpha(values[..., -1])
        return cls(values, values.shape[2] - 1 if has_alpha else None)

    @classmethod
    def from_pillow(cls, image: Image.Image) -> Self:
        """Decode a PIL image of any mode."""
        if image.mode != "F" and not image.mode.startswith("I"):
            mode = "RGBA" if image.has_transparency_data else "L" if image.mode == "L" else "RGB"
            image = image if image.mode == mode else image.convert(mode)
        return cls.from_array(np.array(image))

    def to_rgb(self, channels: Channels | None = None) -> NDArray[np.uint8]:
        """Return C-contiguous RGB, with transparent pixels on white as a viewer shows them.

        One channel becomes gray, and two become red and green. An alpha channel is data, and not
        transparency, if `channels` is given and includes it.
        """
        values, alpha_index = self.values, self.alpha_index
        if alpha_index is not None and channels is None:
            channels = tuple(x + 1 for x in range(values.shape[2]) if x != alpha_index)[:3]
        elif alpha_index is not None and alpha_index + 1 in (channels or ()):
            alpha_index = None
        selected = select_channels(values, channels)
        rgb: Any = np.ascontiguousarray(
            scale_to_uint8(selected, self.nodata, invert=self.is_inverted)
        )
        if rgb.shape[2] == 1:
            rgb = cv2.cvtColor(rgb, cv2.COLOR_GRAY2RGB)
        elif rgb.shape[2] == 2:
            rgb = np.pad(rgb, ((0, 0), (0, 0), (0, 1)))
        if alpha_index is not None:
            rgb = _composite_on_white(rgb, values[..., alpha_index], self.is_premultiplied)
        return cast(NDArray[np.uint8], rgb)


def is_plausible_alpha(channel: NDArray[Any]) -> bool:
    """Whether `channel` can be opacity: it has 8 bits, or its maximum is a full-scale value.

    Arrays cannot declare a fourth channel to be near-infrared, and TIFF writers call it alpha by
    default.
    """
    return channel.dtype == np.uint8 or channel.max().item() in _FULL_SCALE_VALUES


def _composite_on_white(
    rgb: NDArray[np.uint8], alpha: NDArray[Any], is_premultiplied: bool
) -> NDArray[Any]:
    # A wide dtype does not tell the range: uint16 often holds 8- or 12-bit values.
    maximum = 255 if alpha.dtype == np.uint8 else alpha.max().item()
    opaque = next((value for value in _FULL_SCALE_VALUES if value >= maximum), maximum)
    if alpha.min().item() >= opaque:
        return rgb
    weight = np.clip(alpha.astype(np.float32) / np.float32(opaque), 0, 1)
    if is_premultiplied:
        return np.rint(rgb + 255 * (1 - weight[..., None])).clip(0, 255).astype(np.uint8)
    return cv2.blendLinear(rgb, np.full_like(rgb, 255), weight, 1 - weight)
