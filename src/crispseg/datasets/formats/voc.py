"""Pascal VOC: one XML file a photo, with masks in `SegmentationObject` or as polygons."""

from functools import cache
from pathlib import Path
from xml.etree.ElementTree import Element

from crispseg.datasets.class_maps import VOC_INDICES, VOID_INDEX, ClassMap
from crispseg.datasets.formats import cvat
from crispseg.datasets.label_images import read_label_image
from crispseg.datasets.listing import Listing
from crispseg.datasets.mask_objects import add_void_pixels
from crispseg.datasets.parsing import parse_number, parse_xml, read_xml_root_tag
from crispseg.datasets.reading import NO_PHOTO, Reading
from crispseg.datasets.regions import decode_mask, encode_values
from crispseg.datasets.sample import Sample
from crispseg.datasets.shapes import NO_BOX, Box
from crispseg.datasets.voc_layout import (
    CLASS_DIRECTORY,
    OBJECT_DIRECTORY,
    add_mask_objects,
    load_class_map,
    read_image_sets,
    select_images,
)
from crispseg.errors import CrispsegError


def claim(listing: Listing) -> list[Path]:
    tags = {path: read_xml_root_tag(path) for path in listing.offered(".xml")}
    # One file speaks for its folder, so that a damaged neighbour is reported and not passed over.
    ours = {
        path.parent
        for path, tag in tags.items()
        if listing.is_file
        or tag == "annotation"
        or (not tag and path.parent.name.lower() == "annotations")
    }
    return [path for path, tag in tags.items() if path.parent in ours and tag != cvat.ROOT_TAG]


def read(files: list[Path], reading: Reading) -> None:
    get_splits = cache(lambda home: read_image_sets(home, reading.log))
    get_class_map = cache(lambda home: load_class_map(home, reading))
    for file in reading.each(files):
        with reading.log.about(file):
            top, home = parse_xml(file), file.parent / ".."
            if top.tag != "annotation":
                what = f"<{top.tag}> is not Pascal VOC's <annotation>; export VOC or COCO"
                raise CrispsegError(what)
            split = get_splits(home).get(file.stem) or reading.listing.split_of(file)
            height, width = (int(_number(top, f"size/{side}", 0)) for side in ("height", "width"))
            sample = reading.photo(
                _find_image(top, file, split, reading), file, split, (height, width)
            )
            objects = top.findall("object")
            class_file = home / CLASS_DIRECTORY / f"{file.stem}.png"
            objects_file = home / OBJECT_DIRECTORY / f"{file.stem}.png"
            masks = _read_masks(objects_file, sample) if objects_file.is_file() else None
            is_cvat_export = (home / "labelmap.txt").is_file() and class_file.is_file()
            if masks and is_cvat_export and not _match_boxes(masks, objects, sample):
                # CVAT lists only boxes in the XML, and exports other shapes only as masks.
                class_map: ClassMap = get_class_map(home)
                classes = read_label_image(class_file)
                add_mask_objects(reading, sample, class_file, classes, objects_file, class_map)
                masks = None
            _read_objects(objects, masks, sample, file, reading)
    reading.unlabelled_neighbours()


def _find_image(top: Element, file: Path, split: str | None, reading: Reading) -> Path:
    images = select_images(reading.listing.photos_with_stem(file.stem))
    name = (top.findtext("filename") or "").strip()
    image = reading.listing.likeliest(images.select(name, _get_name) or images, file)
    if image := image or (reading.find_photo(name, file, split) if name else None):
        return image
    raise CrispsegError(NO_PHOTO)


def _get_name(path: Path) -> str:
    return path.name


def _read_masks(file: Path, sample: Sample) -> dict[int, str]:
    """Return the RLE counts of each object number, and of `VOID_INDEX`."""
    image = read_label_image(file)
    if image.size != sample.size:
        raise CrispsegError(f"{OBJECT_DIRECTORY}/{file.name} is of another size; remake it")
    masks = encode_values(image.values)
    return (
        {VOC_INDICES.get(x, x): counts for x, counts in masks.items()} if image.is_color else masks
    )


def _match_boxes(masks: dict[int, str], objects: list[Element], sample: Sample) -> bool:
    return all(
        0 < number <= len(objects) and _overlaps_box(counts, _box(objects[number - 1]), sample)
        for number, counts in masks.items()
        if number != VOID_INDEX
    )


def _overlaps_box(counts: str, box: Box, sample: Sample) -> bool:
    x0, y0, x1, y1 = decode_mask(counts, sample.size).box
    return x0 <= box[2] and y0 <= box[3] and x1 >= box[0] and y1 >= box[1]


def _read_objects(
    objects: list[Element],
    masks: dict[int, str] | None,
    sample: Sample,
    file: Path,
    reading: Reading,
) -> None:
    void_counts = masks.pop(VOID_INDEX, None) if masks and len(objects) < VOID_INDEX else None
    if masks and max(masks) > len(objects):
        what = f"SegmentationObject numbers objects up to {max(masks)}, but here are {len(objects)}"
        raise CrispsegError(f"{what}; make them agree")
    for number, entry in enumerate(objects, 1):
        where = f"object {number}"
        with reading.log.about(file, where):
            label = reading.classes.label(entry.findtext("name") or "", file)
            shape = (masks or {}).get(number) or _polygon(entry)
            box = _box(entry) if shape is None or entry.find("bndbox") is not None else NO_BOX
            if (
                isinstance(shape, str)
                and box is not NO_BOX
                and not _overlaps_box(shape, box, sample)
            ):
                raise CrispsegError("its mask lies outside its box; number masks in this order")
            if masks is not None and shape is None:
                reading.log.repair("an object has no pixels, so only its box is used", file, where)
            difficult = (entry.findtext("difficult") or "").strip().lower() in ("1", "true")
            if difficult:
                reading.log.repair("a difficult object became an ignore region", file, where)
            reading.add(sample, where, label, shape, box, crowd=difficult)
    if void_counts:
        add_void_pixels(reading, sample, file, void_counts)


def _number(parent: Element, path: str, default: float | None = None) -> float:
    text = (parent.findtext(path) or "").strip()
    return default if not text and default is not None else parse_number(text, f"<{path}>")


def _box(entry: Element) -> Box:
    """VOC counts pixels from 1 and includes both ends."""
    xs, ys = (sorted(_number(entry, f"bndbox/{a}{end}") for end in ("min", "max")) for a in "xy")
    return (xs[0] - 1 if xs[0] >= 1 else xs[0], ys[0] - 1 if ys[0] >= 1 else ys[0], xs[1], ys[1])


def _polygon(entry: Element) -> list[list[float]] | None:
    rings = []
    for polygon in entry.findall("polygon"):
        if [child.tag for child in polygon] != [
            f"{'xy'[n % 2]}{n // 2 + 1}" for n in range(len(polygon))
        ]:
            raise CrispsegError("a <polygon> must hold <x1>, <y1>, <x2> and so on; correct it")
        rings.append([_number(child, ".") for child in polygon])
    return rings or None
