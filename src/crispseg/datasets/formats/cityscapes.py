"""Cityscapes: `*_instanceIds.png`, whose numbers are 1000 × class + instance."""

from pathlib import Path

import numpy as np

from crispseg.datasets.label_images import read_label_image
from crispseg.datasets.listing import Listing
from crispseg.datasets.mask_objects import add_void_pixels
from crispseg.datasets.reading import NO_PHOTO, Reading
from crispseg.datasets.regions import encode_values
from crispseg.errors import CrispsegError

# The benchmark's eight classes, by label id. It scores neither caravans (29) nor trailers (30).
_CLASSES = {24: "person", 25: "rider", 26: "car", 27: "truck", 28: "bus", 31: "train"}
_CLASSES |= {32: "motorcycle", 33: "bicycle"}
_VOID_IDS = (-1, 0, 1, 2, 3, 4, 5, 6, 9, 10, 14, 15, 16, 18, 29, 30)
"""The label ids that the benchmark marks `ignoreInEval`."""


def claim(listing: Listing) -> list[Path]:
    return listing.offered("_gtfine_instanceids.png") or listing.offered(
        "_gtcoarse_instanceids.png"
    )


def read(files: list[Path], reading: Reading) -> None:
    labels = {id: reading.classes.declare(name, files[0], id) for id, name in _CLASSES.items()}
    # The labels and the photos are two downloads, side by side, and users name either level.
    above = [p for p in files[0].absolute().parents[:3] if p.name in ("gtFine", "gtCoarse")]
    whole = Listing(above[0].parent) if above else reading.listing
    for file in reading.each(files):
        with reading.log.about(file):
            stem = f"{file.stem.rsplit('_', 2)[0]}_leftImg8bit"
            photo = whole.likeliest(whole.photos_with_stem(stem), file.absolute())
            if photo is None:
                raise CrispsegError(NO_PHOTO)
            split, image = whole.split_of(photo), read_label_image(file)
            ids = image.values.astype(np.int32)
            is_void = np.isin(np.where(ids < 1000, ids, ids // 1000), _VOID_IDS)
            if is_void.all():  # The test split's files only mark the vehicle and the borders.
                reading.add_unlabeled([photo], split)
                continue
            sample = reading.photo(photo, file, split, image.size)
            for value, counts in encode_values(ids).items():
                # A bare class number marks a group whose members could not be told apart.
                id, crowd = (value, True) if value < 1000 else (value // 1000, False)
                if id in labels:
                    reading.add(sample, f"id {value}", labels[id], counts, crowd=crowd)
                elif not crowd:
                    what = "an object outside the eight scored classes is ignored"
                    reading.log.repair(what, file, f"id {value}")
            for counts in encode_values(is_void).values():
                add_void_pixels(reading, sample, file, counts)
    reading.unlabelled_neighbours()
