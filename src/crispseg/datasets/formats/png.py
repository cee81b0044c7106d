"""Mask images beside images: instance ids, binary or semantic masks, or one mask per object."""

import json
import posixpath
from collections import defaultdict
from pathlib import Path

import numpy as np
from msgspec import Struct
from PIL import Image

from crispseg.datasets.class_maps import VOID
from crispseg.datasets.label_images import MAX_OBJECTS, read_label_image
from crispseg.datasets.listing import Listing
from crispseg.datasets.mask_layouts import MaskLayout, has_mask_suffix, select_cellpose_masks
from crispseg.datasets.mask_sets import MaskSet
from crispseg.datasets.output import is_prediction
from crispseg.datasets.parsing import decode_json, read_bytes
from crispseg.datasets.reading import NO_PHOTO, NO_PIXEL, Reading
from crispseg.datasets.regions import encode_values
from crispseg.datasets.sample import Sample
from crispseg.datasets.splits import parse_split_name
from crispseg.datasets.writer import Writer
from crispseg.errors import CrispsegError

_CLASS_LIST = "class_names.txt"


class _Object(Struct):
    label: str
    iscrowd: bool = False
    score: float | None = None


class _Legend(Struct):
    """`STEM.json` beside a label image: the class of each number."""

    instances: dict[int, _Object]


def claim(listing: Listing) -> list[Path]:
    layout = MaskLayout(listing)
    # A folder `with_mask` of photos is not a folder of masks: some file in it must have a photo.
    folders = {path.parent for path in layout.files if layout.match_images(path).images}
    return [path for path in layout.files if path.parent in folders]


def read(files: list[Path], reading: Reading) -> None:
    layout, mask_set = MaskLayout(reading.listing), MaskSet(reading)
    files_by_image: defaultdict[Path, list[Path]] = defaultdict(list)
    per_object_files = set()
    for file in files:
        with reading.log.about(file):
            match = layout.match_images(file)
            if image := reading.listing.likeliest(match.images, file):
                files_by_image[image].append(file)
                per_object_files.update([file] if match.is_per_object else [])
            elif is_prediction(file):
                reading.log.repair("a predicted mask whose image is elsewhere was skipped", file)
            else:
                raise CrispsegError(NO_PHOTO)
    if all(file.with_suffix(".json").is_file() for file in files):
        reading.classes.declare_from(reading.listing.root / _CLASS_LIST)
    class_directories = _find_class_directories(files_by_image, per_object_files)
    for image, own_files in reading.each(list(files_by_image.items())):
        own_files = select_cellpose_masks(own_files)
        with reading.log.about(own_files[-1]):
            if len(own_files) == 1 and own_files[0].with_suffix(".json").is_file():
                _read_with_legend(own_files[0], image, reading)
                continue
            names = {x: x.parent.name if x.parent in class_directories else None for x in own_files}
            whole_files = [x for x in own_files if x not in per_object_files and not names[x]]
            # `a_mask.png` and `a_mask_1.png` are two objects, but `a_1.png` is another image's.
            is_series = len(whole_files) == 1 and all(has_mask_suffix(x.stem) for x in own_files)
            is_per_object = any(file in per_object_files for file in own_files)
            if whole_files and len(own_files) > 1 and not is_series:
                other = next(file for file in own_files if file != whole_files[0])
                raise CrispsegError(
                    f"{whole_files[0]} and {other} both match {image.name}; remove one, add the "
                    "image that it annotates, or name the directory of masks to read"
                )
            mask_set.add_image(image, names, is_per_object)
    mask_set.finish()
    reading.auxiliary_files.update(files, layout.find_cellpose_outputs())
    reading.unlabelled_neighbours()


def _find_class_directories(
    files_by_image: dict[Path, list[Path]], per_object_files: set[Path]
) -> set[Path]:
    """Return the directories of a layout such as `masks/leaf/a.png` and `masks/stone/a.png`."""
    directories: set[Path] = set()
    parents: set[Path] = set()
    for image, files in files_by_image.items():
        own = {
            file.parent
            for file in files
            if file not in per_object_files
            and file.parent.parent.name.lower() == "masks"
            and file.parent.name != image.parent.name
            and not parse_split_name(file.parent.name)
        }
        directories |= own
        parents.update(directory.parent for directory in own if len(own) > 1)
    return {directory for directory in directories if directory.parent in parents}


def _read_with_legend(file: Path, image: Path, reading: Reading) -> None:
    legend_file = file.with_suffix(".json")
    with reading.log.about(legend_file):
        legend = decode_json(read_bytes(legend_file), _Legend).instances
        with reading.log.about(file):
            label_image = read_label_image(file)
            masks = encode_values(label_image.values)
            for value in sorted(legend.keys() - masks.keys()):
                reading.log.repair(NO_PIXEL, legend_file, f"id {value}")
            sample = reading.photo(image, file, reading.listing.split_of(image), label_image.size)
            for value, counts in masks.items():
                with reading.log.about(file, where := f"id {value}"):
                    if (entry := legend.get(value)) is None:
                        raise CrispsegError(f"{legend_file.name} gives it no class; add it there")
                    if entry.label == VOID:
                        reading.add_void(sample, where, counts)
                        continue
                    label = reading.classes.label(entry.label, file)
                    reading.add(
                        sample, where, label, counts, crowd=entry.iscrowd, score=entry.score
                    )


class PngWriter(Writer):
    """Writes 16-bit `SPLIT/masks/STEM.png` and its legend; with the photos, `SPLIT/images/`."""

    def start(self) -> None:
        if self.copy_photos:
            self.out.write(_CLASS_LIST, "\n".join([*self.classes, ""]))

    def write(self, sample: Sample, stem: str, split: str) -> None:
        if sample.is_labeled:
            self._write_mask(sample, posixpath.join(split, "masks", stem))
        if self.copy_photos:
            folder = posixpath.join(split, "images")
            self.place_photo(sample, folder, stem, folder)

    def _write_mask(self, sample: Sample, name: str) -> None:
        self.out.reserve(f"{name}.json")
        drawable = list(self.drawable(sample))
        objects = dict(enumerate((found for found in drawable if found.has_mask), 1))
        if len(objects) > MAX_OBJECTS:
            raise CrispsegError(f"{sample.path}: a PNG holds {MAX_OBJECTS:,} objects; use coco")
        self.lost.update(["a box with no mask was left out"] * (len(drawable) - len(objects)))
        ids = np.zeros(sample.size, np.uint16)
        legend = {}
        # Small objects claim their pixels first, so that overlaps hide as few objects as they can.
        for value in sorted(objects, key=lambda n: (objects[n].crowd, objects[n].area)):
            found, mask = objects[value], objects[value].mask()
            free = mask.crop & (ids[mask.window] == 0)
            ids[mask.window][free] = value
            if not free.any():
                self.lost["an object wholly covered by others was left out"] += 1
                continue
            if np.count_nonzero(free) < mask.area:
                self.lost["an object lost pixels to a smaller one that overlaps it"] += 1
            label = VOID if found.is_void else self.classes[found.label]
            entry = {"label": label, "iscrowd": found.crowd}
            legend[value] = entry | ({} if found.score is None else {"score": found.score})
        with self.out.file(f"{name}.png") as scratch:
            Image.fromarray(ids).save(scratch, compress_level=3)
        text = json.dumps({"instances": dict(sorted(legend.items()))}, ensure_ascii=False)
        self.out.write(f"{name}.json", text + "\n")
