"""The photos on which int8 is calibrated and tried. None is from a split kept for scoring."""

import os
from collections.abc import Sequence
from pathlib import Path

from crispseg.datasets import Dataset, Sample, read_dataset
from crispseg.datasets.formats import FORMATS
from crispseg.datasets.listing import Listing
from crispseg.datasets.splits import split_of
from crispseg.errors import CrispsegError
from crispseg.media import Channels, find_images, image_size

PHOTOS = 32
_SCORED = {"val", "test"}


def training_photos(
    data: Dataset | str | os.PathLike[str], labels: str | None, channels: Channels | None = None
) -> list[Sample]:
    """Up to `PHOTOS`, spread over a dataset's training split or a folder of bare photos."""
    if isinstance(data, Dataset):
        photos = _from_dataset(data)
    elif labels or not _is_unlabelled_folder(Path(data)):
        photos = _from_dataset(read_dataset(data, labels, channels=channels))
    else:
        files = [x for x in find_images(data) if split_of(x.parent, Path(data)) not in _SCORED]
        photos = [Sample(file, image_size(file), channels=channels) for file in _spread(files)]
    if len(photos) < 2:
        raise CrispsegError(
            f"int8 needs at least two photos outside the val and test splits, and "
            f"{data.path if isinstance(data, Dataset) else data} has {len(photos)}; give more"
        )
    return photos


def _is_unlabelled_folder(path: Path) -> bool:
    if not os.path.isdir(path):  # noqa: PTH112
        return False
    try:
        listing = Listing(path)
        # A label file that does not parse may be what says which photos are for validation.
        return not (any(kind.claim(listing) for kind in FORMATS.values()) or listing.broken)
    except OSError:  # Reading it as a dataset explains this.
        return False


def _from_dataset(dataset: Dataset) -> list[Sample]:
    if dataset.splits.keys() <= _SCORED:
        return []
    # Where there are no splits, leave out the photos that training holds out by default.
    return _spread(dataset.splits.get("train") or dataset.with_validation().splits["train"])


def _spread[Item](items: Sequence[Item]) -> list[Item]:
    count = min(len(items), PHOTOS)
    return [items[place * len(items) // count] for place in range(count)]
