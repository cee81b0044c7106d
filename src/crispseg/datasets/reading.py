"""The dataset under construction. A format hands over photos and shapes; the rest happens here."""

from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Literal

from crispseg.datasets.classes import DEFAULT_CLASS, Classes
from crispseg.datasets.dataset import Dataset, Split
from crispseg.datasets.findings import Findings
from crispseg.datasets.listing import Listing
from crispseg.datasets.sample import Sample
from crispseg.datasets.shapes import (
    NO_BOX,
    UNSTATED,
    Annotation,
    Box,
    Id,
    pack_rings,
    plainly_sound,
    settle,
)
from crispseg.datasets.splits import LEFT_OVER, ORDER, UNSPLIT
from crispseg.errors import CrispsegError
from crispseg.media import Channels, image_size, output_stems
from crispseg.media.images import MAX_PIXELS
from crispseg.progress import track
from crispseg.structures.rle import Size

IscrowdMeaning = Literal["crowd", "object"]
MissingLabelsMeaning = Literal["negative", "unlabeled"]

NO_PHOTO = "its photo was not found; put the photo in the dataset's folder or remove its labels"
NO_AREA = "a point or a line was skipped"
NO_PIXEL = "a shape that covers no pixel was skipped"
UNLABELED = "an image has no annotations yet, and is excluded from training and scoring"
UNREADABLE_UNLABELED = "an image without annotations cannot be read"
_BATCH = 1024  # Objects tested together; their vertices then stay in the processor's cache.


