"""Choosing the images to score: the labeled ones that were not trained on."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from msgspec import structs

from crispseg.datasets import Dataset, Sample, read_dataset
from crispseg.datasets.signatures import (
    add_perceptual_hashes,
    compute_signatures,
    find_duplicate_samples,
    find_duplicates,
    find_similar_annotations,
)
from crispseg.datasets.splits import split_named
from crispseg.errors import CrispsegError
from crispseg.training_images import TrainingImages

_COCO_FILE_NAME = re.compile(r"(?:COCO_[a-z]+\d{4}_)?(\d{12})(?!\d)")
_MAX_COCO_SIDE = 640
_EXCLUSION_NOTES = {
    "unlabeled": "Unlabeled images",
    "training": "Images that a model was trained on",
    "duplicate": "Duplicates of images in split train",
}


@dataclass(frozen=True)
class Selection:
    dataset: Dataset
    split: str
    samples: list[Sample]
    excluded_images: dict[str, int]
    """The number of the split's other images, by reason."""
    notes: tuple[str, ...]


def select_images(
    data: Dataset | str | os.PathLike[str],
    split: str | None,
    models: Sequence[object] = (),
    include_training: bool = False,
) -> Selection:
    """Return the images of `split` on which all the `models` can be scored fairly."""
    records = [getattr(model, "training_images", None) for model in models]
    record = TrainingImages()
    for other in filter(None, records):
        record |= other
    source = data if isinstance(data, Dataset) else read_dataset(data)
    # A format 1 model was trained on the split that ignores duplicates.
    dataset, name = open_split(source, split, record.is_complete or bool(record.signatures))
    if not (samples := list(dataset.splits[name].select_labeled())):
        raise CrispsegError(f"split {name} has no labeled image; annotate some, or choose another")
    # An automatic split has already dropped the unlabeled images.
    unlabeled_count = source.unlabeled_count - dataset.unlabeled_count
    counts = {"unlabeled": unlabeled_count + dataset.splits[name].unlabeled_count}
    notes = []
    if include_training or (split and name == "train"):
        notes.append("Training images were not excluded, so the scores may be too high.")
    else:
        train = dataset.splits.get("train") if name != "train" else None
        remaining, seen_counts = exclude_seen_images(samples, train or (), record, models)
        if not remaining and seen_counts["training"] == len(samples):
            raise CrispsegError(
                f"the model was trained on all {len(samples):,} images of split {name}; score "
                "other images, or add --include-training"
            )
        if not remaining:  # As in a dataset whose train and val are one directory.
            notes.append(
                "Every image is also in split train; a model trained on it scores too high."
            )
            remaining, seen_counts = exclude_seen_images(samples, (), record, models)
        samples, counts = remaining, counts | seen_counts
        is_held_out = name == "test" or (name == "val" and "train" in dataset.splits)
        if not (record.is_complete or is_held_out):
            notes.append(
                "Weights from crispseg 0.1 do not record their training images. If these are "
                "among them, the scores are too high."
            )
    counts = {reason: count for reason, count in counts.items() if count}
    # pycocotools takes images in the order of their ids, which decides between equal scores.
    samples.sort(key=lambda sample: (isinstance(sample.id, str), sample.id or 0))
    return Selection(dataset, name, samples, counts, (*describe_exclusions(counts), *notes))


def open_split(
    dataset: Dataset, split: str | None, group_duplicates: bool = True
) -> tuple[Dataset, str]:
    """Return the dataset and the name of the split to score, making one as `train` does."""
    name = split and split_named(split)
    if name in ("train", "val") and name not in dataset.select_labeled().splits:
        dataset = dataset.with_validation(group_duplicates=group_duplicates)
    return dataset, choose_split(dataset, split)


def choose_split(dataset: Dataset, split: str | None) -> str:
    """Return the name of the split to score, which may be spelled as its folder is."""
    if split is None:
        names = dataset.select_labeled().splits
        return next(name for name in ("val", "test", *names) if name in names)
    name = split_named(split) or split
    if name not in dataset.splits:
        raise CrispsegError(
            f"{dataset.path} has no split {split!r}; choose from {', '.join(dataset.splits)}"
        )
    return name


def exclude_seen_images(
    samples: Sequence[Sample],
    train: Sequence[Sample],
    record: TrainingImages,
    models: Sequence[object] = (),
) -> tuple[list[Sample], dict[str, int]]:
    """Return the samples that are in neither `record` nor `train`, and the others' counts."""
    # A signature shows the channels that its model was trained on.
    readers = {getattr(model, "channels", None): model for model in models} or {None: None}
    views = (apply_model_channels(samples, model) for model in readers.values())
    seen = {index for view in views for index in find_training_images(view, record)}
    labeled_train = [sample for sample in train if sample.is_labeled]
    duplicates = find_duplicate_samples(samples, labeled_train) - seen if labeled_train else set()
    excluded = seen | duplicates
    remaining = [sample for index, sample in enumerate(samples) if index not in excluded]
    return remaining, {"training": len(seen), "duplicate": len(duplicates)}


def find_training_images(samples: Sequence[Sample], record: TrainingImages) -> set[int]:
    """Return the indices of the samples that `record` lists."""
    coco_ids = record.get_coco_ids()
    indices = {index for index, sample in enumerate(samples) if _get_coco_id(sample) in coco_ids}
    if len(references := record.get_signatures()):
        signatures = compute_signatures(samples)
        candidates = (index for index, _ in find_similar_annotations(signatures, references))
        add_perceptual_hashes(signatures, samples, candidates)
        indices |= {index for index, _ in find_duplicates(signatures, references)}
    return indices


def apply_model_channels(samples: Sequence[Sample], model: object) -> list[Sample]:
    """Give the model's channels to the samples that select none of their own."""
    channels = getattr(model, "channels", None)
    return [structs.replace(x, channels=x.channels or channels) if channels else x for x in samples]


def describe_exclusions(counts: Mapping[str, int]) -> list[str]:
    return [f"{_EXCLUSION_NOTES[key]}, not scored: {n:,}." for key, n in counts.items() if n]


def _get_coco_id(sample: Sample) -> int | None:
    """By COCO's file name, since any dataset has the id 139 and conversion can renumber it."""
    match = _COCO_FILE_NAME.match(sample.path.name)
    return int(match[1]) if match and max(sample.size) <= _MAX_COCO_SIDE else None
