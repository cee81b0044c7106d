"""Refining every object of a dataset or a predictions file, and saving an image at a time."""

import os
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from crispseg.background import in_background
from crispseg.datasets import (
    WRITERS,
    Annotation,
    Dataset,
    Sample,
    Split,
    Writer,
    open_writer,
    read_dataset,
)
from crispseg.datasets.conversion import separate_from_input
from crispseg.datasets.merging import Merger
from crispseg.datasets.output import exclude_from_parent
from crispseg.datasets.results import read_confidence_threshold, with_results
from crispseg.datasets.splits import LEFT_OVER, UNSPLIT
from crispseg.errors import CrispsegError, one_line
from crispseg.evaluation.photos import match_photos
from crispseg.evaluation.selection import choose_split
from crispseg.inference.batch import Batch, ChannelNotice, Done, Origin, describe, pixels_or_error
from crispseg.inference.journal import Record, fingerprint, stamp
from crispseg.inference.model import Names
from crispseg.inference.refining import MaskRefiner
from crispseg.inference.saving import ImageResult, Saver, checked_formats, report_losses
from crispseg.media import ImageReference, read_header, validate_channels
from crispseg.processes import ALONE, Processes
from crispseg.structures import Instances
from crispseg.structures.foreign import empty_masks

_Refined = tuple[int, Instances | CrispsegError, Record]


