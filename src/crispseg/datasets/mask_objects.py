"""Adding the regions of a semantic mask to a sample, as objects and ignore regions."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from crispseg.datasets.class_maps import BACKGROUND, VOID, ClassMap
from crispseg.datasets.label_images import LabelImage
from crispseg.datasets.reading import Reading
from crispseg.datasets.regions import encode_values, split_components
from crispseg.datasets.sample import Sample

SPLIT_INTO_COMPONENTS = "a binary or semantic mask was read as one object per connected component"
VOID_PIXELS = "void pixels became an ignore region"


def encode_classes(
    image: LabelImage, class_map: ClassMap, is_excluded: NDArray[np.bool_] | None = None
) -> list[tuple[str, str]]:
    """Return the name and RLE counts of each value that is not the background."""
    is_included = True if is_excluded is None else ~is_excluded
    masks = encode_values(image.values * is_included)
    names = class_map.get_names(image, [0, *masks])
    if names[0] != BACKGROUND:
        for counts in encode_values((image.values == 0) & is_included).values():
            masks[0] = counts
    return [(names[value], counts) for value, counts in masks.items() if names[value] != BACKGROUND]


def add_components(reading: Reading, sample: Sample, file: Path, name: str, counts: str) -> None:
    """Add each connected component of a mask as an object of class `name`, which may be `VOID`."""
    if name == VOID:
        add_void_pixels(reading, sample, file, counts)
        return
    label, components = reading.classes.label(name, file), split_components(counts, sample.size)
    if len(components) > 1:
        reading.log.repair(SPLIT_INTO_COMPONENTS, file, f"{len(components):,} of class {name}")
    for number, component in enumerate(components, 1):
        reading.add(sample, f"{name} {number}", label, component)


def add_void_pixels(reading: Reading, sample: Sample, file: Path, counts: str) -> None:
    reading.log.repair(VOID_PIXELS, file)
    reading.add_void(sample, "void", counts)
