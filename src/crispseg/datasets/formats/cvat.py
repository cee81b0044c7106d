"""CVAT's own XML, version 1.1: "CVAT for images" and "CVAT for video"."""

import math
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from crispseg.datasets.listing import Listing
from crispseg.datasets.parsing import parse_number, parse_xml, read_xml_root_tag
from crispseg.datasets.reading import NO_AREA, NO_PHOTO, Reading
from crispseg.datasets.regions import decode_row_runs, encode_mask, merge_masks
from crispseg.datasets.sample import Sample
from crispseg.datasets.shapes import (
    MAX_RLE_LENGTH,
    MAX_VERTICES,
    Box,
    ellipse,
    pack_rings,
    rectangle,
    rotate_polygon,
)
from crispseg.datasets.splits import find_file_split, parse_split_name
from crispseg.errors import CrispsegError
from crispseg.structures import Mask
from crispseg.structures.rle import MAX_OUTLINE, Size

ROOT_TAG = "annotations"
_AREA_TAGS = ("box", "polygon", "ellipse", "mask")
_CROWD_ATTRIBUTES = ("is_crowd", "iscrowd")

_Shapes = list[tuple[Element, Element]]
"""Each shape with the element that holds its `label` and `group_id`: itself, or its track."""


def find_files(listing: Listing) -> list[Path]:
    return [path for path in listing.offered(".xml") if read_xml_root_tag(path) == ROOT_TAG]


def read(files: list[Path], reading: Reading) -> None:
    sources: dict[Path, Path] = {}
    for file in files:
        with reading.log.about(file):
            root = parse_xml(file)
            for name in root.iterfind("meta/*/labels/label/name"):
                reading.classes.declare(name.text or "", file)
            for image, shapes in reading.each([*_list_images(root), *_list_frames(root)]):
                with reading.log.about(file, image.get("name", "")):
                    sample = _add_sample(image, file, sources, reading)
                    _add_shapes(shapes, sample, file, reading)
    reading.unlabelled_neighbours()


def _list_images(root: Element) -> Iterable[tuple[Element, _Shapes]]:
    return ((image, [(shape, shape) for shape in image]) for image in root.iterfind("image"))


def _list_frames(root: Element) -> Iterable[tuple[Element, _Shapes]]:
    """Regroup tracks by frame. CVAT writes every interpolated shape, so none is computed here."""
    frames: defaultdict[tuple[str, int], _Shapes] = defaultdict(list)
    for track in root.iterfind("track"):
        for shape in track:
            frame_shapes = frames[track.get("subset", ""), int(_get_number(shape, "frame"))]
            if shape.get("outside") != "1":
                frame_shapes.append((shape, track))
    for (subset, number), shapes in sorted(frames.items()):
        yield Element("image", name=f"frame_{number:06d}", subset=subset), shapes


def _add_sample(image: Element, file: Path, sources: dict[Path, Path], reading: Reading) -> Sample:
    name, subset, listing = image.get("name", ""), image.get("subset", ""), reading.listing
    split = parse_split_name(subset) or listing.split_of(file) or find_file_split(file)
    path = listing.photo_named(f"images/{subset}/{name}".replace("//", "/"), file, split)
    # The frames of a video are named without a suffix.
    path = path or listing.photo_named(f"images/{subset}/{name}.png", file, split)
    if path is None and not Path(name).suffix:
        path = listing.likeliest(listing.photos_with_stem(name), file)
    if path is None:
        raise CrispsegError(NO_PHOTO)
    if path in sources:
        raise CrispsegError(f"{sources[path]} already annotates {path}; name one annotation file")
    sources[path] = file
    height, width = (int(_get_number(image, side, "0")) for side in ("height", "width"))
    return reading.photo(path, file, split or listing.split_of(path), (height, width))


def _add_shapes(shapes: _Shapes, sample: Sample, file: Path, reading: Reading) -> None:
    """Shapes with one label and one `group_id` are one object, as in CVAT's COCO export."""
    groups: dict[object, tuple[str, str, list[Element]]] = {}
    for number, (shape, owner) in enumerate(shapes, 1):
        where = f"{sample.path.name} {shape.tag} {number}"
        if shape.tag in _AREA_TAGS:
            name, group_id = owner.get("label", ""), owner.get("group_id", "0")
            key = number if group_id == "0" else (name, group_id)
            groups.setdefault(key, (where, name, []))[2].append(shape)
        elif shape.tag in ("points", "polyline"):
            reading.log.repair(NO_AREA, file, where)
        else:
            reading.log.repair("a tag, skeleton or cuboid was skipped", file, where)
    for where, name, members in groups.values():
        with reading.log.about(file, where):
            _add_object(members, reading.classes.label(name, file), sample, where, reading)


