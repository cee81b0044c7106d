"""The photos of a run: those that train, those that validate, and those kept for the CRF."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from msgspec import structs

from crispseg.datasets import Dataset, Sample, Split
from crispseg.datasets.signatures import Signatures, add_perceptual_hashes, compute_signatures
from crispseg.errors import CrispsegError
from crispseg.evaluation.selection import describe_exclusions, exclude_seen_images
from crispseg.training_images import TrainingImages


@dataclass(frozen=True)
class Data:
    dataset: Dataset
    train: list[Sample]
    val: list[Sample]
    """In a fixed random order, starting with a labelled photo, so that any first part will do."""
    held_out: Sequence[Sample] = ()
    inherited_images: TrainingImages = field(default_factory=TrainingImages)
    """The training images of the weights that the run starts from."""
    excluded_images: dict[str, int] = field(default_factory=dict)
    """Counts by reason, as in `Scores`."""
    is_val_seen: bool = False
    """Whether `val` keeps training images, because it has no others."""
    is_format_1_split: bool = False

    @classmethod
    def of(cls, dataset: Dataset, is_format_1_split: bool = False) -> Self:
        """`is_format_1_split` resumes a run that ignored duplicates and unlabeled images."""
        if is_format_1_split:
            dataset = replace_sample_fields(dataset, is_labeled=True)
        excluded = {"unlabeled": dataset.unlabeled_count} if dataset.unlabeled_count else {}
        # Always one seed, so that runs with different ones are scored on the same photos.
        dataset = dataset.with_validation(group_duplicates=not is_format_1_split)
        train, val = list(dataset.splits["train"]), _shuffled(dataset.splits["val"])
        for name, samples in (("train", train), ("val", val)):
            if not any(map(_has_objects, samples)):
                raise CrispsegError(f"{dataset.path}: split {name} has no objects; label some")
        if not any(o.has_mask and not o.crowd for sample in train for o in sample.objects):
            raise CrispsegError(
                f"{dataset.path} has only boxes to train on; `crispseg refine` makes masks of them"
            )
        return cls(
            dataset, train, val, excluded_images=excluded, is_format_1_split=is_format_1_split
        )

    def exclude_seen_images(self, inherited_images: TrainingImages) -> Self:
        """Drop the val images that duplicate `train`, or that the initial weights trained on."""
        data = replace(self, inherited_images=inherited_images)
        if self.is_format_1_split:
            return data
        val, counts = exclude_seen_images(self.dataset.splits["val"], self.train, inherited_images)
        if not any(map(_has_objects, val)):
            return replace(data, is_val_seen=True)
        counts = {reason: count for reason, count in counts.items() if count}
        return replace(data, val=_shuffled(val), excluded_images=self.excluded_images | counts)

    def describe_exclusions(self) -> list[str]:
        notes = describe_exclusions(self.excluded_images)
        if self.is_val_seen:
            notes.append("Every val image with objects was trained on, so the scores are too high.")
        return notes

    @cached_property
    def _signatures(self) -> Signatures:
        return compute_signatures([*self.train, *self.held_out, *self.val])

    def record_training_images(self, timeout: float) -> TrainingImages:
        """Images that are not decoded within `timeout` seconds are known only by their digests."""
        samples = [*self.train, *self.held_out]
        signatures = self._signatures[: len(samples)]
        add_perceptual_hashes(signatures, samples, range(len(samples)), timeout)
        return self.inherited_images | TrainingImages(signatures.tobytes())

    def compute_image_digest(self) -> str:
        """Changes with the content of any image file, and with which objects are crowds."""
        return hashlib.sha256(
            self._signatures["digest"].tobytes() + self._signatures["object_count"].tobytes()
        ).hexdigest()

    def holding_out(self, share: float) -> Self:
        count = min(max(round(share * len(self.train)), 1), len(self.train) - 1) if share else 0
        labelled = [sample for sample in _shuffled(self.train) if _has_objects(sample)]
        held = labelled[1 : 1 + count]
        stems = {sample.stem for sample in held}
        return replace(self, train=[s for s in self.train if s.stem not in stems], held_out=held)

    def some_training_photos(self, count: int) -> list[Sample]:
        return _shuffled(self.train)[:count]

    def fingerprint(self) -> str:
        """Changes with the photos' names and the labels, but not with the dataset's place."""
        digest = hashlib.sha256(ascii(self.dataset.classes).encode())
        for sample in (*self.train, *self.val):
            objects = [
                (found.label, found.box, found.area)
                for found in sample.objects
                if not found.is_void
            ]
            digest.update(ascii((sample.stem, objects)).encode())
        return digest.hexdigest()


def replace_sample_fields(dataset: Dataset, **fields: Any) -> Dataset:
    splits = {
        name: Split([structs.replace(sample, **fields) for sample in split], split.labels_by_id)
        for name, split in dataset.splits.items()
    }
    return replace(dataset, splits=splits)


def _has_objects(sample: Sample) -> bool:
    return any(not found.crowd for found in sample.objects)


def _shuffled(samples: Sequence[Sample]) -> list[Sample]:
    mixed = [samples[row] for row in np.random.default_rng(0).permutation(len(samples)).tolist()]
    first = next((row for row, sample in enumerate(mixed) if _has_objects(sample)), 0)
    return mixed[first:] + mixed[:first]
