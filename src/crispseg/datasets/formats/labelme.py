"""LabelMe: one JSON file a photo, which may hold the photo too."""

import json
import math
import posixpath
from pathlib import Path
from typing import Any

import numpy as np
from hotcoco import mask as coco_mask
from msgspec import Struct

from crispseg.datasets.classes import NOT_CLASSES
from crispseg.datasets.label_images import read_ids
from crispseg.datasets.listing import Listing
from crispseg.datasets.outlines import trace
from crispseg.datasets.parsing import decode_json, read_bytes
from crispseg.datasets.reading import NO_AREA, NO_PHOTO, Reading
from crispseg.datasets.sample import Sample, decode_base64
from crispseg.datasets.shapes import NO_BOX, Annotation, ellipse, pack_rings, rectangle
from crispseg.datasets.writer import Writer
from crispseg.errors import CrispsegError
from crispseg.media import image_size
from crispseg.structures import Mask
from crispseg.structures.rle import MAX_OUTLINE, Rle, Size, rasterise

_CLASS_LIST = "labels.txt"
_IGNORE, _BACKGROUND = NOT_CLASSES
_NO_AREA = ("point", "points", "line", "linestrip")
MAX_HOLE_PAIRS = 25_000_000


class _Shape(Struct):
    label: str | int
    points: list[tuple[float, float]]
    shape_type: str | None = None
    group_id: int | str | None = None
    flags: dict[str, Any] | None = None
    mask: str | None = None
    score: float | None = None

    def __post_init__(self) -> None:
        self.shape_type = (self.shape_type or "").strip().lower() or "polygon"


class _File(Struct):
    shapes: list[_Shape]
    imagePath: str | None = None
    imageData: str | None = None
    imageHeight: int | None = None
    imageWidth: int | None = None


def claim(listing: Listing) -> list[Path]:
    return [path for path, keys in listing.json_keys.items() if keys & {"shapes", "imagePath"}]


def read(files: list[Path], reading: Reading) -> None:
    reading.classes.declare_from(reading.listing.root / _CLASS_LIST)
    for file in reading.each(files):
        with reading.log.about(file):
            top = decode_json(read_bytes(file), _File)
            _read_shapes(top.shapes, _read_photo(top, file, reading), file, reading)
    reading.unlabelled_neighbours()


def _read_photo(top: _File, file: Path, reading: Reading) -> Sample:
    split = reading.listing.split_of(file)
    size = (top.imageHeight or 0, top.imageWidth or 0)
    beside = reading.listing.photos_with_stem(file.stem).select_in_directory(file.parent)
    if top.imageData:
        own = image_size(decode_base64(top.imageData))
        path = beside[0] if beside else file.with_suffix(".jpg")
        sample = reading.photo(path, file, split, size if all(size) else own)
        sample.embedded = True
        return sample
    named = reading.find_photo(top.imagePath, file, split) if top.imagePath else None
    # Renaming photos and label files together leaves `imagePath` stale, or naming another photo.
    if len(beside) == 1 and (named is None or (named.parent == file.parent and named != beside[0])):
        if named is not None and not named.with_suffix(file.suffix).exists():
            raise CrispsegError(
                f"imagePath names {named.name} but the file is named after {beside[0].name}; "
                "correct one of them"
            )
        named = beside[0]
        reading.log.repair("imagePath was stale, so the photo of the same name was used", file)
    if named is None:
        raise CrispsegError(NO_PHOTO)
    return reading.photo(named, file, split, size)


def _read_shapes(shapes: list[_Shape], sample: Sample, file: Path, reading: Reading) -> None:
    groups: dict[object, list[int]] = {}
    holes: dict[int, Mask] = {}
    for index, shape in enumerate(shapes):
        where, name = f"shapes[{index}]", str(shape.label).strip()
        if shape.shape_type in _NO_AREA:
            reading.log.repair(NO_AREA, file, where)
        elif name == _BACKGROUND:
            with reading.log.about(file, where):
                holes[index] = Mask.from_rle(_rasterize_shapes([shape], sample.size))
        else:
            apart = shape.group_id in (None, "")
            groups.setdefault(index if apart else (name, str(shape.group_id)), []).append(index)
    if len(holes) * len(shapes) > MAX_HOLE_PAIRS:
        raise CrispsegError(
            f"{len(holes):,} {_BACKGROUND} shapes times {len(shapes):,} shapes is over the limit "
            f"of {MAX_HOLE_PAIRS:,}; split the image"
        )
    for indices in groups.values():
        members = [shapes[index] for index in indices]
        where, first = ", ".join(f"shapes[{index}]" for index in indices), members[0]
        with reading.log.about(file, where):
            flags = first.flags or {}
            drawn: Any = [_ring(shape) for shape in members if shape.shape_type != "mask"]
            is_single_ring = len(drawn) == len(members) == 1
            box, is_rectangle = NO_BOX, is_single_ring and first.shape_type == "rectangle"
            if flags.get("box_only") and is_single_ring and drawn[0]:
                xs, ys = drawn[0][::2], drawn[0][1::2]
                drawn, box, is_rectangle = None, (min(xs), min(ys), max(xs), max(ys)), False
            elif counts := _subtract_holes(indices, shapes, holes, sample.size):
                drawn, is_rectangle = counts, False
                reading.log.repair(f"a {_BACKGROUND} shape cut a hole in an object", file, where)
            elif len(drawn) < len(members):
                drawn = _rasterize_shapes(members, sample.size)["counts"]
            if str(first.label).strip() == _IGNORE:
                reading.add_void(sample, where, [rectangle(*box)] if drawn is None else drawn)
                continue
            reading.add(
                sample,
                where,
                reading.classes.label(str(first.label), file),
                drawn,
                box,
                crowd=bool(flags.get("iscrowd")),
                score=first.score,
                is_rectangle=is_rectangle,
            )


