"""The table of formats. A new format is one file here and one row below."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from crispseg.datasets.formats import (
    cityscapes,
    coco,
    cvat,
    geojson,
    label_studio,
    labelme,
    png,
    via,
    voc,
    voc_masks,
    yolo,
)
from crispseg.datasets.listing import Listing
from crispseg.datasets.reading import Reading
from crispseg.datasets.shapes import Id
from crispseg.datasets.writer import Writer
from crispseg.errors import CrispsegError


@dataclass(frozen=True)
class Format:
    claim: Callable[[Listing], list[Path]]
    """Return the label files of this format among those that the user pointed at."""
    read: Callable[[list[Path], Reading], None]
    writer: type[Writer] | None = None


FORMATS = {
    "coco": Format(coco.claim, coco.read, coco.CocoWriter),
    "yolo": Format(yolo.claim, yolo.read, yolo.YoloWriter),
    "labelme": Format(labelme.claim, labelme.read, labelme.LabelMeWriter),
    "png": Format(png.claim, png.read, png.PngWriter),
    "via": Format(via.claim, via.read),
    "voc": Format(voc.claim, voc.read),
    "cityscapes": Format(cityscapes.claim, cityscapes.read),
    "cvat": Format(cvat.find_files, cvat.read),
    "voc-masks": Format(voc_masks.find_files, voc_masks.read),
    "label-studio": Format(label_studio.find_files, label_studio.read),
    "geojson": Format(geojson.find_files, geojson.read),
}
WRITERS = {name: format.writer for name, format in FORMATS.items() if format.writer}


def open_writer(
    format: str,
    out_dir: str | os.PathLike[str],
    classes: Sequence[str],
    category_ids: Sequence[Id] | None = None,
    **options: Any,
) -> Writer:
    """Return a format's writer, for use in a `with` block. `options` are those of `Writer`."""
    if format not in WRITERS:
        raise CrispsegError(f"cannot write {format!r}; choose from {', '.join(WRITERS)}")
    return WRITERS[format](out_dir, classes, category_ids, **options)
