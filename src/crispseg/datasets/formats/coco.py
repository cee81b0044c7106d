"""COCO and LVIS JSON: one file a split, in the official, Roboflow or CVAT layout."""

import re
from pathlib import Path
from typing import Any

from msgspec import Raw, Struct

from crispseg.datasets.findings import Refusal
from crispseg.datasets.formats.coco_crowds import CrowdEvidence, resolve_crowds
from crispseg.datasets.formats.coco_writer import CocoWriter as CocoWriter
from crispseg.datasets.listing import Listing, one_file_a_split
from crispseg.datasets.output import GENERATOR
from crispseg.datasets.parsing import decode_json, read_bytes
from crispseg.datasets.reading import UNLABELED, Reading
from crispseg.datasets.sample import Sample
from crispseg.datasets.shapes import NO_BOX, UNSTATED, Annotation, Id, checked_counts
from crispseg.datasets.splits import LEFT_OVER, ORDER, UNSPLIT
from crispseg.errors import CrispsegError

# The official download keeps these beside `instances_*.json`.
_OTHER_TASKS = ("person_keypoints_", "stuff_", "panoptic_", "image_info_")
_OFFICIAL_SOURCE = re.compile(r"COCO 201\d|MS COCO|cocodataset\.org|mscoco\.org")
# LVIS v0.5 uses the 2014 names of images that COCO distributes under their 2017 names.
_COCO_2014_PREFIX = re.compile(r"COCO_(train|val|test)201[45]_(?=\d{12}\.jpg$)")


class _File(Struct):
    images: list[Raw]
    categories: list[Raw]
    # Left as text and decoded one at a time, so that millions of floats never exist at once.
    annotations: list[Raw] | None = None
    unlabeled_images: list[Raw] = []
    info: Any = None


class _Category(Struct):
    id: Id
    name: str | int


class _Image(Struct, gc=False):
    id: Id
    file_name: str | None = None
    coco_url: str | None = None
    width: int | None = None
    height: int | None = None
    neg_category_ids: list[Id] | None = None
    not_exhaustive_category_ids: list[Id] | None = None
    split: Any = None
    page: Any = None


class _Rle(Struct):
    size: tuple[int, int]
    counts: str | list[int]


class _Object(Struct, gc=False):
    image_id: Id
    category_id: Id
    id: Id | None = None
    segmentation: list[list[float] | float] | _Rle | None = None
    bbox: list[float] | None = None
    area: float | None = None
    iscrowd: bool | int | None = None
    score: float | None = None
    keypoints: list[Raw] | None = None
    is_void: bool = False


def claim(listing: Listing) -> list[Path]:
    files = [path for path, keys in listing.json_keys.items() if {"images", "categories"} <= keys]
    if any(path.name.startswith("instances_") for path in files):
        return [path for path in files if not path.name.startswith(_OTHER_TASKS)]
    return files


def read(files: list[Path], reading: Reading) -> None:
    evidence = []
    for split, file in one_file_a_split(files, reading.listing).items():
        with reading.log.about(file):
            evidence.append(_read_file(file, split, reading))
    resolve_crowds(evidence, reading)
    _drop_parent_category(files[0], reading)


