"""Label Studio's JSON and JSON-MIN exports. Coordinates are percentages of the image's size."""

import math
import posixpath
import re
from collections import defaultdict
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import unquote

from msgspec import Meta, Raw, Struct, field

from crispseg.datasets.brush_rle import decode_brush
from crispseg.datasets.classes import DEFAULT_CLASS
from crispseg.datasets.label_images import read_label_image
from crispseg.datasets.listing import Listing, one_file_a_split
from crispseg.datasets.parsing import decode_json, read_bytes
from crispseg.datasets.reading import NO_AREA, NO_PHOTO, Reading
from crispseg.datasets.regions import encode_mask
from crispseg.datasets.sample import Sample, decode_base64
from crispseg.datasets.shapes import ellipse, rectangle, rotate_polygon
from crispseg.errors import CrispsegError
from crispseg.media import is_image
from crispseg.structures import Mask
from crispseg.structures.rle import Size

_TOOLS = ("polygon", "brush", "bitmask", "rectangle", "ellipse", "vector", "keypoint")
_CLASS_KEYS = (*(f"{tool}labels" for tool in _TOOLS), "labels", "choices")
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")
_LOCAL_FILES = re.compile(r"^.*?/data/local-files/?\?d=")


class _Vertex(Struct):
    x: float
    y: float
    isBezier: bool = False


class _Geometry(Struct):
    points: list[tuple[float, float]] | None = None
    vertices: list[_Vertex] | None = None
    closed: bool | None = None
    rle: list[Annotated[int, Meta(ge=0, le=255)]] | None = None
    imageDataURL: str | None = None
    x: float | None = None
    y: float | None = None
    width: float | None = None
    height: float | None = None
    radiusX: float | None = None
    radiusY: float | None = None
    rotation: float = 0


class _Result(Struct):
    id: str | int | None = None
    value: Raw = Raw(b"{}")
    original_width: int | None = None
    original_height: int | None = None
    item_index: int | None = None


class _Annotation(Struct):
    result: list[_Result] = field(default_factory=list)
    was_cancelled: bool = False
    ground_truth: bool = False
    updated_at: str | None = None


class _Task(Struct):
    data: dict[str, Any] | None = None
    annotations: list[_Annotation] = field(default_factory=list)
    completions: list[_Annotation] = field(default_factory=list)
    """What `annotations` was called before Label Studio 1.0."""


def find_files(listing: Listing) -> list[Path]:
    signatures = [
        *({"data", key} for key in ("annotations", "completions")),
        *({"[].data", f"[].{key}"} for key in ("annotations", "completions")),
        {"[].annotation_id", "[].annotator"},
    ]
    return [
        path
        for path, keys in listing.json_keys.items()
        if "images" not in keys and any(signature <= keys for signature in signatures)
    ]


def read(files: list[Path], reading: Reading) -> None:
    listing = reading.listing
    if any("[]" in listing.json_keys[file] for file in files):
        splits = {file: split for split, file in one_file_a_split(files, listing).items()}
    else:  # One task per file.
        splits = {file: listing.split_of(file) for file in files}
    for file, split in splits.items():
        with reading.log.about(file):
            for image, annotations in reading.each([*_read_tasks(file, split, reading).items()]):
                with reading.log.about(file, image.name):
                    _add_sample(image, annotations, file, split or listing.split_of(image), reading)
    reading.unlabelled_neighbours()


def _read_tasks(file: Path, split: str | None, reading: Reading) -> dict[Path, list[_Annotation]]:
    """Return each image's submitted annotations. JSON-MIN has a row for each of them."""
    data, is_array = read_bytes(file), "[]" in reading.listing.json_keys[file]
    annotations: defaultdict[Path, list[_Annotation]] = defaultdict(list)
    for index, raw in enumerate(decode_json(data, list[Raw]) if is_array else [Raw(data)]):
        with reading.log.about(file, f"task {index + 1}"):
            task = decode_json(raw, _Task)
            task = _parse_minimal_task(raw) if task.data is None else task
            submitted = [x for x in task.annotations + task.completions if not x.was_cancelled]
            try:
                annotations[_find_image(task.data or {}, file, split, reading)] += submitted
            except CrispsegError:
                if submitted:
                    raise
                what = "a task with neither annotations nor an image was skipped"
                reading.log.repair(what, file, f"task {index + 1}")
    return annotations


def _parse_minimal_task(raw: Raw) -> _Task:
    """In JSON-MIN the data, and each control's list of regions, are keys of the task itself."""
    fields, results = decode_json(raw, dict[str, Any]), []
    for key, value in decode_json(raw, dict[str, Raw]).items():
        if isinstance(fields[key], list) and all(isinstance(x, dict) for x in fields[key]):
            for region in decode_json(value, list[Raw]):
                result = decode_json(region, _Result)
                results.append(_Result(None, region, result.original_width, result.original_height))
    # A skipped task is exported like one without objects, so only regions prove an annotation.
    annotation = _Annotation(results, updated_at=str(fields.get("updated_at", "")))
    return _Task(fields, [annotation] if results else [])