class Reading:
    def __init__(
        self,
        listing: Listing,
        *,
        strict: bool,
        iscrowd: IscrowdMeaning | None = None,
        missing_labels: MissingLabelsMeaning | None = None,
        channels: Channels | None = None,
    ) -> None:
        self.listing = listing
        self.iscrowd, self.missing_labels, self.channels = iscrowd, missing_labels, channels
        self.auxiliary_files: set[Path] = set()
        """Image files that are not samples, such as masks and Cellpose's flows."""
        self.log = Findings()
        self.log.strict = strict
        self.classes = Classes(self.log)
        self.splits: dict[str | None, list[Sample]] = {}
        self.labels_by_id: dict[str | None, dict[Id, int]] = {}
        self._waiting: list[tuple[Annotation, Sample, str]] = []

    def each[Item](self, files: Sequence[Item]) -> Iterable[Item]:
        """Yield `files`, under a progress bar if there are enough to wait for."""
        return track(files, "Reading labels") if len(files) > 200 else files

    def find_photo(self, name: str, file: Path, split: str | None) -> Path | None:
        """Find the photo that `file` records as `name`, counting a stale path as a repair."""
        path = self.listing.photo_named(name, file, split)
        if path is None:
            return None
        tail = name.replace("\\", "/").lstrip("./")
        if "/" in tail and not path.absolute().as_posix().endswith(tail):
            self.log.repair(
                "a photo was not at its recorded path and was found by name", file, name
            )
        elif "/" not in tail and split and self.listing.split_of(path) not in (split, None):
            self.log.warn(f"a photo of {split} was found in another split's folder", file, name)
        return path

    def photo(
        self, path: Path, source: Path | None, split: str | None, size: Size | None = None
    ) -> Sample:
        """Add a photo. `size` is the one that its labels record, if they record one."""
        size = size if size and all(size) else image_size(path)
        if min(size) < 1 or size[0] * size[1] > MAX_PIXELS:
            raise CrispsegError(
                f"a size of {size[1]}×{size[0]} is not from 1 pixel to {MAX_PIXELS // 10**6} "
                "megapixels; correct it"
            )
        sample = Sample(path, size, source=source, channels=self.channels)
        self.splits.setdefault(split, []).append(sample)
        return sample

    def add_unlabeled(self, images: Iterable[Path], split: str | None = None) -> None:
        """Add images that nobody has annotated. Training and scoring exclude them."""
        for path in images:
            try:
                self.photo(path, None, split or self.listing.split_of(path)).is_labeled = False
                self.log.repair(UNLABELED, path)
            except CrispsegError as error:  # Training and scoring would not have used it.
                self.log.warn(UNREADABLE_UNLABELED, path, str(error))

    def unlabelled(self, photos: Iterable[Path], split: str | None = None) -> None:
        """Add images that have no annotation file as negatives, which is YOLO's convention."""
        for path in photos:
            with self.log.about(path):
                self.photo(path, None, split or self.listing.split_of(path))
                self.log.repair("a photo has no label file and counts as having no objects", path)

    def find_unreferenced_images(self) -> list[Path]:
        """Return the images not yet added, in the directories of those that were."""
        if self.listing.is_file:
            return []
        paths = [sample.path for samples in self.splits.values() for sample in samples]
        directories = {path.parent.resolve() for path in paths}
        seen = {path.resolve() for path in (*paths, *self.auxiliary_files)}
        return [
            path
            for path in self.listing.photos
            if path.parent.resolve() in directories and path.resolve() not in seen
        ]

    def unlabelled_neighbours(self) -> None:
        """Add `find_unreferenced_images` as unlabeled samples."""
        self.add_unlabeled(self.find_unreferenced_images())

    def add(
        self,
        sample: Sample,
        where: str,
        label: int,
        shape: Sequence[Sequence[float]] | str | None,
        box: Box = NO_BOX,
        area: float = UNSTATED,
        crowd: bool = False,
        id: Id | None = None,
        score: float | None = None,
        is_void: bool = False,
        is_rectangle: bool = False,
    ) -> None:
        """Add an object given as flat rings, valid RLE counts, or None and a box."""
        packed: tuple[bytes, ...] | str | None
        if shape is None or isinstance(shape, str):
            packed = shape
        else:
            packed = pack_rings(shape)
            if 0 < len(packed) < len(shape):
                what = "a ring of under three points was dropped from its object"
                self.log.repair(what, sample.source or sample.path, where)
        found = Annotation(
            label, sample.size, packed, box, area, crowd, id, score, is_void, is_rectangle
        )
        self._waiting.append((found, sample, where))
        if len(self._waiting) >= _BATCH:
            self.flush()

    def add_void(self, sample: Sample, where: str, shape: Sequence[Sequence[float]] | str) -> None:
        """Add an ignore region for every class, given as flat rings or valid RLE counts."""
        self.add(sample, where, 0, shape, crowd=True, is_void=True)

    def flush(self) -> None:
        """Test the waiting objects' geometry and give them to their samples."""
        waiting, self._waiting = self._waiting, []
        sound = plainly_sound([found for found, _, _ in waiting]).tolist()
        for (found, sample, where), is_sound in zip(waiting, sound, strict=True):
            if is_sound:
                sample.objects.append(found)
                continue
            file = sample.source or sample.path
            with self.log.about(file, where):
                if settle(found, partial(self.log.repair, file=file, where=where)):
                    sample.objects.append(found)
                else:
                    self.log.repair(NO_PIXEL, file, where)

    def finish(self, format: str) -> Dataset:
        self.flush()
        if not self.splits:
            if not any(finding.level == "problem" for finding in self.log):
                self.log.problem("the labels list no photos", self.listing.path)
            self.splits[None] = []
        if all(category.dropped for category in self.classes.categories) and any(
            sample.objects for samples in self.splits.values() for sample in samples
        ):  # The placeholder label of a void region must index a class.
            self.classes.label(DEFAULT_CLASS, self.listing.path)
        categories, final = self.classes.final()
        ids = tuple(category.id for category in categories if category.id is not None)
        samples = [sample for split in self.splits.values() for sample in split]
        paths = [
            x.path if x.page is None else x.path.with_stem(f"{x.path.stem}_page{x.page:04d}")
            for x in samples
        ]
        for sample, stem in zip(samples, output_stems(paths), strict=True):
            sample.stem = stem
        if len(final) < len(self.classes.categories) or any(a != b for a, b in final.items()):
            for sample in samples:
                _relabel(sample, final)
        splits = {}
        for name, members in self.splits.items():
            own = self.labels_by_id.get(name)
            by_id = {id: final[n] for id, n in own.items() if n in final} if own else None
            split = Split(members, by_id or {id: n for n, id in enumerate(ids)}, self.log)
            splits[name or (LEFT_OVER if len(self.splits) > 1 else UNSPLIT)] = split
        return Dataset(
            path=self.listing.path,
            format=format,
            classes=tuple(category.name for category in categories),
            category_ids=ids,
            categories=tuple(category.details for category in categories),
            splits={name: splits[name] for name in ORDER if name in splits},
            _log=self.log,
            auxiliary_files=frozenset(self.auxiliary_files),
        )


def _relabel(sample: Sample, final: dict[int, int]) -> None:
    for found in sample.objects:
        found.label = 0 if found.is_void else final[found.label]
    if sample.negative is not None:
        sample.negative = tuple(final[n] for n in sample.negative if n in final)
        sample.not_exhaustive = tuple(final[n] for n in sample.not_exhaustive if n in final)
