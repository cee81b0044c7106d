"""The inputs of a `predict` job: its images and pages, and those that need no prediction."""

import filecmp
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from crispseg.datasets import read_dataset
from crispseg.datasets.formats import FORMATS
from crispseg.datasets.listing import Listing
from crispseg.datasets.output import PREDICTION, RESULT, OutputFolder, is_prediction
from crispseg.datasets.splits import split_of
from crispseg.errors import CrispsegError
from crispseg.media import read_header
from crispseg.media.discovery import get_stem_key


class InputItem(NamedTuple):
    path: Path
    page: int | None = None
    """The index within a TIFF stack."""


def expand_pages(paths: Sequence[Path]) -> list[InputItem]:
    """Return one item for each page of a stack, and one for any other file."""
    items = []
    for path in paths:
        page_count = 1
        if path.suffix.lower() in (".tif", ".tiff"):
            with suppress(CrispsegError):  # It is reported when the image is read.
                page_count = read_header(path).page_count
        pages = range(page_count) if page_count > 1 else [None]
        items += [InputItem(path, page) for page in pages]
    return items


def find_splits(paths: Sequence[Path], sources: Sequence[Path]) -> dict[Path, str]:
    """Return the split of each image directory, if `paths` span more than one split."""
    roots = set(sources)
    splits = {}
    for directory in {path.parent for path in paths}:
        root = next((x for x in (directory, *directory.parents) if x in roots), directory)
        # A source such as `train/images` has its split one level up.
        if split := split_of(directory, root.parent if root.name == "images" else root):
            splits[directory] = split
    return splits if len(set(splits.values())) > 1 else {}


def exclude_earlier_outputs(
    paths: Sequence[Path], sources: Sequence[Path], output_directory: Path
) -> list[Path]:
    """Drop the overlays and label images of an earlier run, unless `sources` names them."""
    output, named = OutputFolder(output_directory), set(sources)
    return [x for x in paths if x in named or output.get_owner(x) not in (PREDICTION, RESULT)]


class ExistingDataset:
    """The images and ground truth that an output directory already holds, in any format."""

    def __init__(self, directory: Path) -> None:
        self._annotated: set[InputItem] = set()
        self._annotation_files: set[Path] = set()
        listing = Listing(directory)
        for name, format in FORMATS.items():
            with suppress(CrispsegError):  # The writers still protect each unreadable file.
                if not all(map(is_prediction, format.claim(listing))) or name == "yolo":
                    self._add_annotations(directory, name)
        self._images: dict[str, set[Path]] = {}
        for path in map(Path.resolve, listing.photos):
            if path not in self._annotation_files and not is_prediction(path):
                self._images.setdefault(get_stem_key(path.stem), set()).add(path)

    def _add_annotations(self, directory: Path, format: str) -> None:
        for sample in read_dataset(directory, format, strict=False).samples:
            if sample.is_labeled and sample.source and not is_prediction(sample.source):
                self._annotated.add(InputItem(sample.path.resolve(), sample.page))
                self._annotation_files.add(sample.source.resolve())

    def is_annotation_file(self, path: Path) -> bool:
        return path.resolve() in self._annotation_files

    def is_annotated(self, item: InputItem) -> bool:
        """Whether the image, or a copy of it with the same stem, has ground truth."""
        paths = [item.path.resolve(), *self._find_copies(item.path)]
        return any(InputItem(path, item.page) in self._annotated for path in paths)

    def is_stem_taken(self, stem: str, path: Path) -> bool:
        """Whether annotations named `stem` could be read as those of another image than `path`."""
        images = self._images.get(get_stem_key(stem), set())
        if not images or (len(images) == 1 and path.resolve() in images):
            return False
        return len(images) > 1 or not self._find_copies(path)

    def _find_copies(self, path: Path) -> list[Path]:
        images = self._images.get(get_stem_key(path.stem), set())
        if path.resolve() in images or not path.is_file():
            return []
        return [image for image in images if filecmp.cmp(image, path, shallow=False)]