def _read_file(file: Path, split: str | None, reading: Reading) -> CrowdEvidence:
    top = decode_json(read_bytes(file), _File)
    info = top.info if isinstance(top.info, dict) else {}
    is_own_file = info.get("generator") == GENERATOR
    if is_own_file and info.get("is_complete") is False:
        reading.log.problem("the job that wrote it was stopped; finish it with --resume", file)
    labels = _read_categories(top.categories, file, reading)
    reading.labels_by_id[split] = labels
    samples: dict[Id, Sample | None] = {}
    for index, raw in enumerate([*top.images, *top.unlabeled_images]):
        try:
            image = decode_json(raw, _Image)
            if image.id in samples:
                raise CrispsegError(f"image id {image.id!r} is used twice; give each its own")
            samples[image.id] = None
            image_split = split
            if is_own_file and image.split in ORDER:
                image_split = None if image.split in (LEFT_OVER, UNSPLIT) else image.split
                reading.labels_by_id.setdefault(image_split, labels)
            samples[image.id] = sample = _read_image(image, raw, labels, file, image_split, reading)
            if index >= len(top.images):
                sample.is_labeled = False
                reading.log.repair(UNLABELED, sample.path)
        except CrispsegError as error:
            reading.log.problem(str(error), file, f"images[{index}]")
    read_objects(top.annotations or [], samples, labels, file, reading)
    objects = [found for sample in samples.values() if sample for found in sample.objects]
    _renumber_repeats(objects, file, reading)
    is_official = bool(_OFFICIAL_SOURCE.search(f"{info.get('description')} {info.get('url')}"))
    flags_rle = _is_cvat_or_supervision(top)
    is_deliberate = is_own_file or (is_official and not flags_rle)
    return CrowdEvidence(file, objects, is_deliberate, flags_rle)


def _is_cvat_or_supervision(top: _File) -> bool:
    """CVAT gives each annotation `attributes.occluded`; supervision has one fixed supercategory."""
    if any(b'"common-objects"' in bytes(category) for category in top.categories[:1]):
        return True
    return any(b'"occluded"' in bytes(entry) for entry in (top.annotations or [])[:1])


def _read_categories(entries: list[Raw], file: Path, reading: Reading) -> dict[Id, int]:
    parsed = []
    for index, raw in enumerate(entries):
        with reading.log.about(file, f"categories[{index}]"):
            parsed.append((decode_json(raw, _Category), decode_json(raw, dict[str, Any])))
    if all(isinstance(category.id, int) for category, _ in parsed):
        parsed.sort(key=lambda pair: pair[0].id)
    parents = {str(details.get("supercategory")) for _, details in parsed}
    labels: dict[Id, int] = {}
    for category, details in parsed:
        with reading.log.about(file, f"category {category.id}"):
            name = str(category.name)
            del details["id"], details["name"]
            # Roboflow's parent often has the name of its only child, whose id is the real one.
            is_parent = details.get("supercategory") == "none" and name in parents
            if is_parent and sum(other.name == name for other, _ in parsed) > 1:
                label = reading.classes.declare(name, file)
            else:
                label = reading.classes.declare(name, file, category.id, details)
            if labels.setdefault(category.id, label) != label:
                raise CrispsegError("two classes have this id; give each its own")
    return labels


def _read_image(
    image: _Image, raw: Raw, labels: dict[Id, int], file: Path, split: str | None, reading: Reading
) -> Sample:
    # LVIS v1 names a photo only by its address, whose last two parts are its path in COCO.
    name = image.file_name or "/".join((image.coco_url or "").split("/")[-2:])
    if not name and not (image.height and image.width):
        raise CrispsegError("the image has no file_name; add it")
    path = reading.find_photo(name, file, split) if name else None
    if path is None and _COCO_2014_PREFIX.search(name):
        path = reading.find_photo(_COCO_2014_PREFIX.sub("", name), file, split)
    if path is None:  # Labels can be scored against without their photos.
        base = name.replace("\\", "/").replace("\0", "").lstrip("/")
        path = file.parent / (base or f"{image.id}.jpg".replace("\0", "").lstrip("/\\"))
    sample = reading.photo(path, file, split, (image.height or 0, image.width or 0))
    sample.id, sample.record = image.id, bytes(raw)
    if type(image.page) is int and image.page >= 0 and path.suffix.lower() in (".tif", ".tiff"):
        sample.page = image.page
    if image.neg_category_ids is not None or image.not_exhaustive_category_ids is not None:
        sample.negative, sample.not_exhaustive = (
            tuple(labels[id] for id in ids or () if id in labels)
            for ids in (image.neg_category_ids, image.not_exhaustive_category_ids)
        )
    return sample


