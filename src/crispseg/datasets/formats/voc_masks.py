"""VOC's mask directories without XML files: CVAT's "Segmentation mask", and `labelme2voc`."""

from functools import cache
from pathlib import Path

from crispseg.datasets.class_maps import VOC_INDICES, VOID_INDEX, ClassMap
from crispseg.datasets.classes import DEFAULT_CLASS
from crispseg.datasets.label_images import read_label_image
from crispseg.datasets.listing import Listing
from crispseg.datasets.mask_objects import add_void_pixels
from crispseg.datasets.reading import NO_PHOTO, Reading
from crispseg.datasets.regions import encode_values
from crispseg.datasets.voc_layout import (
    CLASS_DIRECTORY,
    OBJECT_DIRECTORY,
    add_mask_objects,
    load_class_map,
    read_image_sets,
    select_images,
)
from crispseg.errors import CrispsegError


def find_files(listing: Listing) -> list[Path]:
    """Return each image's class mask or, if it has none, its object mask."""
    has_xml = cache(lambda home: any((home / "Annotations").rglob("*.xml")))
    files: dict[tuple[Path, Path], Path] = {}
    for file in listing.offered(".png"):
        if (location := _locate_mask(file)) and not has_xml(location[0]):
            files.setdefault(location, file)  # `SegmentationClass` sorts first.
    return list(files.values())


def _locate_mask(file: Path) -> tuple[Path, Path] | None:
    """Return the export's directory, and the mask's path below its mask directory."""
    for index, name in enumerate(file.parts[:-1]):
        if name in (CLASS_DIRECTORY, OBJECT_DIRECTORY):
            return Path(*file.parts[:index]), Path(*file.parts[index + 1 :])
    return None


def read(files: list[Path], reading: Reading) -> None:
    get_splits = cache(lambda home: read_image_sets(home, reading.log))
    get_class_map = cache(lambda home: load_class_map(home, reading))
    listing = reading.listing
    for file in reading.each(files):
        home, name = _locate_mask(file) or (file.parent, Path(file.name))
        if (
            listing.root.is_relative_to(home) and listing.root != home
        ):  # A mask directory was named.
            listing = Listing(home)
        class_file, objects_file = home / CLASS_DIRECTORY / name, home / OBJECT_DIRECTORY / name
        reading.auxiliary_files |= {class_file, objects_file}
        with reading.log.about(file):
            image = listing.likeliest(select_images(listing.photos_with_stem(file.stem)), file)
            if image is None:
                raise CrispsegError(NO_PHOTO)
            split = get_splits(home).get(name.with_suffix("").as_posix()) or listing.split_of(image)
            if class_file.is_file():
                classes = read_label_image(class_file)
                class_map: ClassMap = get_class_map(home)
                sample = reading.photo(image, file, split, classes.size)
                add_mask_objects(reading, sample, class_file, classes, objects_file, class_map)
            elif (home / CLASS_DIRECTORY).is_dir():
                raise CrispsegError(f"{CLASS_DIRECTORY} has no {name} to give its classes; add it")
            else:
                _read_classless_objects(file, image, split, reading)
    reading.unlabelled_neighbours()


def _read_classless_objects(file: Path, image: Path, split: str | None, reading: Reading) -> None:
    objects = read_label_image(file)
    sample = reading.photo(image, file, split, objects.size)
    for value, counts in encode_values(objects.values).items():
        if (VOC_INDICES.get(value) if objects.is_color else value) == VOID_INDEX:
            add_void_pixels(reading, sample, file, counts)
        else:
            reading.add(sample, f"id {value}", reading.classes.label(DEFAULT_CLASS, file), counts)
