"""Image metadata that is known before decoding, and the size limits checked against it."""

from dataclasses import dataclass

from crispseg.errors import CrispsegError

MAX_PIXELS = 300_000_000


@dataclass(frozen=True)
class ImageHeader:
    """What a file says about its pixels before they are decoded."""

    stored_size: tuple[int, int]
    """(height, width) before any turn."""
    orientation: int
    """EXIF's, 1 to 8. Always 1 for HEIC, whose decoder turns the pixels itself."""
    format: str = ""
    """The container, by Pillow's name: `JPEG`, `PNG`, `TIFF` and so on."""
    channel_count: int = 3
    """Excluding alpha."""
    page_count: int = 1
    """The number of images in a TIFF stack. Pages that hold channels count as one image."""

    @property
    def size(self) -> tuple[int, int]:
        """(height, width), upright."""
        height, width = self.stored_size
        return (width, height) if self.orientation >= 5 else (height, width)


def check_pixel_count(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise CrispsegError(
            f"it has more than {MAX_PIXELS // 10**6} megapixels ({width}×{height}); "
            "downscale or split it"
        )


def describe_default_channels(header: ImageHeader) -> str | None:
    """Return the notice for a file of which the default selection omits channels, else None."""
    if header.channel_count <= 3:
        return None
    return f"Reading channels 1,2,3 of {header.channel_count} as RGB; --channels selects others."
