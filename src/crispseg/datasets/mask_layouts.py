"""Finding mask files by their names, and the image that each one annotates."""

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path

from crispseg.datasets.image_groups import ImageGroup
from crispseg.datasets.listing import Listing
from crispseg.datasets.splits import parse_split_name

_WORDS = r"(masks?|labels?|instances?|annotations?|segmentations?|seg|gt)"
_DIRECTORY = re.compile(rf"(.*[-_ ])?{_WORDS}|.*masks", re.IGNORECASE)
_SUFFIX = re.compile(rf"(_cp)?[-_.]{_WORDS}$", re.IGNORECASE)
_PREFIX = re.compile(rf"^{_WORDS}(?=$|[-_\d])", re.IGNORECASE)
_NUMBER = re.compile(r"[-_. ]\d{1,9}$")
_IMAGE_WORDS = ("img", "image", "im", "raw")
_CELLPOSE_OUTPUT = re.compile(r"(_cp)?_(flows|output|outlines|dP|cellprob)$")
_LOSSLESS_SUFFIXES = (".png", ".tif", ".tiff", ".npy")
# Mostly used for photographs, so these are masks only in a directory named `masks`.
_OTHER_SUFFIXES = (".jpg", ".jpeg", ".gif", ".bmp")


@dataclass(frozen=True)
class MaskMatch:
    images: ImageGroup
    """The images that a mask file may annotate. Empty if there are none."""
    is_per_object: bool = False
    """Whether the file holds one of its image's objects, and other files the rest."""


class MaskLayout:
    """The mask files among those of a `Listing`."""

    def __init__(self, listing: Listing) -> None:
        self._listing = listing
        self._per_object_images: dict[Path, ImageGroup] = {}

    @cached_property
    def files(self) -> list[Path]:
        offered = self._listing.offered(*_LOSSLESS_SUFFIXES, *_OTHER_SUFFIXES)
        return [path for path in offered if self._is_mask(path)]

    def find_cellpose_outputs(self) -> list[Path]:
        """Return the flows and previews that Cellpose saves beside an image."""
        return [
            path
            for path in self._listing.photos
            if (match := _CELLPOSE_OUTPUT.search(path.stem))
            and self._find_named_images(path.stem[: match.start()])
        ]

    def match_images(self, file: Path) -> MaskMatch:
        if images := self._find_directory_images(file.parent):
            return MaskMatch(images, is_per_object=True)
        if self._has_mask_name(file) and (images := self._find_named_images(file.stem)):
            return MaskMatch(images)
        if _NUMBER.search(file.stem):  # `a_0.png`, `a_mask_1.png`
            return MaskMatch(self._find_named_images(_NUMBER.sub("", file.stem)), True)
        is_unnamed = _PREFIX.fullmatch(file.stem)  # `mask.png`
        return MaskMatch(self._find_only_image(file.parent) if is_unnamed else ImageGroup())

    def _is_mask(self, path: Path) -> bool:
        if self._has_mask_name(path):
            return True
        if path.suffix.lower() not in _LOSSLESS_SUFFIXES:
            return False
        stem = _NUMBER.sub("", path.stem)
        # An image can be called `face_mask_1.png` too, so its `face` image must exist.
        return bool(_SUFFIX.search(stem) and self._find_named_images(stem))

    def _has_mask_name(self, path: Path) -> bool:
        directories = self._listing.folders(path)
        if path.suffix.lower() not in _LOSSLESS_SUFFIXES:
            return "masks" in map(str.lower, directories)
        is_named = _SUFFIX.search(path.stem) or _PREFIX.fullmatch(path.stem)
        return bool(is_named) or any(map(_DIRECTORY.fullmatch, directories))

    def _find_named_images(self, stem: str) -> ImageGroup:
        base = _SUFFIX.sub("", stem)
        stems = [stem, base, Path(base).stem if Path(base).suffix[1:].isalpha() else base]
        stems += [f"{base}_{word}" for word in _IMAGE_WORDS]
        stems += [_PREFIX.sub(word, stem) for word in _IMAGE_WORDS]  # `mask_01` and `image_01`
        for candidate in dict.fromkeys(stems):
            images = self._listing.photos_with_stem(candidate).select(False, self._has_mask_name)
            if images:
                return images
        return ImageGroup()

    def _find_directory_images(self, directory: Path) -> ImageGroup:
        """Return the candidate images if every mask in `directory` is an object of one image."""
        if directory not in self._per_object_images:
            self._per_object_images[directory] = self._match_directory(directory)
        return self._per_object_images[directory]

    def _match_directory(self, directory: Path) -> ImageGroup:
        files, name = self._files_by_directory[directory], directory.name
        matches = [self._find_named_images(file.stem) for file in files]
        if not _PREFIX.fullmatch(name):  # `masks/a/0.png`, `a_masks/0.png`
            is_mirrored = any(images.select(name, _get_parent_name) for images in matches)
            is_beside_images = directory in self._images_by_directory
            if is_mirrored or is_beside_images or parse_split_name(name):
                return ImageGroup()
            return self._find_named_images(name)
        only_image = self._find_only_image(directory.parent)  # `a/images/a.png`, `a/masks/0.png`
        if not only_image:
            return only_image
        parent = only_image[0].parent
        is_matched = any(only_image[0] in x.select_in_directory(parent) for x in matches)
        is_named_after_image = only_image[0].stem == directory.parent.name
        is_per_object = (is_named_after_image and len(files) > 1) or (
            not is_matched
            and (is_named_after_image or len(files) > 1 or directory.parent != self._listing.root)
        )
        return only_image if is_per_object else ImageGroup()

    def _find_only_image(self, directory: Path) -> ImageGroup:
        directories = (directory, directory / "images", directory / "image")
        groups = [self._images_by_directory.get(x, []) for x in directories]
        return ImageGroup(chain(*groups) if sum(map(len, groups)) == 1 else ())

    @cached_property
    def _files_by_directory(self) -> dict[Path, list[Path]]:
        return _group_by_directory(self.files)

    @cached_property
    def _images_by_directory(self) -> dict[Path, list[Path]]:
        return _group_by_directory([x for x in self._listing.photos if not self._is_mask(x)])


def select_cellpose_masks(files: list[Path]) -> list[Path]:
    """Keep one of the copies that Cellpose saves of an image's masks, as its training does."""
    ranks = [2 if x.stem.endswith("_cp_masks") else int(x.name.endswith("_seg.npy")) for x in files]
    return [file for file, rank in zip(files, ranks, strict=True) if rank == min(ranks)]


def has_mask_suffix(stem: str) -> bool:
    """Whether `stem` is like `a_mask` or `a_mask_1`."""
    return bool(_SUFFIX.search(_NUMBER.sub("", stem)))


def _group_by_directory(paths: list[Path]) -> dict[Path, list[Path]]:
    groups = defaultdict(list)
    for path in paths:
        groups[path.parent].append(path)
    return dict(groups)


def _get_parent_name(path: Path) -> str:
    return path.parent.name
