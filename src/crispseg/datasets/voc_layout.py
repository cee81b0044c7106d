"""The directories of Pascal VOC's segmentation task, which CVAT and LabelMe export too."""

from pathlib import Path

import numpy as np

from crispseg.datasets.class_maps import BACKGROUND, VOID, ClassMap, find_class_file, read_class_map
from crispseg.datasets.findings import Findings
from crispseg.datasets.image_groups import ImageGroup
from crispseg.datasets.label_images import LabelImage, read_label_image
from crispseg.datasets.mask_objects import add_components, encode_classes
from crispseg.datasets.parsing import read_lines
from crispseg.datasets.reading import Reading
from crispseg.datasets.regions import decode_mask, encode_values
from crispseg.datasets.sample import Sample
from crispseg.datasets.splits import parse_split_name
from crispseg.errors import CrispsegError

OBJECT_DIRECTORY, CLASS_DIRECTORY = "SegmentationObject", "SegmentationClass"

_VOC_CLASSES = (
    *("background", "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat"),
    *("chair", "cow", "diningtable", "dog", "horse", "motorbike", "person", "pottedplant"),
    *("sheep", "sofa", "train", "tvmonitor"),
)


def select_images(images: ImageGroup) -> ImageGroup:
    """Drop the masks from files that share an image's stem."""
    return images.select(False, is_in_mask_directory)


def is_in_mask_directory(path: Path) -> bool:
    return any(name.startswith((OBJECT_DIRECTORY, CLASS_DIRECTORY)) for name in path.parts[:-1])


def read_image_sets(home: Path, log: Findings) -> dict[str, str]:
    """Return each listed image's split. The segmentation task's lists come before the boxes'."""
    for task in ("Segmentation", "Main"):
        listed: dict[str, str] = {}
        files = sorted((home / "ImageSets" / task).glob("[!.]*.txt"), key=_get_precedence)
        for file in files:
            if split := parse_split_name(file.stem):
                with log.about(file):
                    for stem in read_lines(file):
                        if split == "train" and listed.get(stem) in ("val", "test"):
                            log.warn("a photo listed in two splits was put in train", file, stem)
                        listed[stem] = split
        if listed:
            return listed
    return {}


def _get_precedence(file: Path) -> int:
    """Later lists overrule earlier ones, so `trainval` is first."""
    if file.stem.lower() == "trainval":
        return 0
    return {"test": 1, "val": 2}.get(parse_split_name(file.stem) or "", 3)


def load_class_map(home: Path, reading: Reading) -> ClassMap:
    """Read and declare the classes listed in `home`. Without a list they are VOC's twenty."""
    file = find_class_file(home, home)
    class_map = ClassMap.from_names(home / "labelmap.txt", list(_VOC_CLASSES))
    if file is None:
        reading.log.repair("there is no labelmap.txt, so the classes are Pascal VOC's", home)
    else:
        with reading.log.about(file):
            class_map = read_class_map(file)
    for name in class_map.classes:
        reading.classes.declare(name, class_map.file)
    return class_map


def add_mask_objects(
    reading: Reading,
    sample: Sample,
    file: Path,
    classes: LabelImage,
    objects_file: Path,
    class_map: ClassMap,
) -> None:
    """Add each region of `objects_file` with its most frequent class in `classes`, from `file`.

    Pixels of a class that belong to no region become one object per connected component.
    """
    objects = read_label_image(objects_file) if objects_file.is_file() else None
    if classes.size != sample.size or (objects and objects.size != sample.size):
        raise CrispsegError("the image's masks differ in size; export them again")
    names = class_map.get_names(classes, np.unique(classes.values).tolist())
    is_taken = np.zeros(sample.size, bool)
    for value, counts in encode_values(objects.values).items() if objects else ():
        mask = decode_mask(counts, sample.size)
        values, areas = np.unique(classes.values[mask.window][mask.crop], return_counts=True)
        name = names[values[areas.argmax()].item()]
        if name not in (BACKGROUND, VOID):
            reading.add(sample, f"id {value}", reading.classes.label(name, file), counts)
            is_taken[mask.window] |= mask.crop
    for name, counts in encode_classes(classes, class_map, is_taken):
        add_components(reading, sample, file, name, counts)
