"""Where a YOLO dataset keeps the label file of each image."""

import os
from pathlib import Path
from urllib.parse import quote, unquote

from crispseg.datasets.formats.yolo_classes import CLASS_LISTS
from crispseg.datasets.listing import Listing

UNLABELED_KEY = "unlabeled"
"""The YAML key, and the directory, of images that nobody has annotated. Ultralytics ignores it."""


def find_label_files(listing: Listing) -> list[Path]:
    return [
        path
        for path in listing.offered(".txt")
        if path.name not in CLASS_LISTS
        and ("labels" in listing.folders(path) or listing.photos_with_stem(path.stem))
    ]


def find_label_file(image: Path) -> Path:
    """Return the image's label file, which need not exist. Either name may be percent-encoded."""
    file = _get_conventional_path(image)
    names = (file.name, unquote(file.name), quote(file.name, errors="replace"))
    candidates = (file.parent / name for name in dict.fromkeys(names) if "/" not in name)
    return next(filter(os.path.isfile, candidates), file)


def _get_conventional_path(image: Path) -> Path:
    """The last `images` directory becomes `labels`; failing that, labels lie beside the image."""
    parts = image.with_suffix(".txt").parts
    for index in reversed(range(len(parts) - 1)):
        if parts[index].lower() == "images":
            for name in ("labels", "Labels"):
                if Path(*parts[:index], name).is_dir():
                    return Path(*parts[:index], name, *parts[index + 1 :])
    return Path(*parts)
