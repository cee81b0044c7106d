"""Predictions files: a bare list of COCO results, or a whole COCO file with scores."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from hotcoco import mask as coco_mask
from msgspec import Struct

from crispseg.datasets import Dataset, Sample, Split
from crispseg.datasets.parsing import decode_json, read_bytes
from crispseg.datasets.results import resolve_result_ids
from crispseg.datasets.shapes import Id, checked_counts
from crispseg.errors import CrispsegError, one_line
from crispseg.evaluation.photos import match_photos
from crispseg.evaluation.predicted import Predicted, Predictions
from crispseg.structures.rle import Size, checked_areas, rasterise


class _Rle(Struct, gc=False):
    size: tuple[int, int]
    counts: str | list[int]


class _Result(Struct, gc=False):
    image_id: Id
    category_id: Id
    file_name: str | None = None
    score: float | None = None
    bbox: list[float] | None = None
    segmentation: _Rle | list[list[float]] | None = None


class _Image(Struct, gc=False):
    id: Id
    file_name: str
    height: int | None = None
    width: int | None = None


class _Category(Struct):
    id: Id
    name: str | int


class _Whole(Struct):
    images: list[_Image]
    categories: list[_Category]
    annotations: list[_Result]
    info: Any = None


def read_results(path: Path, dataset: Dataset, split: Split, samples: list[Sample]) -> Predictions:
    """Read the predictions for `samples`, refusing a file that was made for other data."""
    try:
        top = decode_json(read_bytes(path), _Whole | list[_Result])
        if isinstance(top, _Whole):
            results, classes = top.annotations, tuple(str(c.name) for c in top.categories)
            labels = _by_spelling([category.id for category in top.categories], "category")
            images = _by_spelling([image.id for image in top.images], "image")
            rows = _rows_by_name(top.images, samples)
        else:
            results, classes = top, dataset.classes
            images, labels = resolve_result_ids(top, dataset, split, split)
            indices = {sample.stem: index for index, sample in enumerate(split)}
            rows = [indices[sample.stem] for sample in samples]
        image_count, owner = (
            (len(images), "it") if isinstance(top, _Whole) else (len(split), "the data")
        )
        groups = _group(results, images, image_count, labels, owner)
        notes = _notes(results, [groups[row] for row in rows], image_count)
    except CrispsegError as error:
        raise CrispsegError(one_line(f"{path}: {error}")) from error

    def photos() -> Iterator[Predicted]:
        for sample, row in zip(samples, rows, strict=True):
            try:
                yield _columns(groups[row], labels, sample.size)
            except CrispsegError as error:
                raise CrispsegError(one_line(f"{path}: {sample.path.name}: {error}")) from error

    has_masks = not results or any(result.segmentation for result in results)
    info = top.info if isinstance(top, _Whole) and isinstance(top.info, dict) else {}
    conf = info.get("confidence_threshold")
    conf = conf if isinstance(conf, int | float) else None
    return Predictions(classes, photos(), has_masks, tuple(notes), conf)


def _by_spelling(ids: Sequence[Id | None], kind: str) -> dict[str, int]:
    """Index ids as text, since tools turn 7 into "7" and back."""
    rows = {str(id): row for row, id in enumerate(ids)}
    if len(rows) < len(ids):
        raise CrispsegError(f"two entries have the same {kind} id; give each its own")
    return rows


def _rows_by_name(images: list[_Image], samples: list[Sample]) -> list[int]:
    rows = match_photos([image.file_name for image in images], [sample.path for sample in samples])
    for sample, row in zip(samples, rows, strict=True):
        image = images[row]
        if image.height and image.width and (image.height, image.width) != sample.size:
            raise CrispsegError(
                _other_size(image.file_name, (image.height, image.width), sample.size)
            )
    return rows


def _other_size(what: str, predicted: Size, labelled: Size) -> str:
    return (
        f"{what} was predicted on {predicted[1]}×{predicted[0]} pixels but the labelled photo has "
        f"{labelled[1]}×{labelled[0]}; predict on the dataset's own photos, upright"
    )


def _group(
    results: Iterable[_Result],
    images: dict[str, int],
    image_count: int,
    labels: dict[str, int],
    owner: str,
) -> list[list[_Result]]:
    groups: list[list[_Result]] = [[] for _ in range(image_count)]
    for index, result in enumerate(results):
        row = images.get(str(result.image_id))
        if row is None or str(result.category_id) not in labels:
            kind = (
                f"image {result.image_id!r}" if row is None else f"category {result.category_id!r}"
            )
            raise CrispsegError(
                f"prediction {index} is for {kind}, which {owner} does not list; "
                "score against the dataset and split that the predictions were made for"
            )
        groups[row].append(result)
    return groups


def _notes(results: list[_Result], used: list[list[_Result]], listed: int) -> list[str]:
    notes = []
    unscored = sum(result.score is None for result in results)
    if 0 < unscored < len(results):
        raise CrispsegError(f"{unscored:,} predictions have no `score`; give each one")
    if unscored:
        notes.append("The predictions have no scores, so each counts as 1.")
    if listed > len(used):
        notes.append(f"Other predicted images, not scored: {listed - len(used):,}.")
    if empty := used.count([]):
        notes.append(f"Images with no prediction: {empty:,}.")
    return notes


def _columns(results: list[_Result], labels: dict[str, int], size: Size) -> Predicted:
    counts = [_counts(result, size) for result in results]
    areas = checked_areas(counts, size)
    boxes = [
        result.bbox or coco_mask.to_bbox({"size": size, "counts": text})
        for result, text in zip(results, counts, strict=True)
    ]
    if any(len(box) != 4 for box in boxes):
        raise CrispsegError("a bbox must be [x, y, width, height]")
    return Predicted(
        np.array([labels[str(result.category_id)] for result in results], np.int64),
        np.array([1 if result.score is None else result.score for result in results], np.float64),
        np.array(boxes, np.float64).reshape(-1, 4),
        counts,
        areas,
    )


def _counts(result: _Result, size: Size) -> str:
    """Return the mask as compressed counts, unchecked; an empty mask if there is only a box."""
    shape = result.segmentation
    if not isinstance(shape, _Rle):
        if not (shape or result.bbox):
            raise CrispsegError("a prediction has neither segmentation nor bbox")
        return str(rasterise(shape or [], size)["counts"])
    if shape.size != size:
        raise CrispsegError(_other_size("a mask", shape.size, size))
    return (
        shape.counts if isinstance(shape.counts, str) else checked_counts(shape.counts, size, size)
    )