def _find_image(data: dict[str, Any], file: Path, split: str | None, reading: Reading) -> Path:
    urls = {key: _get_url_path(value) for key, value in data.items() if isinstance(value, str)}
    names = {urls["image"]} if "image" in urls else {x for x in urls.values() if is_image(Path(x))}
    if len(names) != 1:
        raise CrispsegError(f"its `data` names {len(names)} images; give it one, as `image`")
    [name] = names
    # An upload is stored with a random prefix, and with underscores in place of spaces.
    original_name = _UPLOAD_PREFIX.sub("", posixpath.basename(name))
    is_upload = "upload/" in name
    for candidate in (
        (name, original_name, original_name.replace("_", " ")) if is_upload else [name]
    ):
        if path := reading.listing.photo_named(candidate, file, split):
            return path
    raise CrispsegError(f"{unquote(name)[-200:]}: {NO_PHOTO}")


def _get_url_path(url: str) -> str:
    """Drop the query of a presigned URL. For local storage, the path is itself a query."""
    url = _LOCAL_FILES.sub("", url)
    return url.partition("?")[0] if "://" in url else url


def _add_sample(
    image: Path, annotations: list[_Annotation], file: Path, split: str | None, reading: Reading
) -> None:
    if not annotations:
        reading.add_unlabeled([image], split)
        return
    if len(annotations) > 1:
        what = "of an image's several annotations, the ground truth or else the latest was used"
        reading.log.repair(what, file, image.name)
    annotation = max(reversed(annotations), key=lambda x: (x.ground_truth, x.updated_at or ""))
    sizes = ((x.original_height or 0, x.original_width or 0) for x in annotation.result)
    sample = reading.photo(image, file, split, next(filter(all, sizes), None))
    # A region's shape and its class can be separate results with one id.
    regions: defaultdict[object, list[_Result]] = defaultdict(list)
    for index, result in enumerate(annotation.result):
        regions[index if result.id is None else str(result.id)].append(result)
    for key, results in regions.items():
        with reading.log.about(file, where := f"{image.name} region {key}"):
            _add_region(results, sample, where, file, reading)


def _add_region(
    results: list[_Result], sample: Sample, where: str, file: Path, reading: Reading
) -> None:
    if any(result.item_index for result in results):
        raise CrispsegError("the task has several images; create one task per image")
    geometries = (decode_json(result.value, _Geometry) for result in results)
    geometry = next((x for x in geometries if x != _Geometry()), None)
    if geometry is None:
        reading.log.repair("a result that is not a region was skipped", file, where)
        return
    shape = _parse_shape(geometry, sample.size)
    if shape is None:
        reading.log.repair(NO_AREA, file, where)
        return
    label = reading.classes.label(_get_class_name(results), file)
    is_rectangle = geometry.height is not None
    if isinstance(shape, str):
        reading.add(sample, where, label, shape)
    elif is_rectangle and not geometry.rotation:
        xs, ys = shape[::2], shape[1::2]
        reading.add(sample, where, label, None, (min(xs), min(ys), max(xs), max(ys)))
    else:
        reading.add(sample, where, label, [shape], is_rectangle=is_rectangle)


def _get_class_name(results: list[_Result]) -> str:
    values = [decode_json(result.value, dict[str, Raw]) for result in results]
    for key in _CLASS_KEYS:
        lists = (decode_json(value[key], list[str | int]) for value in values if key in value)
        names = list(dict.fromkeys(str(name) for names in lists for name in names))
        if len(names) > 1:
            raise CrispsegError(f"the region has several classes ({', '.join(names)}); keep one")
        if names:
            return names[0]
    if any(key in value for value in values for key in _CLASS_KEYS):
        raise CrispsegError("the region has no class; choose one in Label Studio")
    return DEFAULT_CLASS


def _parse_shape(geometry: _Geometry, size: Size) -> list[float] | str | None:
    """Return a flat polygon in pixels, RLE counts, or None for a point or an open path."""
    x_scale, y_scale = size[1] / 100, size[0] / 100
    if geometry.rle is not None:
        return encode_mask(decode_brush(bytes(geometry.rle), size))
    if geometry.imageDataURL is not None:
        image = read_label_image(decode_base64(geometry.imageDataURL.rpartition(",")[2]))
        if image.size != size:
            raise CrispsegError("a bitmask's size is not the image's; export it again")
        return encode_mask(Mask.from_array(image.values > image.values.max() // 2))
    if geometry.vertices is not None:
        if any(vertex.isBezier for vertex in geometry.vertices):
            raise CrispsegError("Bézier curves are not supported; redraw it with straight edges")
        vertices = [(vertex.x * x_scale, vertex.y * y_scale) for vertex in geometry.vertices]
        return [value for vertex in vertices for value in vertex] if geometry.closed else None
    if geometry.points is not None:
        return [value for x, y in geometry.points for value in (x * x_scale, y * y_scale)]
    if geometry.x is None or geometry.y is None:
        raise CrispsegError("the region has no `points`, `rle`, or `x` and `y`; export it again")
    # (x, y) is an ellipse's center or a rectangle's first corner; rotation is clockwise about it.
    x, y, radians = geometry.x * x_scale, geometry.y * y_scale, math.radians(geometry.rotation)
    if geometry.radiusX is not None and geometry.radiusY is not None:
        return ellipse(x, y, geometry.radiusX * x_scale, geometry.radiusY * y_scale, radians)
    if geometry.width is None or geometry.height is None:
        return None
    corners = rectangle(x, y, x + geometry.width * x_scale, y + geometry.height * y_scale)
    return rotate_polygon(corners, x, y, radians)
