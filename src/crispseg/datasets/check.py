"""Reading all of a dataset, images included, to find what would spoil training or scoring."""

import math
import os
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crispseg.datasets.dataset import Dataset
from crispseg.datasets.findings import Findings
from crispseg.datasets.listing import Listing
from crispseg.datasets.lookalikes import lookalikes, thumbnail
from crispseg.datasets.reading import UNREADABLE_UNLABELED
from crispseg.datasets.recognise import read_dataset
from crispseg.datasets.report import SHEET, Report
from crispseg.datasets.sample import Sample
from crispseg.errors import CrispsegError
from crispseg.media import describe_default_channels, read_header
from crispseg.progress import track

_THREADS = 4  # Each holds one decoded photo.


def check_dataset(
    path: str | os.PathLike[str],
    format: str | None = None,
    seconds: float | None = None,
    **options: Any,
) -> Report:
    """Collect every problem, where `read_dataset` stops at the first.

    Before training, call `report.raise_problems()` and then use `report.dataset`. Images that are
    not decoded within `seconds` are left unchecked. `options` are those of `read_dataset`.
    """
    dataset = read_dataset(path, format, strict=False, **options)
    log = Findings(dataset.findings)
    log.strict = False
    readable = _check_photos(dataset, log, time.monotonic() + (seconds or math.inf))
    _check_channels(readable, log)
    _check_objects(dataset, log)
    _check_classes(dataset, log)
    _check_strays(dataset, log)
    return Report(dataset, list(log), readable)


def _check_photos(dataset: Dataset, log: Findings, deadline: float) -> list[Sample]:
    """Decode every image, and look for those in two splits. Return the readable, labeled ones."""
    known = {(finding.file, finding.where) for finding in log if finding.level == "problem"}
    good: dict[str, list[tuple[Sample, NDArray[np.uint8]]]] = {}
    pool = ThreadPoolExecutor(min(_THREADS, os.cpu_count() or 1))
    try:
        for name, split in dataset.splits.items():
            if time.monotonic() > deadline:
                break
            results = track(pool.map(_look_at, split), f"Checking {name}", len(split))
            for result, sample in zip(results, split, strict=True):
                if time.monotonic() > deadline:
                    break
                if not sample.is_labeled:
                    if isinstance(result, str):
                        log.warn(UNREADABLE_UNLABELED, sample.path, result)
                elif not isinstance(result, str):
                    good.setdefault(name, []).append((sample, result))
                elif (sample.source, sample.path.name) not in known:
                    log.problem(result, sample.source or sample.path, sample.path.name)
    finally:
        pool.shutdown(cancel_futures=True)
    for (one, firsts), (other, seconds) in combinations(good.items(), 2):
        stacks = (np.stack([small for _, small in pairs]) for pairs in (firsts, seconds))
        for first, second in lookalikes(*stacks):
            what = f"an image is in both {one} and {other}; scores leave out training images"
            log.warn(what, seconds[second][0].path, f"the same as {firsts[first][0].path}")
    return [sample for pairs in good.values() for sample, _ in pairs]


def _look_at(sample: Sample) -> NDArray[np.uint8] | str:
    try:
        return thumbnail(sample.pixels())
    except CrispsegError as error:
        return str(error).replace(f"cannot read {sample.path}", "cannot read the photo")


def _check_channels(samples: list[Sample], log: Findings) -> None:
    for sample in samples:
        if sample.channels is None and sample.path.suffix.lower() in (".tif", ".tiff"):
            header = read_header(sample.photo(), sample.page or 0)
            if notice := describe_default_channels(header):
                log.repair(notice, sample.path)


def _check_objects(dataset: Dataset, log: Findings) -> None:
    kinds: Counter[str] = Counter()
    for sample in dataset.samples:
        seen = set()
        for number, found in enumerate(sample.objects, 1):
            key = (found.shape or found.box, found.label)
            if key in seen:
                name = f"object {number}" if found.id is None else f"annotation {found.id}"
                what = "an object is labelled twice; remove one"
                log.warn(what, sample.source or sample.path, name)
            seen.add(key)
            if found.is_void:
                continue
            rings = found.rings
            is_rectangle = len(rings) == 1 and len(rings[0]) == 4 and _is_upright(rings[0])
            kinds["box" if not found.has_mask else "rectangle" if is_rectangle else "mask"] += 1
    if not kinds:
        log.warn("no photo has an object", dataset.path)
    elif not kinds["mask"]:
        what = "every mask is a rectangle" if kinds["rectangle"] else "no object has a mask"
        log.warn(
            f"{what}, so these labels can score only boxes; `refine --from boxes` makes masks",
            dataset.path,
        )


def _is_upright(corners: NDArray[np.float64]) -> bool:
    return len(set(corners[:, 0])) == len(set(corners[:, 1])) == 2


def _check_classes(dataset: Dataset, log: Findings) -> None:
    used = {
        name: {found.label for sample in split for found in sample.objects if not found.is_void}
        for name, split in dataset.splits.items()
    }
    for name in used if "train" in used else ():
        for label in sorted(used[name] - used["train"]):
            log.warn(f"a class is in {name} but not in train", dataset.path, dataset.classes[label])
    spellings: dict[str, str] = {}
    for name in dataset.classes:
        if (first := spellings.setdefault(name.casefold(), name)) != name:
            log.warn("two classes differ only in case", dataset.path, f"{first}, {name}")


def _check_strays(dataset: Dataset, log: Findings) -> None:
    """Name the images in the dataset's directory that the labels leave out."""
    listing = Listing(dataset.extracted_directory or dataset.path)
    if listing.is_file:
        return
    used = {os.path.realpath(path) for s in dataset.samples for path in (s.path, s.source or "")}
    used |= {os.path.realpath(path) for path in dataset.auxiliary_files}
    folders = {sample.path.parent.resolve() for sample in dataset.samples}
    strays: dict[Path, list[Path]] = {}
    for path in listing.photos:
        # A folder of PNGs apart from the photos holds masks of some other kind.
        is_photo = path.suffix.lower() != ".png" or path.parent.resolve() in folders
        if is_photo and path.name != SHEET and os.path.realpath(path) not in used:
            strays.setdefault(path.parent, []).append(path)
    for folder, paths in strays.items():
        where = f"{len(paths):,}, such as {paths[0].name}"
        log.warn(
            "a folder has photos that the labels do not list, which are not used", folder, where
        )