def read_objects(
    entries: list[Raw],
    samples: dict[Id, Sample | None],
    labels: dict[Id, int],
    file: Path,
    reading: Reading,
) -> None:
    samples, labels = _under_both_spellings(samples), _under_both_spellings(labels)
    for index, raw in enumerate(entries):
        where = ""
        try:
            entry = decode_json(raw, _Object)
            where = f"annotations[{index}]" if entry.id is None else f"annotation {entry.id}"
            if entry.image_id not in samples:
                raise CrispsegError(f"no image has id {entry.image_id!r}; add it or remove this")
            if entry.category_id not in labels:
                raise CrispsegError(f"no category has id {entry.category_id!r}; add it")
            sample = samples[entry.image_id]
            if sample is not None:  # Otherwise the image's own problem is already recorded.
                _read_object(entry, sample, labels[entry.category_id], where, file, reading)
        except Refusal:
            raise
        except CrispsegError as error:
            reading.log.problem(str(error), file, where or f"annotations[{index}]")
    reading.flush()


def _read_object(
    entry: _Object, sample: Sample, label: int, where: str, file: Path, reading: Reading
) -> None:
    box = NO_BOX
    if entry.bbox:
        if len(entry.bbox) != 4:
            raise CrispsegError("bbox must be [x, y, width, height]")
        x, y, width, height = entry.bbox
        box = (x, y, x + width, y + height)
    shape: Any = entry.segmentation
    if isinstance(shape, _Rle):
        shape = checked_counts(shape.counts, shape.size, sample.size)
    elif not shape or not any(shape):
        if box is NO_BOX:
            raise CrispsegError("it has neither segmentation nor bbox; add one or remove it")
        shape = None
    elif len(shape) > 1 or type(shape[0]) is float:
        kinds = set(map(type, shape))
        if len(kinds) > 1:
            raise CrispsegError("segmentation mixes numbers and lists; it must be a list of rings")
        if kinds == {float} or all(len(point) == 2 for point in shape):
            shape = [shape if kinds == {float} else [value for point in shape for value in point]]
            reading.log.repair("a polygon not written as a list of rings was read", file, where)
    if entry.keypoints:
        reading.log.repair("an object's keypoints were passed over", file, where)
    area = UNSTATED if entry.area is None else entry.area
    crowd = bool(entry.iscrowd) or entry.is_void
    reading.add(sample, where, label, shape, box, area, crowd, entry.id, entry.score, entry.is_void)


def _under_both_spellings(by_id: dict[Id, Any]) -> dict[Id, Any]:
    """Let an object's `"image_id": "7"` find image 7, and the other way round."""
    spelled: dict[Id, Any] = {str(id): value for id, value in by_id.items()}
    for id, value in by_id.items():
        if isinstance(id, str) and id.isdecimal() and len(id) < 20:
            spelled[int(id)] = value
    return spelled | by_id


def _renumber_repeats(objects: list[Annotation], file: Path, reading: Reading) -> None:
    """pycocotools keeps one object an id, so a repeat would lose objects further down the line."""
    ids = {found.id for found in objects}
    if len(ids) == len(objects) and None not in ids:
        return
    fresh = max((id for id in ids if isinstance(id, int)), default=0)
    seen: set[Id | None] = {None}
    for found in objects:
        if found.id in seen:
            where = "" if found.id is None else f"annotation {found.id}"
            reading.log.repair("a missing or repeated annotation id was replaced", file, where)
            found.id = fresh = fresh + 1
        seen.add(found.id)


def _drop_parent_category(file: Path, reading: Reading) -> None:
    """Roboflow lists the project as a category. It is a class only if some split uses it."""
    categories = reading.classes.categories
    parents = {str(category.details.get("supercategory")) for category in categories}
    for label, category in enumerate(categories):
        if category.details.get("supercategory") == "none" and category.name in parents:
            samples = (sample for split in reading.splits.values() for sample in split)
            if not any(x.label == label and not x.is_void for s in samples for x in s.objects):
                category.dropped = True
                what = "a parent category with no objects was left out"
                reading.log.repair(what, file, category.name)
