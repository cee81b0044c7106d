"""A bare list of COCO results, matched to a dataset's images and classes."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Protocol

from msgspec import Raw, Struct, structs

from crispseg.datasets.dataset import Dataset, Split
from crispseg.datasets.formats.coco import read_objects
from crispseg.datasets.listing import Listing
from crispseg.datasets.parsing import decode_json, read_bytes
from crispseg.datasets.reading import Reading
from crispseg.datasets.sample import Sample
from crispseg.datasets.shapes import Id
from crispseg.errors import CrispsegError
from crispseg.structures.coco_classes import COCO_CLASSES


class ResultIds(Protocol):
    image_id: Id
    category_id: Id
    file_name: str | None


class _Result(Struct, gc=False):
    image_id: Id
    category_id: Id
    file_name: str | None = None


def resolve_result_ids(
    results: Sequence[ResultIds], dataset: Dataset, split: Split, samples: Sequence[Sample]
) -> tuple[dict[str, int], dict[str, int]]:
    """Return the index in `samples` of each image id, and the label of each category id.

    Ids are keyed as text. They are the dataset's own, unless the list follows Ultralytics, whose
    `image_id` is the file stem and whose `category_id` is the class index plus 1.
    """
    indices = {str(x.id): index for index, x in enumerate(samples) if x.id is not None}
    labels = {str(id): label for id, label in split.labels_by_id.items()}
    file_names = {str(result.image_id): result.file_name for result in results}
    stems = [_get_stem_id(sample.path.name) for sample in samples]
    stem_ids = set(stems)
    uses_stems = file_names.keys() <= stem_ids
    names_files = all(name and _get_stem_id(name) == id for id, name in file_names.items())
    if not (uses_stems and (names_files or not file_names.keys() <= indices.keys())):
        if len(indices) < len(samples):
            unknown = next((id for id in file_names if id not in stem_ids), None)
            raise CrispsegError(
                f"a bare list of results refers to ids, which {dataset.format} labels lack, and "
                f"image_id {unknown!r} is no file's stem; give a whole COCO file, as `crispseg "
                "predict` writes"
            )
        return indices, labels
    by_stem: dict[str, list[int]] = {}
    for index, stem in enumerate(stems):
        by_stem.setdefault(stem, []).append(index)
    for id in file_names:
        if len(by_stem[id]) > 1:
            first, second = (samples[index].path for index in by_stem[id][:2])
            raise CrispsegError(f"image_id {id!r} could be {first} or {second}; rename one")
    category_ids = {str(result.category_id) for result in results}
    images = {stem: group[0] for stem, group in by_stem.items()}
    return images, _map_class_indices(category_ids, dataset, samples, labels)


def _get_stem_id(file_name: str) -> str:
    """Ultralytics converts a numeric stem to an integer, which drops its leading zeros."""
    stem = PureWindowsPath(file_name).stem
    return (stem.lstrip("0") or "0") if stem.isdecimal() else stem


def _map_class_indices(
    category_ids: set[str], dataset: Dataset, samples: Sequence[Sample], labels: dict[str, int]
) -> dict[str, int]:
    coco_ids = [str(id) for id in COCO_CLASSES]
    has_coco_classes = dataset.classes == tuple(COCO_CLASSES.values())
    # Only on the official COCO set does Ultralytics write COCO's own category ids.
    is_official = list(labels) == coco_ids or "val2017" in samples[0].path.parts
    exceeds_indices = any(id.isdecimal() and int(id[:9]) > len(coco_ids) for id in category_ids)
    if has_coco_classes and "0" not in category_ids and (is_official or exceeds_indices):
        return {id: label for label, id in enumerate(coco_ids)}
    indices = dataset.category_ids if dataset.format == "yolo" else range(len(dataset.classes))
    offset = 0 if "0" in category_ids else 1  # Older releases count from 0.
    return {str(int(index) + offset): label for label, index in enumerate(indices)}


class _Info(Struct):
    confidence_threshold: float | None = None


class _Head(Struct):
    info: _Info


def read_confidence_threshold(file: Path) -> float | None:
    """Return the threshold that a predictions file records, if it records one."""
    with suppress(CrispsegError):
        head: _Head = decode_json(read_bytes(file), _Head)
        return head.info.confidence_threshold
    return None


def with_results(dataset: Dataset, split: str, file: Path) -> Dataset | None:
    """Return one split with `file`'s objects in place of its own; None if `file` is no list."""
    reading, part = Reading(Listing(file), strict=True), dataset.splits[split]
    with reading.log.about(file):
        entries = decode_json(read_bytes(file), list[Raw] | dict[str, Raw])
        if isinstance(entries, dict):
            return None
        samples = [structs.replace(sample, objects=[], is_labeled=True) for sample in part]
        results = [decode_json(entry, _Result) for entry in entries]
        indices, labels = resolve_result_ids(results, dataset, part, samples)
        by_id: dict[Id, Sample | None] = {id: samples[index] for id, index in indices.items()}
        read_objects(entries, by_id, dict[Id, int](labels.items()), file, reading)
    for sample, original in zip(samples, part, strict=True):
        sample.is_labeled = original.is_labeled or bool(sample.objects)
    own = {label: id for id, label in part.labels_by_id.items()}
    ids = tuple(own.get(label, id) for label, id in enumerate(dataset.category_ids))
    splits = {split: Split(samples, part.labels_by_id)}
    return replace(dataset, category_ids=ids, splits=splits, _log=reading.log)
