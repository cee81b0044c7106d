"""VGG Image Annotator 1 and 2: a project, or its JSON or CSV export."""

import csv
import io
import re
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Raw, Struct

from crispseg.datasets.classes import DEFAULT_CLASS
from crispseg.datasets.listing import Listing, one_file_a_split
from crispseg.datasets.parsing import decode_json, head, read_bytes, read_text
from crispseg.datasets.reading import NO_AREA, NO_PHOTO, Reading
from crispseg.datasets.shapes import MAX_VERTICES, ellipse, rectangle
from crispseg.errors import CrispsegError
from crispseg.media import read_header
from crispseg.structures.rle import Size

_PROJECT = "_via_img_metadata"
_COLUMNS = ("filename", "region_shape_attributes", "region_attributes")
_CLASS_KEYS = ("class", "label", "category", "name", "type", "object")


class _Shape(Struct):
    name: str
    all_points_x: list[float] = []
    all_points_y: list[float] = []
    x: float | None = None
    y: float | None = None
    width: float | None = None
    height: float | None = None
    cx: float | None = None
    cy: float | None = None
    r: float | None = None
    rx: float | None = None
    ry: float | None = None
    theta: float = 0


class _Region(Struct):
    shape_attributes: _Shape
    region_attributes: dict[str, Any] | None = None


class _Photo(Struct):
    filename: str
    regions: list[_Region | None] | dict[str, _Region | None]


Regions = dict[str, list[tuple[str, _Region]]]
"""Each photo's regions, with their places in the file."""


def claim(listing: Listing) -> list[Path]:
    files = [
        path
        for path, keys in listing.json_keys.items()
        if _PROJECT in keys or {"*.filename", "*.regions"} <= keys
    ]
    return files + [
        path for path in listing.offered(".csv") if _COLUMNS[1].encode() in head(path).lower()
    ]


def read(files: list[Path], reading: Reading) -> None:
    photos: dict[tuple[str | None, Path], Regions] = {}
    for split, file in one_file_a_split(files, reading.listing).items():
        with reading.log.about(file):
            parse = _parse_csv if file.suffix.lower() == ".csv" else _parse_json
            photos[split, file] = parse(file, reading)
    attributes = [
        _chosen(region) for named in photos.values() for rs in named.values() for _, region in rs
    ]
    key = _class_key(attributes, files[0], reading)
    for (split, file), named in photos.items():
        for name in reading.each(list(named)):
            with reading.log.about(file, name):
                _read_photo(name, named[name], key, file, split, reading)


def _parse_json(file: Path, reading: Reading) -> Regions:
    entries = decode_json(read_bytes(file), dict[str, Raw])
    if _PROJECT in entries:
        entries = decode_json(entries[_PROJECT], dict[str, Raw])
    named: Regions = {}
    for key, raw in entries.items():
        with reading.log.about(file, key):
            photo = decode_json(raw, _Photo)
            is_map = isinstance(photo.regions, dict)
            regions = photo.regions.values() if is_map else photo.regions
            named.setdefault(photo.filename, []).extend(
                (f"{photo.filename} region {number}", region)
                for number, region in enumerate(regions, 1)
                if region
            )
    return named


def _parse_csv(file: Path, reading: Reading) -> Regions:
    csv.field_size_limit(20 * MAX_VERTICES)  # The default holds some ten thousand vertices.
    lines = read_text(file).splitlines(keepends=True)
    # A spreadsheet may add a title, or `sep=`, above the header.
    header_index = next((i for i, line in enumerate(lines) if _COLUMNS[1] in line.lower()), 0)
    text = "".join(lines[header_index:]).lstrip().removeprefix("#")
    delimiter = max(",;\t", key=text.partition("\n")[0].count)  # As a spreadsheet saves it.
    rows = csv.DictReader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    named: Regions = {}
    try:
        rows.fieldnames = [name.strip().lower() for name in rows.fieldnames or ()]
        if not set(_COLUMNS) <= set(rows.fieldnames):
            raise CrispsegError(f"the header must name the columns {', '.join(_COLUMNS)}")
        for row in rows:
            name, shape, attributes = ((row[column] or "").strip() for column in _COLUMNS)
            where = f"line {header_index + rows.line_num}"
            if not (name or shape):
                continue
            regions = named.setdefault(name, [])
            if shape != "{}":  # Which is how VIA lists a photo with no regions.
                with reading.log.about(file, where):
                    if not shape:
                        raise CrispsegError(f"{_COLUMNS[1]} is blank; export it again")
                    # VIA writes JavaScript's `undefined` for an attribute that was never set.
                    attributes = re.sub(r'(?<=":)undefined(?=[,}])', "null", attributes or "{}")
                    region = _Region(
                        decode_json(shape.encode(), _Shape),
                        decode_json(attributes.encode(), dict[str, Any]),
                    )
                    regions.append((where, region))
    except csv.Error as error:
        raise CrispsegError(
            f"line {header_index + rows.line_num} is not valid CSV: {error}"
        ) from error
    return named