class RefineJob(Batch):
    """A resumable refinement job, whose dataset and output are validated before a model loads.

    `predictions.json` holds every image. Each dataset format in `formats` is also written whole,
    with its splits and images, in a directory of its name. `resume` and `processes` are `Job`'s.
    Without `start`, boxes, rectangles and `predictions` are refined, and other masks are kept.
    """

    _command, _activity = "refine", "Refining"

    def __init__(
        self,
        data: Dataset | str | os.PathLike[str],
        out: str | os.PathLike[str] | None = None,
        formats: Names = (),
        overlay: bool = True,
        *,
        start: Literal["boxes", "masks"] | None = None,
        predictions: str | os.PathLike[str] | None = None,
        split: str | None = None,
        channels: Sequence[int] | None = None,
        resume: bool = False,
        processes: Processes = ALONE,
    ) -> None:
        super().__init__(out, resume, processes)
        if start not in (None, "boxes", "masks"):
            raise CrispsegError(f"cannot refine from {start!r}; choose boxes or masks")
        self._formats, self._overlay, self._start = checked_formats(formats), overlay, start
        dataset = data if isinstance(data, Dataset) else read_dataset(data)
        read, self._input = [dataset.path], dataset
        self._refines_masks = start is not None or predictions is not None
        self._confidence_threshold = None
        if predictions is not None:
            read.append(Path(predictions))
            dataset = _predicted(dataset, choose_split(dataset, split), read[-1])
            self._confidence_threshold = read_confidence_threshold(read[-1])
        elif split is not None:
            name = choose_split(dataset, split)
            dataset = replace(dataset, splits={name: dataset.splits[name]})
        self._dataset, self.findings = dataset, dataset.findings
        self.photos = [(name, sample) for name, part in dataset.splits.items() for sample in part]
        """Each image with the name of its split."""
        if channels := validate_channels(channels):
            self.photos = [(name, structs.replace(x, channels=channels)) for name, x in self.photos]
        self._channel_notice = ChannelNotice()
        self._source = fingerprint([str(path.resolve()) for path in read], list(dataset.splits))
        self.tally: Counter[str] = Counter()
        """Object counts by outcome, once the run has ended."""
        self.datasets: list[Path] = []
        """The directory of each dataset that was finished."""
        self._check(read)

    def _check(self, read: list[Path]) -> None:
        for path in read:
            if self.out and path.resolve().is_relative_to(self.out.resolve()):
                raise CrispsegError(f"{self.out} holds {path} itself; choose another --out")
        objects = [found for _, sample in self.photos for found in sample.objects]
        if self._start == "masks" and objects and not any(found.has_mask for found in objects):
            raise CrispsegError(f"{read[-1]} has only boxes; drop --from masks")
        if any(format in WRITERS for format in self._formats):
            for _, sample in self.photos:  # Half a dataset would look like a whole one.
                read_header(sample.photo())

    def run(
        self, refiner: MaskRefiner, crf: bool = False, *, origin: Origin = ()
    ) -> Generator[tuple[Path, Instances | CrispsegError]]:
        """Yield each image with its objects, without crowd regions, or with its error.

        `predictions.json` is saved however the iteration ends; a dataset only if it is whole.
        """
        options = {
            "model": describe(origin),
            "precision": refiner.precision,
            "class list": fingerprint(self._dataset.classes),
            "from": self._start
            or ("predictions" if self._refines_masks else "boxes and rectangles"),
            "channels": next((sample.channels for _, sample in self.photos), None),
            "crf": crf,
            "format": sorted(self._formats),
            "overlay": self._overlay,
        }

        def work(saver: Saver, rows: Sequence[int]) -> Generator[Done[Instances]]:
            with closing(in_background(self._read, rows)) as decoded:
                refined = (self._refine(refiner, crf, *photo) for photo in decoded)
                yield from in_background(partial(self._save, saver), refined)

        yield from self._run(options, self._open_saver, work)

    def _folder(self) -> Path:
        directory = super()._folder()
        if not exclude_from_parent(directory) and any(directory.glob("[!.]*")):
            separate_from_input(self._input, directory)
        return directory

    def _open_saver(self, out: Path) -> Saver:
        dataset, extras = self._dataset, [x for x in self._formats if x not in WRITERS]
        classes = dataset.classes, dataset.category_ids
        has_pages = any(sample.page is not None for _, sample in self.photos)
        saver = Saver(
            out,
            *classes,
            extras,
            self._overlay,
            dataset.categories,
            source=self._source,
            has_pages=has_pages,
            copies_images=self._input.extracted_directory is not None,
        )
        if self._confidence_threshold is not None:
            saver.info["confidence_threshold"] = self._confidence_threshold
        return saver

    def _stems(self) -> list[str]:
        return [sample.stem for _, sample in self.photos]

    def _keys(self) -> list[str]:
        if self._input.extracted_directory:  # Its files have new paths and times in every run.
            archive = stamp(self._input.path)
            return [fingerprint(archive, x.stem, x.objects) for _, x in self.photos]
        files = ((x, x.source if x.embedded and x.source else x.path) for _, x in self.photos)
        return [fingerprint(str(at.absolute()), stamp(at), x.stem, x.objects) for x, at in files]

    def _merge(self, saver: Saver, records: Iterator[tuple[int, Record]], whole: bool) -> None:
        dataset, merger, out = self._dataset, Merger(self._dataset), saver.folder.path
        formats = [format for format in self._formats if format in WRITERS and whole]
        self.tally = Counter()
        if not whole:
            if saver.has_complete_results():
                return
            saver.info["is_complete"] = False

        def photos() -> Iterator[ImageResult]:
            for row, record in records:
                split, sample = self.photos[row]
                objects = list(sample.objects)
                for place, shape, box, area in record["changed"]:
                    objects[place] = structs.replace(
                        objects[place], shape=shape, box=box, area=area, is_rectangle=False
                    )
                sample = structs.replace(sample, objects=objects)
                self.tally.update(record["tally"])
                yield ImageResult(
                    _as_prediction(merger.distinct(sample)), split, str(sample.path), record
                )
                for writer in writers.values():
                    writer.add(sample, split)

        for format in formats:
            exclude_from_parent(out / format)
        with ExitStack() as stack:
            writers: dict[str, Writer] = {
                format: stack.enter_context(
                    open_writer(
                        format,
                        out / format,
                        dataset.classes,
                        dataset.category_ids,
                        categories=dataset.categories,
                        copy_photos=True,
                        source=self._source,
                    )
                )
                for format in formats
            }
            self.saved = saver.finish(photos())
        self.datasets = [out / format for format in writers]
        for format, writer in writers.items():
            report_losses(format, writer.lost)
        merger.report()

    def _read(self, row: int) -> tuple[int, NDArray[np.uint8] | CrispsegError]:
        _, sample = self.photos[row]
        if sample.channels is None:
            self._channel_notice.report(sample.path)
        return row, pixels_or_error(sample.pixels)

    def _save(self, saver: Saver, refined: _Refined) -> Done[Instances]:
        row, found, record = refined
        _, sample = self.photos[row]
        if isinstance(found, CrispsegError):
            return Done(row, sample.path, found, record)
        own, refusal = saver.save(sample, found, str(sample.path))
        source: Path | ImageReference = sample.path
        if sample.page is not None or sample.channels:
            source = ImageReference(sample.path, sample.page, sample.channels)
        outcome = found if sample.embedded else replace(found, source=source)
        return Done(row, sample.path, refusal or outcome, record | own)

    def _refine(
        self, refiner: MaskRefiner, crf: bool, photo: int, pixels: NDArray | CrispsegError
    ) -> _Refined:
        """The record holds a tally, and the place, mask, box and area of each changed object."""
        _, sample = self.photos[photo]
        objects, tally = sample.objects, Counter[str]()
        record: Record = {"changed": [], "tally": tally}
        if isinstance(pixels, CrispsegError):
            tally["in a photo that could not be read"] += len(objects)
            return photo, pixels, record
        rows, shown_rows = [], []
        for row, found in enumerate(objects):
            if reason := self._get_pass_through_reason(found):
                tally[reason] += 1
            else:
                rows.append(row)
            if not reason or (found.has_mask and not found.crowd):
                shown_rows.append(row)
        (empty,) = empty_masks(1, sample.size)
        masks = {row: objects[row].mask() if objects[row].has_mask else empty for row in shown_rows}
        for row in rows:
            if self._start == "boxes" or (self._start is None and objects[row].is_rectangle):
                masks[row] = empty

        def build_instances(rows: list[int]) -> Instances:
            chosen = [objects[row] for row in rows]
            return Instances(
                np.array([found.box for found in chosen], np.float32),
                np.array([1 if x.score is None else x.score for x in chosen], np.float32),
                np.array([found.label for found in chosen], np.int64),
                tuple(masks[row] for row in rows),
                self._dataset.classes,
                sample.size,
                pixels,
            )

        refined = refiner.refine(pixels, build_instances(rows), crf=crf).masks if rows else ()
        for row, after in zip(rows, refined, strict=True):
            before, masks[row] = masks[row], after
            if after is before:
                tally["already right" if after.area else "off the photo, passed through"] += 1
            else:
                tally["refined from a mask" if before.area else "refined from a box"] += 1
                # A box that was drawn or predicted is kept; one that only framed a mask follows it.
                kept = not before.area or objects[row].score is not None
                box = objects[row].box if kept else after.box
                record["changed"].append((row, after.to_rle()["counts"], box, after.area))
        return photo, build_instances(shown_rows), record

    def _get_pass_through_reason(self, annotation: Annotation) -> str | None:
        if annotation.crowd:
            return "crowd regions, passed through"
        if self._start == "masks" and not annotation.has_mask:
            return "with a box alone, passed through"
        if annotation.has_mask and not (self._refines_masks or annotation.is_rectangle):
            return "masks, passed through (--from masks refines them)"
        return None


