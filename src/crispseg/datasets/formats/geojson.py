"""GeoJSON in pixel coordinates, as QuPath exports it: one file per image, named after it."""

from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Raw, Struct

from crispseg.datasets.classes import DEFAULT_CLASS
from crispseg.datasets.listing import Listing
from crispseg.datasets.parsing import decode_json, read_bytes
from crispseg.datasets.reading import NO_AREA, NO_PHOTO, Reading
from crispseg.datasets.regions import encode_mask, merge_masks
from crispseg.datasets.sample import Sample
from crispseg.datasets.shapes import MAX_VERTICES
from crispseg.errors import CrispsegError
from crispseg.structures import Mask
from crispseg.structures.rle import Size

MAX_NESTING = 32
_NO_AREA_TYPES = ("Point", "MultiPoint", "LineString", "MultiLineString")
_DETECTION_TYPES = ("detection", "cell", "tile")
_IGNORED_CLASS = "Ignore*"  # QuPath leaves classes that end in an asterisk out of its measurements.
_GEOGRAPHIC = "coordinates must be in the image's pixels, not geographic; export them in pixels"

_Polygon = list[list[float]]
"""The outer ring and then the holes, each as flat x, y pairs."""


class _Classification(Struct):
    name: str | None = None
    names: list[str] = []


class _Properties(Struct, rename={"class_name": "class"}):
    classification: _Classification | str | None = None
    class_name: str | int | None = None
    label: str | int | None = None
    objectType: str | None = None
    object_type: str | None = None
    childObjects: list[Raw] = []


class _Geometry(Struct):
    type: str
    coordinates: Raw = Raw(b"[]")
    geometries: list[Raw] = []
    plane: dict[str, int] = {}


class _Feature(Struct):
    geometry: _Geometry | None
    properties: _Properties | None = None


class _Collection(Struct):
    features: list[Raw] | None = None
    crs: Any = None


class _Object(Struct):
    where: str
    name: str | None
    is_detection: bool
    polygons: list[_Polygon]


def find_files(listing: Listing) -> list[Path]:
    signatures = ({"type", "features"}, {"type", "geometry"}, {"[].type", "[].geometry"})
    files = [path for path, keys in listing.json_keys.items() if any(x <= keys for x in signatures)]
    # Beside those, an empty array is the export of an image without objects.
    directories = {path.parent for path in files}
    files += [
        x for x, keys in listing.json_keys.items() if keys == {"[]"} and x.parent in directories
    ]
    return sorted([*files, *listing.offered(".geojson")])


def read(files: list[Path], reading: Reading) -> None:
    sources: dict[Path, Path] = {}
    for file in reading.each(files):
        with reading.log.about(file):
            objects = _parse_features(_list_features(file), "", file, reading)
            image = _find_image(file, reading.listing)
            if sources.setdefault(image, file) != file:
                raise CrispsegError(f"{sources[image]} already annotates {image}; remove one")
            sample = reading.photo(image, file, reading.listing.split_of(image))
            _check_coordinates(objects, sample.size)
            _add_objects(objects, sample, file, reading)
    reading.unlabelled_neighbours()


def _find_image(file: Path, listing: Listing) -> Path:
    """`slide.geojson` and `slide.ome.tif.geojson` both annotate `slide.ome.tif`."""
    for stem in (file.stem, f"{file.stem}.ome"):
        if image := listing.likeliest(listing.photos_with_stem(stem), file):
            return image
    if image := listing.photo_named(file.stem, file, listing.split_of(file)):
        return image
    raise CrispsegError(NO_PHOTO)


def _list_features(file: Path) -> list[Raw]:
    data = read_bytes(file)
    top = decode_json(data, _Collection | list[Raw])
    if isinstance(top, list):
        return top
    if top.crs:
        raise CrispsegError(f"it has a `crs`, but {_GEOGRAPHIC}")
    return [Raw(data)] if top.features is None else top.features


def _parse_features(entries: list[Raw], parent: str, file: Path, reading: Reading) -> list[_Object]:
    if parent.count(".") > MAX_NESTING:
        raise CrispsegError(f"`childObjects` is nested over the limit of {MAX_NESTING} levels")
    objects = []
    for index, raw in enumerate(entries):
        where = f"{parent}.childObjects[{index}]" if parent else f"features[{index}]"
        with reading.log.about(file, where):
            feature = decode_json(raw, _Feature)
            properties = feature.properties or _Properties()
            if polygons := _parse_geometry(feature.geometry) if feature.geometry else []:
                is_detection = (properties.objectType or properties.object_type) in _DETECTION_TYPES
                objects.append(_Object(where, _get_class_name(properties), is_detection, polygons))
            else:
                reading.log.repair(NO_AREA, file, where)
            objects += _parse_features(properties.childObjects, where, file, reading)
    return objects


