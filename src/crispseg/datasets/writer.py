"""What every format's writer shares: one photo at a time, with a count of what is lost."""

import os
import posixpath
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, Self

from PIL import Image

from crispseg.datasets.output import PREDICTION, PREDICTIONS_FILE, OutputFolder, get_dataset_owner
from crispseg.datasets.sample import Sample
from crispseg.datasets.shapes import Annotation, Id
from crispseg.datasets.splits import UNSPLIT
from crispseg.datasets.staging import StagedOutput
from crispseg.media import is_image, output_stems, read_header
from crispseg.media.discovery import get_stem_key

_SUFFIXES = {"JPEG": ".jpg", "MPO": ".jpg", "PNG": ".png", "BMP": ".bmp", "WEBP": ".webp"}
_SUFFIXES |= {"TIFF": ".tif"}
_PHOTOGRAPHIC = ("JPEG", "MPO", "HEIF", "AVIF")


class Writer:
    """Use as a context manager.

    With `copy_photos` it writes a whole dataset, which appears only if the block succeeds.
    Otherwise it writes predictions, which are saved even if the block then fails. `source` names
    the ground truth that the output derives from: only the same `source` may replace that output.
    """

    def __init__(
        self,
        out_dir: str | os.PathLike[str],
        classes: Sequence[str],
        category_ids: Sequence[Id] | None = None,
        *,
        categories: Sequence[dict[str, Any]] | None = None,
        copy_photos: bool = False,
        has_masks: bool = True,
        source: str | None = None,
    ) -> None:
        is_ground_truth = copy_photos or source is not None
        owner = get_dataset_owner(source, type(self).__name__) if is_ground_truth else PREDICTION
        self.out = (StagedOutput if copy_photos else OutputFolder)(Path(out_dir), owner)
        self.classes = list(classes)
        self.category_ids = list(category_ids or range(1, len(classes) + 1))
        self.categories = list(categories or [{}] * len(classes))
        self.copy_photos = copy_photos
        self.copies_images = copy_photos
        """Whether images are copied. Set it for predictions on images that are temporary."""
        self.has_masks = has_masks
        self.lost: Counter[str] = Counter()
        """What the format could not hold, and how often."""
        self.photos = 0
        self._stem_counts: dict[Path, Counter[str]] = {}
        self.start()

    def add(self, sample: Sample, split: str = UNSPLIT) -> None:
        """Write one photo's labels. Its `stem` must differ from those added before."""
        stem = sample.stem or output_stems([sample.path])[0]
        directory = "" if split == UNSPLIT else split
        if any(annotation.score is not None for annotation in sample.objects):
            self.out.replaces_unknown_owner = False
        if self.copy_photos or directory or (image := self.get_in_place_path(sample)) is None:
            self.write(sample, stem, directory)
        else:
            self.write_in_place(sample, stem, image)
        self.photos += 1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if isinstance(self.out, StagedOutput):
            with closing(self.out):
                if error is None:
                    self.finish()
                    self.out.commit()
        elif error is None or self.photos:
            self.finish()

    def start(self) -> None:
        """Reserve the files that `finish` will write."""

    def write(self, sample: Sample, stem: str, split: str) -> None:
        """Write one photo. `split` is empty if the dataset has none."""
        raise NotImplementedError

    def write_in_place(self, sample: Sample, stem: str, image: Path) -> None:
        """Write a prediction where the format's reader looks for the annotations of `image`.

        `image` is the sample's path relative to the output directory.
        """
        directory = image.parent
        if directory.name.lower() == "images":
            directory = directory.parent
        elif stem == image.stem:
            directory = Path()
        self.write(sample, image.stem, "/".join(directory.parts))

    def get_in_place_path(self, sample: Sample) -> Path | None:
        """Return the image's path inside the output directory, if its stem identifies it there."""
        root = self.out.path.resolve()
        directory = sample.path.parent.resolve()
        if sample.embedded or sample.page is not None or not directory.is_relative_to(root):
            return None
        if directory not in self._stem_counts:
            stems = [path.stem for path in directory.glob("*") if is_image(path)]
            stems += [Path(PREDICTIONS_FILE).stem] * (directory == root)
            self._stem_counts[directory] = Counter(map(get_stem_key, stems))
        is_unique = self._stem_counts[directory][get_stem_key(sample.path.stem)] == 1
        return directory.relative_to(root) / sample.path.name if is_unique else None

    def finish(self) -> None:
        """Write the files that describe the whole set."""

    def place_photo(self, sample: Sample, folder: str, stem: str, seen_from: str) -> str:
        """Copy the photo to `folder` if copying, and return its path as seen from `seen_from`."""
        if self.copies_images or sample.embedded or sample.page is not None:
            return posixpath.relpath(
                self._copy(sample, posixpath.join(folder, stem)), seen_from or "."
            )
        return self.get_relative_path(sample, seen_from)

    def get_relative_path(self, sample: Sample, seen_from: str = "") -> str:
        """Return the image's own path, relative to the output's subdirectory `seen_from`."""
        photo = sample.path.parent.resolve() / sample.path.name
        home = (self.out.path / seen_from).resolve()
        name = Path(os.path.relpath(photo, home)) if photo.drive == home.drive else photo
        return name.as_posix().encode(errors="replace").decode()

    def _copy(self, sample: Sample, name: str) -> str:
        photo = sample.photo()
        header = read_header(photo)
        format = header.format
        # Tools disagree on EXIF orientation and few read HEIC, so those photos are redrawn.
        # A TIFF is not, because it may have more channels and bits than the copy would.
        is_portable = format == "TIFF" or (format in _SUFFIXES and header.orientation == 1)
        as_it_is = is_portable and sample.page is None
        name += _SUFFIXES[format] if as_it_is else ".jpg" if format in _PHOTOGRAPHIC else ".png"
        with self.out.file(name) as scratch:
            if not as_it_is:
                Image.fromarray(sample.pixels()).save(scratch, quality=95, subsampling=0)
                self.lost["a turned or unusual photo was saved again, upright, as JPEG or PNG"] += 1
            elif isinstance(photo, bytes):
                scratch.write_bytes(photo)
            else:
                shutil.copyfile(photo, scratch)
        return name

    def drawable(self, sample: Sample) -> Iterator[Annotation]:
        """Yield the objects with pixels, for a format that holds no ids and no LVIS lists."""
        if sample.negative is not None:
            self.lost["a photo's LVIS lists of absent and partly labelled classes were lost"] += 1
        if sample.id is not None:
            self.lost["a photo's COCO ids and other fields were lost"] += 1
        for found in sample.objects:
            if found.area:
                yield found
            else:
                self.lost["an object with an empty mask was left out"] += 1