def _chosen(region: _Region) -> dict[str, str]:
    """Return the attributes that have one value. A checkbox has one if one box is ticked."""
    chosen = {}
    for key, value in (region.region_attributes or {}).items():
        if isinstance(value, dict):
            ticked = [option for option, is_on in value.items() if is_on]
            value = ticked[0] if len(ticked) == 1 else None
        if isinstance(value, str | int | float) and str(value).strip():
            chosen[key] = str(value)
    return chosen


def _class_key(attributes: list[dict[str, str]], file: Path, reading: Reading) -> str | None:
    """VIA has no notion of a class, so one attribute must stand for it in all splits."""
    keys = sorted({key for chosen in attributes for key in chosen})
    if len(keys) < 2:
        return keys[0] if keys else None
    usual = [key for name in _CLASS_KEYS for key in keys if key.lower() == name]
    if not usual:
        what = f"any of the attributes {', '.join(keys)} could be the class; rename one to `class`"
        reading.log.problem(what, file)
        return None
    others = ", ".join(key for key in keys if key != usual[0])
    reading.log.warn(f"classes come from the attribute {usual[0]}, not from {others}", file)
    return usual[0]


def _read_photo(
    name: str,
    regions: list[tuple[str, _Region]],
    key: str | None,
    file: Path,
    split: str | None,
    reading: Reading,
) -> None:
    path = reading.find_photo(name, file, split)
    if path is None:
        raise CrispsegError(NO_PHOTO)
    drawn = []
    for where, region in regions:
        if region.shape_attributes.name in ("point", "polyline", "line"):
            reading.log.repair(NO_AREA, file, where)
            continue
        with reading.log.about(file, where):
            chosen = _chosen(region).get(key) if key else DEFAULT_CLASS
            if chosen is None:
                raise CrispsegError(f"the region needs exactly one {key}; choose it in VIA")
            is_rectangle = region.shape_attributes.name == "rect"
            drawn.append((where, reading.classes.label(chosen, file), _ring(region), is_rectangle))
    sample = reading.photo(path, file, split, _frame(path, [ring for _, _, ring, _ in drawn]))
    for where, label, ring, is_rectangle in drawn:
        with reading.log.about(file, where):
            reading.add(sample, where, label, [ring], is_rectangle=is_rectangle)


def _frame(photo: Path, rings: list[list[float]]) -> Size:
    """VIA records no size, and browsers ignored EXIF until 2020. Shapes that fit only the
    unrotated photo were drawn on it."""
    header = read_header(photo)
    reach = np.array([max((v for r in rings for v in r[axis::2]), default=0) for axis in (1, 0)])
    fits, fits_stored = ((reach - 2 <= size).all() for size in (header.size, header.stored_size))
    return header.stored_size if fits_stored and not fits else header.size


def _ring(region: _Region) -> list[float]:
    shape = region.shape_attributes

    def numbers(*names: str) -> list[float]:
        if missing := [name for name in names if getattr(shape, name) is None]:
            raise CrispsegError(f"the {shape.name} lacks {', '.join(missing)}; redraw it")
        return [getattr(shape, name) for name in names]

    if shape.name == "polygon":
        if len(shape.all_points_x) != len(shape.all_points_y):
            raise CrispsegError("all_points_x and all_points_y differ in length; redraw it")
        return [
            v for pair in zip(shape.all_points_x, shape.all_points_y, strict=True) for v in pair
        ]
    if shape.name == "rect":
        x, y, width, height = numbers("x", "y", "width", "height")
        return rectangle(x, y, x + width, y + height)
    if shape.name == "circle":
        return ellipse(*numbers("cx", "cy", "r", "r"))
    if shape.name == "ellipse":
        return ellipse(*numbers("cx", "cy", "rx", "ry", "theta"))
    raise CrispsegError(f"{shape.name!r} is no shape we know; redraw it")