def _add_object(
    members: list[Element], label: int, sample: Sample, where: str, reading: Reading
) -> None:
    crowd = any(
        attribute.get("name") in _CROWD_ATTRIBUTES
        and (attribute.text or "").lower() in ("1", "true")
        for shape in members
        for attribute in shape.iterfind("attribute")
    )
    # A box grouped with other shapes is their bounding box.
    shapes = [shape for shape in members if shape.tag != "box"] or members
    is_rectangle = shapes[0].tag == "box"
    if is_rectangle and not any(_get_number(shape, "rotation", "0") for shape in shapes):
        x0, y0, x1, y1 = zip(*map(_parse_box, shapes), strict=True)
        reading.add(sample, where, label, None, (min(x0), min(y0), max(x1), max(y1)), crowd=crowd)
        return
    polygons = [_parse_polygon(shape) for shape in shapes if shape.tag != "mask"]
    masks = [_decode_mask(shape, sample.size) for shape in shapes if shape.tag == "mask"]
    if masks:
        pack_rings(polygons)  # For its limit on vertices.
        masks += (Mask.from_polygons([polygon], sample.size) for polygon in polygons)
    geometry = encode_mask(merge_masks(masks, sample.size)) if masks else polygons
    reading.add(sample, where, label, geometry, crowd=crowd, is_rectangle=is_rectangle)


def _get_number(element: Element, name: str, default: str | None = None) -> float:
    return parse_number(element.get(name, default), f"`{name}` of <{element.tag}>")


def _parse_box(shape: Element) -> Box:
    x0, y0, x1, y1 = (_get_number(shape, name) for name in ("xtl", "ytl", "xbr", "ybr"))
    return min(x0, x1), min(y0, y1), max(x0, x1), max(y0, y1)


def _parse_polygon(shape: Element) -> list[float]:
    """`rotation` is in degrees, clockwise about the shape's center."""
    radians = math.radians(_get_number(shape, "rotation", "0"))
    if shape.tag == "ellipse":
        x, y, x_radius, y_radius = (_get_number(shape, name) for name in ("cx", "cy", "rx", "ry"))
        return ellipse(x, y, x_radius, y_radius, radians)
    if shape.tag == "box":
        x0, y0, x1, y1 = _parse_box(shape)
        return rotate_polygon(rectangle(x0, y0, x1, y1), (x0 + x1) / 2, (y0 + y1) / 2, radians)
    text = shape.get("points", "")
    if text.count(";") >= MAX_VERTICES:
        raise CrispsegError(f"over the limit of {MAX_VERTICES:,} vertices; simplify the polygon")
    points = [point.split(",") for point in text.split(";") if point.strip()]
    if not points or any(len(point) != 2 for point in points):
        raise CrispsegError("`points` must be x,y pairs separated by semicolons; correct it")
    return [parse_number(value, "a coordinate in `points`") for point in points for value in point]


def _decode_mask(shape: Element, size: Size) -> Mask:
    """`rle` alternates background and object, row by row, within the mask's box."""
    left, top, width, height = (
        int(_get_number(shape, x)) for x in ("left", "top", "width", "height")
    )
    fits = 0 < width <= 2 * size[1] and 0 < height <= 2 * size[0]
    if not fits or max(abs(left), abs(top)) > MAX_OUTLINE:
        raise CrispsegError(
            f"a mask's box of {width}×{height} at {left},{top} does not fit the image"
        )
    text = shape.get("rle", "")
    if len(text) > MAX_RLE_LENGTH:
        raise CrispsegError(f"`rle` is over the limit of {MAX_RLE_LENGTH:,} characters")
    try:
        lengths = np.array(text.replace(",", " ").split(), np.int32).astype(np.int64)
    except (ValueError, OverflowError) as error:
        raise CrispsegError("`rle` must be whole numbers; export it again") from error
    if lengths.sum() != width * height or lengths.min() < 0:
        raise CrispsegError(f"the runs in `rle` must sum to {width}×{height}; export it again")
    is_foreground = np.arange(len(lengths)) % 2 == 1
    return decode_row_runs(is_foreground, lengths, (left, top, left + width, top + height), size)
