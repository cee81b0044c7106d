"""The one dataset type that every format is read into."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, overload

from crispseg.datasets.findings import Finding, Findings
from crispseg.datasets.frames import match_photo
from crispseg.datasets.holdout import choose_val_stems
from crispseg.datasets.sample import Sample
from crispseg.datasets.shapes import Id
from crispseg.datasets.splits import LEFT_OVER, UNSPLIT
from crispseg.errors import CrispsegError


class Split(Sequence[Sample]):
    """The images of one split.

    A sample is matched to its image's header when first accessed, so that loading a hundred
    thousand labels does not wait for a hundred thousand files.
    """

    def __init__(
        self, samples: list[Sample], labels_by_id: dict[Id, int], log: Findings | None = None
    ) -> None:
        self.labels_by_id = labels_by_id
        """Each category id of this split's own annotation file, which may differ from another's."""
        self._samples, self._log = samples, log
        self._matched = bytearray(len(samples))

    def __len__(self) -> int:
        return len(self._samples)

    @overload
    def __getitem__(self, index: int) -> Sample: ...
    @overload
    def __getitem__(self, index: slice) -> list[Sample]: ...
    def __getitem__(self, index: int | slice) -> Sample | list[Sample]:
        if isinstance(index, slice):
            return [self[row] for row in range(len(self))[index]]
        if self._log is not None and not self._matched[index]:
            match_photo(self._samples[index], self._log)
            self._matched[index] = True
        return self._samples[index]

    def __iter__(self) -> Iterator[Sample]:
        return (self[row] for row in range(len(self)))

    @property
    def unlabeled_count(self) -> int:
        """The number of samples that nobody has annotated."""
        return sum(not sample.is_labeled for sample in self._samples)

    def select_labeled(self) -> Split:
        """Return the samples that may be trained on and scored, negatives included."""
        if not self.unlabeled_count:
            return self
        return Split([sample for sample in self if sample.is_labeled], self.labels_by_id)


@dataclass(frozen=True, repr=False)
class Dataset:
    """Annotated images in splits, with one list of classes for them all."""

    path: Path
    format: str
    classes: tuple[str, ...]
    category_ids: tuple[Id, ...]
    """Each class's id in the annotation files; counted from 1 in formats that have none."""
    categories: tuple[dict[str, Any], ...]
    """Each class's other COCO fields, such as LVIS's `frequency` and `synset`."""
    splits: dict[str, Split]
    """Some of `train`, `val`, `test` and `other`, in that order; or `all` alone."""
    _log: Findings
    auxiliary_files: frozenset[Path] = frozenset()
    """Image files that are not samples, such as masks."""
    extracted_directory: Path | None = None
    """Where the files are if `path` is a zip. It is deleted when the process exits."""

    @property
    def samples(self) -> list[Sample]:
        """The images of every split."""
        return [sample for split in self.splits.values() for sample in split]

    @property
    def unlabeled_count(self) -> int:
        """The number of samples, in all splits, that nobody has annotated."""
        return sum(split.unlabeled_count for split in self.splits.values())

    def select_labeled(self) -> Dataset:
        """Return the dataset without its unlabeled samples, or splits that have only those."""
        if not self.unlabeled_count:
            return self
        splits = {name: split.select_labeled() for name, split in self.splits.items()}
        if not any(splits.values()):
            raise CrispsegError(f"{self.path}: no image is annotated; annotate some first")
        return replace(self, splits={name: split for name, split in splits.items() if split})

    @property
    def validation(self) -> Split:
        """The labeled samples to score on: those of `val`, else `test`, else the first split."""
        splits = self.select_labeled().splits
        return splits.get("val") or splits.get("test") or next(iter(splits.values()))

    @property
    def findings(self) -> list[Finding]:
        """Every repair and warning. This reads the header of each image not yet accessed."""
        _ = self.samples
        return list(self._log)

    def with_validation(
        self, seed: int = 0, share: float = 0.2, *, group_duplicates: bool = True
    ) -> Dataset:
        """Return the dataset with `train` and `val` splits, holding images out if it lacks them.

        The choice depends on `seed` and the image names, not on the machine, and each image held
        out becomes a finding. With `group_duplicates`, duplicates and consecutive video frames
        stay in one split. Unlabeled samples are excluded.
        """
        if self.unlabeled_count:
            labeled = self.select_labeled()
            return labeled.with_validation(seed, share, group_duplicates=group_duplicates)
        if "train" in self.splits and "val" in self.splits:
            return self
        name = next(n for n in ("train", UNSPLIT, LEFT_OVER, *self.splits) if n in self.splits)
        pool = self.splits[name]
        others = {other: split for other, split in self.splits.items() if other != name}
        if "val" in others:
            return replace(self, splits={"train": pool} | others)
        if len(pool) < 2:
            raise CrispsegError(f"{self.path}: training needs at least two photos; label more")
        held = choose_val_stems(pool, seed, share, group_duplicates)
        log = Findings(self.findings)
        for sample in pool:
            if sample.stem in held:
                log.repair(f"a photo was held out as val, with seed {seed}", sample.path)
        made = {
            "train": Split([s for s in pool if s.stem not in held], pool.labels_by_id),
            "val": Split([s for s in pool if s.stem in held], pool.labels_by_id),
        }
        return replace(self, splits=made | others, _log=log)

    def __repr__(self) -> str:
        splits = ", ".join(f"{len(split):,} {name}" for name, split in self.splits.items())
        return f"<Dataset: {self.format}, {len(self.classes):,} classes, photos: {splits}>"
