"""YOLO: one text file a photo, of polygons or boxes in fractions of the photo's size."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from crispseg.datasets.formats.yolo_classes import (
    CLASS_LISTS,
    CONFIG_FILE,
    CONFIG_SUFFIXES,
    find_class_lists,
    get_config_names,
    is_config,
    load_config,
    parse_index,
    read_class_names,
)
from crispseg.datasets.formats.yolo_layout import UNLABELED_KEY, find_label_file, find_label_files
from crispseg.datasets.formats.yolo_paths import SplitLocator
from crispseg.datasets.formats.yolo_rows import ExtraColumns, Rows, find_extra_columns, split_rows
from crispseg.datasets.formats.yolo_writer import YoloWriter as YoloWriter
from crispseg.datasets.listing import Listing, several_files
from crispseg.datasets.output import is_prediction
from crispseg.datasets.parsing import head, read_lines, read_text
from crispseg.datasets.reading import NO_PHOTO, Reading
from crispseg.datasets.sample import Sample
from crispseg.datasets.splits import LEFT_OVER, split_named
from crispseg.errors import CrispsegError
from crispseg.media import find_images

_SPLIT_KEYS = ("train", "val", "valid", "validation", "test", LEFT_OVER)
_ROW = re.compile(rb'^\W*[\d.]+([ \t,;"]+[-\d.eE]+){4}', re.MULTILINE)

_Pairs = list[tuple[Path, Path, str | None]]
"""Each label file with its image and split."""


def claim(listing: Listing) -> list[Path]:
    configs = [x for x in listing.offered(*CONFIG_SUFFIXES) if is_config(x, listing.is_file)]
    if configs:
        return configs
    files = find_label_files(listing)
    # Captions are kept as text files named after their photos too.
    return files if any(_ROW.search(head(file)) for file in files) else []


def read(files: list[Path], reading: Reading) -> None:
    if files[0].suffix.lower() == ".txt":
        _read_loose(files, _listed_names(files[0], reading), reading)
        return
    if len(files) > 1:
        raise several_files(files, reading.listing)
    with reading.log.about(files[0]):
        config = load_config(files[0])
        labels = _declare(get_config_names(config), files[0], reading)
        if "kpt_shape" in config:
            raise CrispsegError("these are keypoint labels; export segments or boxes")
        if splits := _splits(config, files[0], reading):
            _read_splits(splits, _find_unlabeled(config, files[0]), labels, reading)
        else:
            reading.listing = Listing(files[0].parent)
            _read_loose(find_label_files(reading.listing), labels, reading)


def _declare(names: dict[int, str], file: Path, reading: Reading) -> dict[int, int]:
    return {index: reading.classes.declare(name, file, index) for index, name in names.items()}


def _listed_names(label_file: Path, reading: Reading) -> dict[int, int] | None:
    """Find the classes of label files that were named without their YAML file."""
    for folder in label_file.absolute().parents[:3]:
        for file in (folder / name for name in (*CLASS_LISTS, CONFIG_FILE)):
            if file.is_file():
                with reading.log.about(file):
                    return _declare(read_class_names(file), file, reading)
        if len(configs := find_class_lists(folder)) == 1:
            with reading.log.about(configs[0]):
                return _declare(read_class_names(configs[0]), configs[0], reading)
    reading.log.warn("no data.yaml or classes.txt, so classes are numbers", reading.listing.path)
    return None


def _splits(config: dict[str, Any], file: Path, reading: Reading) -> dict[str | None, list[Path]]:
    splits: dict[str | None, list[Path]] = {}
    root = config.get("path") if isinstance(config.get("path"), str) else ""
    locator = SplitLocator(file.parent, root or "")
    for key in _SPLIT_KEYS:
        value = config.get(key) or []
        photos = []
        for entry in value if isinstance(value, list) else [value]:
            if not isinstance(entry, str):
                raise CrispsegError(f"`{key}` must be a path or a list of paths")
            if entry.lower() in ("", "null", "none", "~"):
                continue
            found = locator.locate(entry)
            if found is None:
                # Roboflow lists `test` whether or not the dataset has that split.
                report = reading.log.warn if key == "test" else reading.log.problem
                report("a split's photos were not found; correct its path", file, f"{key}: {entry}")
                continue
            if not found.as_posix().endswith(entry.replace("\\", "/").strip("./")):
                what = "a split was not at its recorded path and was found by the path's end"
                reading.log.repair(what, file, f"{key}: {found}")
            photos += _photos(found, locator, file, reading)
        twin = next((name for name, other in splits.items() if other == photos), None)
        if twin:
            reading.log.warn(f"{twin} and {key} are the same photos, and were read once", file)
            del splits[twin]
            splits.setdefault(reading.listing.split_of(photos[0]), []).extend(photos)
        elif photos:
            splits.setdefault(split_named(key), []).extend(photos)
    return splits


def _find_unlabeled(config: dict[str, Any], file: Path) -> list[Path]:
    """Return the images that `YoloWriter` kept out of the splits, where they would be negatives."""
    entry = config.get(UNLABELED_KEY)
    directory = SplitLocator(file.parent, "").locate(entry) if isinstance(entry, str) else None
    return find_images(directory) if entry and directory and directory.is_dir() else []


def _photos(source: Path, locator: SplitLocator, config: Path, reading: Reading) -> list[Path]:
    if source.is_dir():
        return find_images(source)
    photos = []
    if not source.is_file():
        raise CrispsegError(f"{source} is neither a folder nor a list of photos")
    for line in read_lines(source):
        with reading.log.about(source, line):
            path = locator.locate_image(line, source.parent) or reading.find_photo(
                line, config, None
            )
            if path is None or not path.is_file():
                raise CrispsegError(NO_PHOTO)
            photos.append(path)
    return photos


def _read_splits(
    splits: dict[str | None, list[Path]],
    unlabeled: list[Path],
    labels: dict[int, int],
    reading: Reading,
) -> None:
    pairs: _Pairs = []
    missing: dict[str | None, list[Path]] = {}
    seen: set[tuple[Path, str | None]] = set()
    for split, photos in splits.items():
        for photo in photos:
            file = find_label_file(photo)
            if (file, split) in seen and file.is_file():
                reading.log.warn("two photos share one label file", file, photo.name)
            seen.add((file, split))
            pairs.append((file, photo, split))
            if not file.is_file():
                missing.setdefault(split, []).append(photo)
    used = {file for file, _, _ in pairs if file.is_file()}
    if not used:
        what = "no photo has a label file; put them in `labels`, beside `images`"
        reading.log.problem(what, reading.listing.path)
    empty_splits = [name for name, images in missing.items() if images == splits[name]]
    # A test split is often published without its annotations.
    if "test" in empty_splits and reading.missing_labels is None:
        reading.add_unlabeled(missing.pop("test"), "test")
        pairs = [pair for pair in pairs if pair[2] != "test"]
    if used:
        _check_missing_count(sum(map(len, missing.values())), len(pairs), reading)
        if "val" in empty_splits and len(missing["val"]) > 1:
            _check_missing_count(len(missing["val"]), len(missing["val"]), reading, "val ")
    for image in unlabeled:
        if (file := find_label_file(image)).is_file():
            pairs.append((file, image, reading.listing.split_of(image)))
        else:
            reading.add_unlabeled([image])
    _read_files(pairs, labels, reading)
    for folder in sorted({file.parent for file in used}):
        for file in sorted(set(folder.glob("[!.]*.txt")) - used):
            if file.name not in CLASS_LISTS:
                reading.log.warn("a label file matches no photo of any split", file)


def _read_loose(files: list[Path], labels: dict[int, int] | None, reading: Reading) -> None:
    pairs: _Pairs = []
    for file in files:
        with reading.log.about(file):
            photo = reading.listing.likeliest(reading.listing.photos_with_stem(file.stem), file)
            if photo is not None:
                pairs.append((file, photo, reading.listing.split_of(photo)))
            elif is_prediction(file):
                reading.log.repair(
                    "a prediction for an image outside the dataset was skipped", file
                )
            else:
                raise CrispsegError(NO_PHOTO)
    _read_files(pairs, labels, reading)
    missing = reading.find_unreferenced_images()
    _check_missing_count(len(missing), len(missing) + len(pairs), reading)
    _add_missing(missing, None, reading)


def _check_missing_count(missing: int, total: int, reading: Reading, scope: str = "") -> None:
    if reading.missing_labels is None and 2 * missing > total:
        reading.log.problem(
            f"{missing:,} of {total:,} {scope}images have no label file; pass --missing-labels "
            "unlabeled if they are not annotated yet, or --missing-labels negative if they "
            "contain no objects",
            reading.listing.path,
        )


def _add_missing(images: list[Path], split: str | None, reading: Reading) -> None:
    add = reading.add_unlabeled if reading.missing_labels == "unlabeled" else reading.unlabelled
    add(images, split)


def _read_files(pairs: _Pairs, labels: dict[int, int] | None, reading: Reading) -> None:
    undecided: list[tuple[Path, Rows, Sample]] = []
    tracked_directories: set[Path] = set()
    for file, photo, split in reading.each(pairs):
        if not file.is_file():
            _add_missing([photo], split, reading)
            continue
        with reading.log.about(file):
            rows = split_rows(read_text(file))
            sample = reading.photo(photo, file, split)
            if (columns := find_extra_columns(rows)) is None:
                undecided.append((file, rows, sample))
                continue
            if len(columns) == 2:
                tracked_directories.add(file.parent)
            _read_rows(rows, columns, sample, labels, file, reading)
    for file, rows, sample in undecided:
        extras: ExtraColumns = ("score", "track_id") if file.parent in tracked_directories else ()
        _read_rows(rows, extras, sample, labels, file, reading)


def _read_rows(
    rows: Rows,
    columns: ExtraColumns,
    sample: Sample,
    labels: dict[int, int] | None,
    file: Path,
    reading: Reading,
) -> None:
    for number, words in rows.items():
        with reading.log.about(file, f"line {number}"):
            _read_row(words, columns, sample, labels, file, f"line {number}", reading)


def _read_row(
    words: list[str],
    columns: ExtraColumns,
    sample: Sample,
    labels: dict[int, int] | None,
    file: Path,
    where: str,
    reading: Reading,
) -> None:
    index = parse_index(words[0])
    if index is None or (labels is not None and index not in labels):
        raise CrispsegError(f"{words[0][:40]!r} is not the number of a listed class; correct it")
    try:
        values = np.array(words[1:], np.float64)
    except ValueError as error:
        raise CrispsegError(f"{error}; use numbers such as 0.5, with spaces between") from error
    score = None
    if "track_id" in columns:
        values = values[:-1]
        reading.log.repair("a row's last number was read as a track id, and dropped", file, where)
    if "score" in columns:
        values, score = values[:-1], float(values[-1])
        if not 0 <= score <= 1:
            raise CrispsegError(f"the score {score:g} is not from 0 to 1; correct it")
        reading.log.repair("a row's last number was read as a score", file, where)
    if len(values) < 4 or len(values) % 2:
        raise CrispsegError(f"{len(values)} numbers are neither a box nor x, y pairs; correct it")
    if not (np.abs(values - 0.5) <= 1).all():
        raise CrispsegError("coordinates must be from 0 to 1; divide pixels by the photo's size")
    label = labels[index] if labels else reading.classes.label(str(index), file)
    if not labels:
        reading.classes.categories[label].id = index
    points = values.reshape(-1, 2)
    if len(points) == 2:
        points = np.stack([points[0] - points[1] / 2, points[0] + points[1] / 2])
    if (np.abs(points - 0.5) > 0.50001).any():
        reading.log.repair("coordinates outside 0 to 1 were clipped", file, where)
    pixels = (points.clip(0, 1) * sample.size[::-1]).ravel().tolist()
    if len(points) == 2:
        reading.add(sample, where, label, None, tuple(pixels), score=score)
    else:
        reading.add(sample, where, label, [pixels], score=score)
