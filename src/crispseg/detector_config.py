"""What running a converted transformers detector needs besides its graph."""

import msgspec

from crispseg.errors import CrispsegError

DETECTOR_GRAPH = "detector"
DETECTOR_CONFIG_FILE = "detector.json"
"""It is stored among an export's graphs, so that it has a checksum too."""


class ConversionError(CrispsegError):
    """A detector runs in PyTorch, but cannot be converted for another runtime."""


class DetectorConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    names: dict[int, str]
    """Class names by the index of their logit."""
    input_size: tuple[int, int]
    """The (height, width) to which every image is stretched."""
    antialias: bool
    """Whether the bilinear resize is antialiased and rounded to uint8, or plain and in float32."""