def _rasterize_shapes(shapes: list[_Shape], size: Size) -> Rle:
    rings = [_ring(shape) for shape in shapes if shape.shape_type != "mask"]
    pack_rings(rings)  # For its limit on vertices.
    masks = [_pixels(shape, size) for shape in shapes if shape.shape_type == "mask"]
    merged = coco_mask.merge([*masks, rasterise(rings, size)])
    return {"size": list(size), "counts": merged["counts"].decode()}


def _subtract_holes(
    indices: list[int], shapes: list[_Shape], holes: dict[int, Mask], size: Size
) -> str | None:
    """Return the RLE counts of an object less its holes, or None if no hole overlaps it.

    LabelMe paints shapes in order, so a hole erases only the shapes before it.
    """
    if indices[0] > next(reversed(holes), -1):
        return None
    whole = Mask.from_rle(_rasterize_shapes([shapes[index] for index in indices], size))
    overlapping = [i for i, hole in holes.items() if i > indices[0] and whole.shared_area(hole)]
    if not overlapping:
        return None
    crop = np.zeros_like(whole.crop)
    for index in sorted([*indices, *overlapping]):
        part = holes.get(index) or Mask.from_rle(_rasterize_shapes([shapes[index]], size))
        top, left = max(part.top - whole.top, 0), max(part.left - whole.left, 0)
        painted = part.under(whole.box)
        crop[top:, left:][: painted.shape[0], : painted.shape[1]][painted] = index not in holes
    return str(Mask.from_crop(crop, whole.top, whole.left, size).to_rle()["counts"])


def _ring(shape: _Shape) -> list[float]:
    kind, points = shape.shape_type, shape.points
    if kind == "circle" and len(points) == 2:
        radius = math.dist(*points)
        return ellipse(*points[0], radius, radius)
    if kind == "rectangle" and len(points) == 2:
        return rectangle(*points[0], *points[1])
    if kind == "ellipse" and len(points) == 2:  # Forks of LabelMe record two corners of its box.
        (x0, y0), (x1, y1) = points
        return ellipse((x0 + x1) / 2, (y0 + y1) / 2, (x1 - x0) / 2, (y1 - y0) / 2)
    if kind == "polygon" or (
        kind in ("rectangle", "oriented_rectangle", "rotation") and len(points) == 4
    ):
        if kind == "rectangle":
            xs, ys = zip(*points, strict=True)
            return rectangle(min(xs), min(ys), max(xs), max(ys))
        return [value for point in points for value in point]
    raise CrispsegError(f"a {kind!r} of {len(points)} points is no shape we know; redraw it")


def _pixels(shape: _Shape, size: Size) -> Rle:
    """A `mask` shape is a small PNG whose first pixel lies at the whole part of its corner."""
    if not shape.mask or not shape.points:
        raise CrispsegError("a mask shape needs `mask` and `points`; redraw it")
    if not all(abs(value) <= MAX_OUTLINE for point in shape.points for value in point):
        raise CrispsegError(f"a mask's corners must be finite and under {MAX_OUTLINE:,}")
    left, top = (int(min(values)) for values in zip(*shape.points, strict=True))
    return Mask.from_crop(read_ids(decode_base64(shape.mask))[0], top, left, size).to_rle()


class LabelMeWriter(Writer):
    """Writes `SPLIT/STEM.json`; with the photos, those beside them and `labels.txt`."""

    def start(self) -> None:
        if self.copy_photos:
            self.out.write(_CLASS_LIST, "\n".join([*NOT_CLASSES, *self.classes, ""]))

    def write(self, sample: Sample, stem: str, split: str) -> None:
        if not sample.is_labeled:
            self.place_photo(sample, split, stem, split)
            return
        name = posixpath.join(split, f"{stem}.json")
        self.out.reserve(name)
        shapes = []
        for number, found in enumerate(self.drawable(sample), 1):
            shapes += self._shapes(found, number)
        top: dict[str, Any] = {
            "version": "5.5.0",
            "flags": {},
            "shapes": shapes,
            "imagePath": self.place_photo(sample, split, stem, split),
            "imageData": None,
            "imageHeight": sample.size[0],
            "imageWidth": sample.size[1],
        }
        self.out.write(name, json.dumps(top, ensure_ascii=False) + "\n")

    def write_in_place(self, sample: Sample, stem: str, image: Path) -> None:
        self.write(sample, image.stem, "/".join(image.parent.parts))

    def _shapes(self, found: Annotation, number: int) -> list[dict[str, Any]]:
        is_polygon = found.has_mask and not (found.is_rectangle and found.rings)
        if is_polygon:
            outlines = [ring.tolist() for ring in found.rings or trace(found.mask())]
        elif found.has_mask:
            outlines = [found.rings[0][::2].tolist()]
        else:
            outlines = [[found.box[:2], found.box[2:]]]
        flags = {"iscrowd": found.crowd and not found.is_void, "box_only": not found.has_mask}
        shared: dict[str, Any] = {
            "label": _IGNORE if found.is_void else self.classes[found.label],
            "group_id": number if len(outlines) > 1 else None,
            "description": "",
            "shape_type": "polygon" if is_polygon else "rectangle",
            "flags": {flag: True for flag, is_set in flags.items() if is_set},
        }
        if found.score is not None:
            shared["score"] = round(found.score, 6)
        return [shared | {"points": points} for points in outlines]