def _get_class_name(properties: _Properties) -> str | None:
    name = properties.classification
    if isinstance(name, _Classification):
        name = name.name or ": ".join(name.names)
    candidates = (name, properties.class_name, properties.label)
    return next((str(x) for x in candidates if x not in (None, "")), None)


def _parse_geometry(geometry: _Geometry, depth: int = 0) -> list[_Polygon]:
    if geometry.plane.get("z", 0) > 0 or geometry.plane.get("t", 0) > 0:
        raise CrispsegError("it lies on another plane of a stack; export each plane as an image")
    if geometry.type == "GeometryCollection" and depth < MAX_NESTING:
        members = (decode_json(raw, _Geometry) for raw in geometry.geometries)
        return [polygon for member in members for polygon in _parse_geometry(member, depth + 1)]
    if geometry.type in _NO_AREA_TYPES:
        return []
    if geometry.type not in ("Polygon", "MultiPolygon"):
        raise CrispsegError(f"the geometry type {geometry.type[:40]!r} is not supported here")
    if bytes(geometry.coordinates).count(b"[") > 2 * MAX_VERTICES:
        raise CrispsegError(f"over the limit of {MAX_VERTICES:,} vertices; simplify the polygon")
    if geometry.type == "Polygon":
        polygons = [decode_json(geometry.coordinates, list[list[list[float]]])]
    else:
        polygons = decode_json(geometry.coordinates, list[list[list[list[float]]]])
    return [list(map(_flatten_ring, rings)) for rings in polygons if rings and rings[0]]


def _flatten_ring(positions: list[list[float]]) -> list[float]:
    if any(len(position) < 2 for position in positions):
        raise CrispsegError("a position needs an x and a y; correct it")
    is_closed = len(positions) > 1 and positions[0] == positions[-1]
    return [value for x in positions[: len(positions) - is_closed] for value in x[:2]]


def _check_coordinates(objects: list[_Object], size: Size) -> None:
    """Refuse a file whose shapes would all vanish, leaving the image to be trained as empty."""
    rings = (np.reshape(polygon[0], (-1, 2)) for x in objects for polygon in x.polygons)
    clipped = (ring.clip(0, size[::-1]) for ring in rings)
    if objects and not any(np.ptp(ring, axis=0).min() >= 0.5 for ring in clipped):
        raise CrispsegError(f"no polygon covers a pixel of the image; {_GEOGRAPHIC}")


def _add_objects(objects: list[_Object], sample: Sample, file: Path, reading: Reading) -> None:
    # The first vertex of each detection, sorted by x.
    anchors = np.reshape(sorted(x.polygons[0][0][:2] for x in objects if x.is_detection), (-1, 2))
    for entry in objects:
        with reading.log.about(file, entry.where):
            if entry.name == _IGNORED_CLASS:
                reading.add_void(sample, entry.where, _encode_polygons(entry.polygons, sample.size))
            elif _is_region_of_interest(entry, anchors):
                what = "an annotation that only marks a region of interest was skipped"
                reading.log.repair(what, file, entry.where)
            else:
                label = reading.classes.label(entry.name or DEFAULT_CLASS, file)
                reading.add(
                    sample, entry.where, label, _encode_polygons(entry.polygons, sample.size)
                )


def _is_region_of_interest(entry: _Object, anchors: np.ndarray) -> bool:
    """Whether it is of a class such as `Region*`, or unclassified and drawn around detections."""
    if entry.name or entry.is_detection or not len(anchors):
        return (entry.name or "").endswith("*")
    for polygon in entry.polygons:
        ring = np.reshape(polygon[0], (-1, 2))
        (left, top), (right, bottom) = ring.min(axis=0), ring.max(axis=0)
        start, stop = np.searchsorted(anchors[:, 0], (left, right))
        if ((anchors[start:stop, 1] >= top) & (anchors[start:stop, 1] < bottom)).any():
            return True
    return False


def _encode_polygons(polygons: list[_Polygon], size: Size) -> list[list[float]] | str:
    """Keep a simple polygon as drawn. Rasterize anything with holes or several parts."""
    if len(polygons) == len(polygons[0]) == 1:
        return polygons[0]
    parts = []
    for outer_ring, *hole_rings in polygons:
        part = Mask.from_polygons([outer_ring], size)
        for hole in (Mask.from_polygons([ring], size) for ring in hole_rings):
            if (overlap := part.under(hole.box)).size:
                overlap &= ~hole.under(part.box)
        parts.append(Mask.from_crop(part.crop, part.top, part.left, size))
    return encode_mask(merge_masks(parts, size))
