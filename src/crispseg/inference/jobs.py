"""Predicting over files and directories, and saving the results an image or a frame at a time."""

import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from crispseg.background import in_background
from crispseg.datasets import WRITERS, Annotation, Sample
from crispseg.datasets.output import prepare_prediction_directory
from crispseg.datasets.splits import UNSPLIT
from crispseg.errors import CrispsegError
from crispseg.inference.batch import Batch, ChannelNotice, Done, Origin, describe, pixels_or_error
from crispseg.inference.inputs import (
    ExistingDataset,
    InputItem,
    exclude_earlier_outputs,
    expand_pages,
    find_splits,
)
from crispseg.inference.journal import Record, fingerprint, stamp
from crispseg.inference.model import Model, Names, check_tile
from crispseg.inference.naming import assign_names, save_names
from crispseg.inference.saving import ImageResult, Saver, checked_formats
from crispseg.inference.tracking import Tracker
from crispseg.inference.video_saving import SavedVideo, save_video
from crispseg.media import (
    Channels,
    ImageReference,
    find_images,
    is_video,
    read_image,
    validate_channels,
)
from crispseg.processes import ALONE, Processes
from crispseg.progress import console
from crispseg.structures import Instances

_Outcome = Instances | SavedVideo


class Job(Batch):
    """A resumable inference job, whose inputs and output are validated before a model loads.

    Without `out`, results go to a new directory under `runs`, so that none are overwritten.
    Directories are searched for videos only if `videos`. `resume` skips what an earlier run into
    `out` finished. `processes` each take a shard. If `formats` has an annotation format, the
    images that already have ground truth in `out` are skipped.
    """

    _command, _activity = "predict", "Predicting"

    def __init__(
        self,
        sources: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
        out: str | os.PathLike[str] | None = None,
        formats: Names = (),
        overlay: bool = True,
        *,
        tile: int | None = None,
        videos: bool = False,
        track: bool = False,
        channels: Sequence[int] | None = None,
        resume: bool = False,
        processes: Processes = ALONE,
    ) -> None:
        super().__init__(out, resume, processes)
        sources = [sources] if isinstance(sources, str | os.PathLike) else sources
        self._formats, self._overlay = checked_formats(formats), overlay
        self._tile, self._track = check_tile(tile), track
        self._channels, self._channel_notice = validate_channels(channels), ChannelNotice()
        named = [Path(source) for source in sources]
        files = find_images(named, videos=videos or track)
        existing = None
        if self.out and self.out.is_dir():
            files = exclude_earlier_outputs(files, named, self.out)
            if any(format in WRITERS and format != "coco" for format in self._formats):
                existing = ExistingDataset(self.out)
                files = [path for path in files if not existing.is_annotation_file(path)]
        if not files:
            places = ", ".join(map(str, named))
            raise CrispsegError(f"no images in {places}; name photos, or a folder that holds some")
        images = expand_pages([path for path in files if not is_video(path)])
        annotated = set(filter(existing.is_annotated, images)) if existing else set()
        self.annotated_count = self._skipped_count = len(annotated)
        """The number of images whose existing annotations were kept."""
        self._images = [item for item in images if item not in annotated]
        self.photos = [item.path for item in self._images]
        """The images to predict. A stack is listed once for each page."""
        self.videos = [path for path in files if is_video(path)]
        self.saved_videos = 0
        """The number of videos whose every frame is in `out`, once the run has ended."""
        self.limited_count = 0
        """The number of images and frames that reached the detection limit, likewise."""
        self._items = self._images + [InputItem(path) for path in self.videos]
        self._names = assign_names(
            self._items, self.out, existing.is_stem_taken if existing else None
        )
        self._splits = find_splits([item.path for item in images], named)
        if track:
            if not self.videos:
                raise CrispsegError("--track follows objects through a video; give one, or drop it")
            Tracker()  # Its library may be missing.
        unused = [format for format in self._formats if format not in ("coco", "csv")]
        if self.videos and unused and processes.leads:
            console.print(f"warning: only photos are saved as {', '.join(unused)}, not videos")

    def run(
        self,
        model: Model,
        conf: float | None = None,
        classes: Names | None = None,
        *,
        origin: Origin = (),
    ) -> Generator[tuple[Path, _Outcome | CrispsegError]]:
        """Yield each image with its objects and each video with its counts, or why either failed.

        The results so far are saved however the iteration ends. `origin` names what the model was
        loaded from, so that resuming can refuse another.
        """
        conf, wanted = model.selection(conf, classes)
        channels = self._channels or model.channels
        options = {
            "model": describe(origin),
            "size": model.size,
            "precision": model.precision,
            "class list": fingerprint(model.classes, model.category_ids),
            "conf": float(conf),
            "classes": None if classes is None else sorted({model.classes[x] for x in wanted}),
            "tile": self._tile,
            "track": self._track,
            "channels": channels,
            "format": sorted(self._formats),
            "overlay": self._overlay,
        }

        def work(saver: Saver, rows: Sequence[int]) -> Generator[Done[_Outcome]]:
            # The channels are selected when the image is read.
            predict = partial(
                model.with_channels(None).predict, conf=conf, classes=classes, tile=self._tile
            )
            photos = [row for row in rows if row < len(self.photos)]
            with closing(in_background(partial(self._read, channels), photos)) as decoded:
                found = (
                    self._predict(predict, *photo) for photo in model.batched(decoded, self._tile)
                )
                yield from in_background(partial(self._save, saver, channels), found)
            for row in rows[len(photos) :]:
                path = self._items[row].path
                yield Done(row, path, None, {})
                frames = model.predict_video(
                    path,
                    conf=conf,
                    classes=classes,
                    tile=self._tile,
                    track=self._track,
                    channels=channels,
                )
                try:
                    saved = save_video(saver, path, self._names[row].stem, frames, self._track)
                except CrispsegError as error:
                    saver.pop_written_names()
                    yield Done(row, path, error)
                else:
                    record = {"whole": True, "limited": saved.limited_frames}
                    yield Done(row, path, saved, record | {"files": saver.pop_written_names()})

        def open_saver(out: Path) -> Saver:
            has_pages = any(item.page is not None for item in self._images)
            known = model.classes, model.category_ids
            saver = Saver(out, *known, self._formats, self._overlay, has_pages=has_pages)
            saver.info["confidence_threshold"] = float(conf)
            return saver

        yield from self._run(options, open_saver, work)

    def _folder(self) -> Path:
        prepare_prediction_directory(directory := super()._folder())
        return directory

    def _begin(self, output_directory: Path) -> None:
        save_names(self._items, self._names, output_directory)

    def _read(
        self, channels: Channels | None, row: int
    ) -> tuple[int, NDArray[np.uint8] | CrispsegError]:
        path, page = self._images[row]
        if channels is None and not page:
            self._channel_notice.report(path)
        return row, pixels_or_error(partial(read_image, path, channels=channels, page=page))

    def _predict(
        self, predict: Callable[..., Instances], row: int, pixels: NDArray | CrispsegError
    ) -> Done[_Outcome]:
        path = self.photos[row]
        try:
            return Done(row, path, pixels if isinstance(pixels, CrispsegError) else predict(pixels))
        except CrispsegError as error:
            return Done(row, path, CrispsegError(f"{path}: {error}"))

    def _save(
        self, saver: Saver, channels: Channels | None, done: Done[_Outcome]
    ) -> Done[_Outcome]:
        row, path, found, _ = done
        if not isinstance(found, Instances):
            return done
        page, (stem, display_name) = self._images[row].page, self._names[row]
        sample = Sample.from_instances(found, path, stem)
        sample.page, sample.channels = page, channels
        record, refusal = saver.save(sample, found, display_name)
        record |= {"size": found.size, "objects": [structs.astuple(x) for x in sample.objects]}
        record["limited"] = found.reached_detection_limit
        source: Path | ImageReference = path.absolute()
        if page is not None or channels:
            source = ImageReference(path.absolute(), page, channels)
        return Done(row, path, refusal or replace(found, source=source), record)

    def _stems(self) -> list[str]:
        return [name.stem for name in self._names]

    def _keys(self) -> list[str]:
        files = zip(self._items, self._stems(), strict=True)
        return [fingerprint(str(path.absolute()), stem, stamp(path)) for (path, _), stem in files]

    def _merge(self, saver: Saver, records: Iterator[tuple[int, Record]], whole: bool) -> None:
        def read_results() -> Iterator[ImageResult]:
            for row, record in records:
                self.limited_count += record.get("limited", 0)
                self.annotated_count += "is_annotated" in record
                if row >= len(self.photos):
                    self.saved_videos += "whole" in record
                    continue
                (path, page), (stem, display_name) = self._images[row], self._names[row]
                objects = [Annotation(*fields) for fields in record["objects"]]
                sample = Sample(path, tuple(record["size"]), objects, stem, page=page)
                split = self._splits.get(path.parent, UNSPLIT)
                yield ImageResult(sample, split, display_name, record)

        self.saved_videos, self.limited_count, self.annotated_count = 0, 0, self._skipped_count
        self.saved = saver.finish(read_results())
