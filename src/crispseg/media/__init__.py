"""Photos and videos in, pictures and tables out."""

from crispseg.media.channels import Channels, parse_channels, validate_channels
from crispseg.media.discovery import (
    IMAGE_SUFFIXES,
    find_images,
    is_image,
    is_searched,
    is_video,
    make_results_folder,
    new_results_folder,
    output_stems,
    safe_stem,
)
from crispseg.media.header import ImageHeader, describe_default_channels
from crispseg.media.images import (
    ImageReference,
    ImageSource,
    image_size,
    open_image,
    read_header,
    read_image,
    read_raw_pages,
    turn_upright,
)
from crispseg.media.table import open_table

__all__ = [
    "IMAGE_SUFFIXES",
    "Channels",
    "ImageHeader",
    "ImageReference",
    "ImageSource",
    "describe_default_channels",
    "find_images",
    "image_size",
    "is_image",
    "is_searched",
    "is_video",
    "make_results_folder",
    "new_results_folder",
    "open_image",
    "open_table",
    "output_stems",
    "parse_channels",
    "read_header",
    "read_image",
    "read_raw_pages",
    "safe_stem",
    "turn_upright",
    "validate_channels",
]