def _as_prediction(sample: Sample) -> Sample:
    objects = [
        structs.replace(
            found,
            shape=found.rle()["counts"] if found.has_mask else None,
            score=1.0 if found.score is None else found.score,
        )
        for found in sample.objects
    ]
    return structs.replace(sample, objects=objects)


def _predicted(dataset: Dataset, split: str, file: Path) -> Dataset:
    """The objects of a predictions file, on the images of one split."""
    if (listed := with_results(dataset, split, file)) is not None:
        return listed
    whole, photos = read_dataset(file, "coco"), list(dataset.splits[split])
    samples = whole.samples
    names = [str(sample.path) for sample in samples]
    listed_names = {sample.path.name for sample in samples}
    photos = [x for x in photos if x.is_labeled or x.path.name in listed_names]
    try:
        rows = match_photos(names, [x.path for x in photos])
    except CrispsegError as error:
        raise CrispsegError(one_line(f"{file}: {error}")) from error
    for row, photo in zip(rows, photos, strict=True):
        sample = samples[row]
        sample.path, sample.source, sample.embedded = photo.path, photo.source, photo.embedded
        sample.channels = photo.channels
    # The matched images take the dataset's split, whatever the file records.
    matched, groups = set(rows), dict[str, list[Sample]]()
    own_splits = (name for name, part in whole.splits.items() for _ in part)
    for row, (sample, name) in enumerate(zip(samples, own_splits, strict=True)):
        other = LEFT_OVER if name == UNSPLIT != split else name
        groups.setdefault(split if row in matched else other, []).append(sample)
    labels_by_id = next(iter(whole.splits.values())).labels_by_id
    return replace(whole, splits={name: Split(x, labels_by_id) for name, x in groups.items()})
