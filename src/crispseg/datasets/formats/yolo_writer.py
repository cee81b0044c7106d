"""Writing YOLO datasets, and predictions that keep the class indices of existing labels."""

import posixpath
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from filelock import FileLock
from numpy.typing import NDArray

from crispseg.datasets.formats.yolo_classes import (
    CONFIG_FILE,
    CONFIG_SUFFIXES,
    ClassList,
    find_class_lists,
    is_config,
)
from crispseg.datasets.formats.yolo_layout import UNLABELED_KEY, find_label_file, find_label_files
from crispseg.datasets.listing import Listing
from crispseg.datasets.outlines import join, trace
from crispseg.datasets.output import LOCK_FILE, is_prediction
from crispseg.datasets.sample import Sample
from crispseg.datasets.shapes import Annotation, rectangle
from crispseg.datasets.writer import Writer
from crispseg.errors import CrispsegError, one_line
from crispseg.media import is_searched


class YoloWriter(Writer):
    """Writes `labels/SPLIT/STEM.txt` and `data.yaml`; with the photos, `images/SPLIT/`.

    Predictions use the class list that already governs their directory, if there is one.
    """

    def start(self) -> None:
        self._folders: dict[str, str] = {}
        self._has_unlabeled = False
        self._class_lists: dict[str, ClassList] = {}
        if self.copy_photos:
            return
        listing = Listing(self.out.path.resolve())
        self._root = listing.path
        self._configs = list(filter(is_config, listing.offered(*CONFIG_SUFFIXES)))
        label_files = find_label_files(listing)
        self._label_directories = {file.parent for file in label_files}
        self._is_dataset = bool(label_files or listing.photos) and is_searched(self._root)
        ground_truth = next((file for file in label_files if not is_prediction(file)), None)
        if ground_truth and not self._find_class_lists(ground_truth.parent):
            raise CrispsegError(
                one_line(
                    f"{ground_truth} has no data.yaml or classes.txt, so the classes of new labels "
                    "cannot be matched to it; add one, or choose another --out"
                )
            )
        if not self._find_class_lists(self._root / "labels"):
            self.out.reserve(CONFIG_FILE)

    def write(self, sample: Sample, stem: str, split: str) -> None:
        if sample.is_labeled:
            self._write_labels(sample, posixpath.join("labels", split, f"{stem}.txt"))
        if self.copy_photos:
            folder = f"images/{split}".rstrip("/")
            if sample.is_labeled:
                self._folders[split or "train"] = folder
            else:  # Inside a split, an image without a label file is a negative.
                folder, self._has_unlabeled = f"{UNLABELED_KEY}/{folder}", True
            self.place_photo(sample, folder, stem, folder)

    def write_in_place(self, sample: Sample, stem: str, image: Path) -> None:
        directories = list(image.parent.parts)
        indices = [index for index, name in enumerate(directories) if name.lower() == "images"]
        existing = find_label_file(self._root / image)
        if existing.parent in self._label_directories and existing.is_relative_to(self._root):
            directories = list(existing.parent.relative_to(self._root).parts)
        elif indices:
            directories[indices[-1]] = "labels"
        else:
            directories = ["labels", *(directories if stem != image.stem else ())]
        self._write_labels(sample, "/".join([*directories, f"{image.stem}.txt"]))

    def _write_labels(self, sample: Sample, name: str) -> None:
        self.out.reserve(name)
        class_list = None if self.copy_photos else self._get_class_list(posixpath.dirname(name))
        rows = []
        for found in self.drawable(sample):
            if found.crowd:
                self.lost["an ignore region was left out"] += 1
                continue
            if found.score is not None:
                self.lost["an object's score was left out"] += 1
            with self.out.reporting(name):
                index = (
                    class_list.get_index(self.classes[found.label]) if class_list else found.label
                )
            numbers = (self._points(found) / sample.size[::-1]).clip(0, 1).ravel()
            rows.append(f"{index} {' '.join(f'{number:.6f}' for number in numbers)}\n")
        self.out.write(name, "".join(rows))

    def _get_class_list(self, directory: str) -> ClassList:
        if directory not in self._class_lists:
            if not (files := self._find_class_lists(self._root / directory)):
                # Under the lock, because several processes may each find that there is none.
                with self.out.reporting(CONFIG_FILE), FileLock(self._root / LOCK_FILE):
                    if not (self._root / CONFIG_FILE).exists():
                        self._write_config({})
                files = [self._root / CONFIG_FILE]
            self._class_lists[directory] = ClassList(files, self._root)
        return self._class_lists[directory]

    def _find_class_lists(self, label_directory: Path) -> list[Path]:
        """Return the class lists that apply to `label_directory`, in the reader's precedence."""
        directories = [label_directory, *label_directory.parents]
        inside = [x for x in directories if x.is_relative_to(self._root)]
        files = [file for directory in inside for file in find_class_lists(directory)]
        if not any(file.suffix in CONFIG_SUFFIXES for file in files) and len(self._configs) == 1:
            files += self._configs
        # The output directory may be one split of a dataset, or its `images` or `labels`.
        for directory in self._root.parents[:2] if self._is_dataset else ():
            files = files or find_class_lists(directory)
        return sorted(files, key=lambda file: file.suffix not in CONFIG_SUFFIXES)

    def _points(self, found: Annotation) -> NDArray[np.float64]:
        x0, y0, x1, y1 = found.box
        if not found.has_mask and not self.has_masks:
            return np.array([[(x0 + x1) / 2, (y0 + y1) / 2], [x1 - x0, y1 - y0]])
        if not found.has_mask:  # Ultralytics drops every polygon of a set that has one box row.
            self.lost["a box with no mask became a rectangular mask"] += 1
            return np.reshape(rectangle(x0, y0, x1, y1), (4, 2))
        rings = found.rings
        if len(rings) == 1 and ((rings[0] >= 0) & (rings[0] <= found.size[::-1])).all():
            # On the rasteriser's grid of fifths, six decimals cannot tip a vertex either way.
            return np.floor(rings[0] * 5 + 0.5) / 5
        parts = trace(found.mask())
        if len(parts) > 1:
            self.lost["an object's separate parts were joined by lines of no width"] += 1
        return join(parts)

    def finish(self) -> None:
        if not self.copy_photos:
            if not (self._class_lists or self._configs):
                self._get_class_list("labels")
            return
        config: dict[str, Any] = dict(self._folders)
        for key in ("train", "val") if config else ():
            if key not in config:  # Ultralytics insists on both.
                config[key] = next(iter(self._folders.values()))
                self.lost[f"there is no {key} split, so {CONFIG_FILE} reuses `{config[key]}`"] += 1
        if self._has_unlabeled:
            config[UNLABELED_KEY] = f"{UNLABELED_KEY}/images"
        self._write_config(config)

    def _write_config(self, paths: dict[str, Any]) -> None:
        config = paths | {"nc": len(self.classes), "names": dict(enumerate(self.classes))}
        self.out.write(CONFIG_FILE, yaml.safe_dump(config, allow_unicode=True, sort_keys=False))
