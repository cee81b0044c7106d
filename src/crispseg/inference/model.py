"""The model that users hold, whatever its architecture."""

import copy
import difflib
import os
import threading
from collections.abc import Collection, Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from crispseg.background import read_ahead
from crispseg.errors import CrispsegError
from crispseg.inference.given import Masks, kept_source
from crispseg.inference.pipelines import Pipeline
from crispseg.inference.pyramid import Pyramid
from crispseg.inference.refining import MaskRefiner
from crispseg.inference.runtimes import Runtime
from crispseg.inference.seams import SMALLEST_TILE, predict_in_tiles
from crispseg.inference.suppression import apply_mask_nms
from crispseg.inference.tracking import Tracker
from crispseg.media import (
    Channels,
    ImageReference,
    ImageSource,
    read_header,
    read_image,
    validate_channels,
)
from crispseg.model_folder import SHIPPED, ModelFolder, TrainingImages
from crispseg.structures import Instances
from crispseg.structures.names import name_key

if TYPE_CHECKING:
    from crispseg.media.video import Frame

Names = str | Collection[str]

AHEAD, AHEAD_BYTES = 8, 2**28
"""Images are read ahead for a batch until there are this many, or they fill this much memory."""


class Model:
    """A thread-safe instance segmentation model, from `crispseg.load` or `crispseg.train`."""

    def __init__(
        self,
        pipeline: Pipeline,
        runtime: Runtime,
        refining: ModelFolder | None = None,
        *,
        channels: Sequence[int] | None = None,
        needs_mask_nms: bool = True,
    ) -> None:
        self._needs_mask_nms = needs_mask_nms
        self.classes, self.conf, self.size = pipeline.classes, pipeline.conf, pipeline.size
        self.category_ids = pipeline.category_ids
        """Each class's id in COCO files."""
        self.channels = validate_channels(channels)
        """The channels that are read by default, counted from 1. None means the first three."""
        self.training_images: TrainingImages | None = None
        """The images that the weights were trained on; `evaluate` leaves them out."""
        self.device, self.precision = runtime.device, runtime.precision
        self._pipeline, self._lock = pipeline, threading.Lock()
        self._batches = runtime.pytorch
        self._refiner = MaskRefiner(refining or ModelFolder.open(SHIPPED), runtime)

    @overload
    def predict(
        self,
        source: ImageSource,
        *,
        conf: float | None = None,
        classes: Names | None = None,
        tile: int | None = None,
        channels: Sequence[int] | None = None,
    ) -> Instances: ...
    @overload
    def predict(
        self,
        source: list | tuple,
        *,
        conf: float | None = None,
        classes: Names | None = None,
        tile: int | None = None,
        channels: Sequence[int] | None = None,
    ) -> list[Instances]: ...
    def predict(
        self,
        source: ImageSource | list | tuple,
        *,
        conf: float | None = None,
        classes: Names | None = None,
        tile: int | None = None,
        channels: Sequence[int] | None = None,
    ) -> Instances | list[Instances]:
        """Return an image's objects, sorted by descending confidence, after mask NMS.

        Args:
            source: A path, PIL image or RGB array. A list of them returns a list.
            conf: The confidence threshold; by default the model's `conf`.
            classes: Keep only objects of these classes.
            tile: The tile size in pixels for sliced inference, which detects small objects.
            channels: The bands to read as RGB, counted from 1; by default the model's.
        """
        chosen = *self.selection(conf, classes), check_tile(tile)
        channels = self._resolve_channels(channels)
        if isinstance(source, list | tuple):
            photos = self.batched(((x, read_image(x, channels=channels)) for x in source), tile)
            return [self._predict(image, pixels, *chosen, channels) for image, pixels in photos]
        return self._predict(source, read_image(source, channels=channels), *chosen, channels)

    def predict_pages(
        self,
        path: str | os.PathLike[str],
        *,
        conf: float | None = None,
        classes: Names | None = None,
        tile: int | None = None,
        channels: Sequence[int] | None = None,
    ) -> Iterator[Instances]:
        """Yield `predict`'s result for each page of a TIFF stack. Other images have one page."""
        for page in range(read_header(path).page_count):
            source = ImageReference(Path(path), page)
            yield self.predict(source, conf=conf, classes=classes, tile=tile, channels=channels)

    def with_channels(self, channels: Sequence[int] | None) -> Self:
        """Return a model that shares these networks and reads other `channels` by default.

        Pass None for pixels whose channels `read_image` has already selected.
        """
        model = copy.copy(self)
        model.channels = validate_channels(channels)
        return model

    def _resolve_channels(self, channels: Sequence[int] | None) -> Channels | None:
        return validate_channels(channels) or self.channels

    def batched[Photo: tuple[Any, Any]](
        self, photos: Iterable[Photo], tile: int | None = None
    ) -> Iterator[Photo]:
        """Yield each (key, pixels) pair, which the caller must predict before taking the next.

        On a GPU it prefetches pairs, and runs their first graph as one batch. A pair with another
        value than pixels, such as an error, keeps its position.
        """
        if not self._batches or tile is not None:
            yield from photos
            return
        for group in _groups(photos):
            pyramids = [Pyramid(x) for _, x in group if isinstance(x, np.ndarray)]
            # A photo that fails here fails again in its turn, and so takes no other with it.
            with self._lock, suppress(CrispsegError):
                self._pipeline.look_ahead(pyramids)
            yield from group

    def predict_video(
        self,
        path: str | os.PathLike[str],
        *,
        conf: float | None = None,
        classes: Names | None = None,
        tile: int | None = None,
        track: bool = False,
        channels: Sequence[int] | None = None,
    ) -> Generator[tuple[Frame, Instances]]:
        """Yield each frame of a video file with its objects, as `predict` finds them.

        `track` gives them `track_ids`. A damaged file raises after the frames that it has.
        """
        from crispseg.media.video import read_video

        chosen = *self.selection(conf, classes), check_tile(tile)
        channels = self._resolve_channels(channels)
        tracker = Tracker() if track else None
        with closing(read_video(path)) as video, closing(read_ahead(video)) as frames:
            for frame in frames:
                pixels = read_image(frame.pixels, channels=channels)
                found = self._predict(frame.pixels, pixels, *chosen, channels)
                yield frame, tracker.follow(found, frame.time) if tracker else found

    def refine(
        self,
        source: ImageSource,
        objects: Instances | None = None,
        *,
        boxes: ArrayLike | None = None,
        masks: Masks | None = None,
        crf: bool = False,
        channels: Sequence[int] | None = None,
    ) -> Instances:
        """Return a refined mask for each box or mask prompt, of any class, in the same order.

        Every model refines with the bundled weights; an export of the default model has a copy.

        Args:
            source: A path, PIL image or RGB array.
            objects: The prompts as `Instances`, whose boxes, scores and classes are kept.
            boxes: (N, 4) xyxy boxes in pixels, instead of `objects`.
            masks: N masks at the image's size, alone or with `boxes`. An object with an empty mask
                is refined from its box.
            crf: Post-process with ConvCRF.
            channels: The bands to read as RGB, counted from 1; by default the model's.
        """
        channels = self._resolve_channels(channels)
        return self._refiner.refine(
            source, objects, boxes=boxes, masks=masks, crf=crf, channels=channels
        )

    def selection(self, conf: float | None, classes: Names | None) -> tuple[float, Sequence[int]]:
        """Validate `predict`'s filters, and return the confidence threshold and class indices."""
        if conf is not None and not 0 <= conf <= 1:
            raise CrispsegError(f"conf must be from 0 to 1, not {conf}")
        names = [classes] if isinstance(classes, str) else classes
        labels = range(len(self.classes)) if names is None else [self._label(x) for x in names]
        return self.conf if conf is None else conf, labels

    def _label(self, name: str) -> int:
        if name in self.classes:
            return self.classes.index(name)
        keys, typed = [name_key(known) for known in self.classes], name_key(str(name))
        if typed in keys:
            return keys.index(typed)
        close = difflib.get_close_matches(typed, keys, cutoff=0.8) or [
            x for x in keys if typed in x
        ]
        meant = " or ".join(self.classes[keys.index(key)] for key in close)
        advice = f"did you mean {meant}?" if close else f"it has {', '.join(self.classes)}"
        raise CrispsegError(f"the model has no class {name!r}; {advice}")

    def _predict(
        self,
        image: ImageSource,
        pixels: NDArray[np.uint8],
        conf: float,
        wanted: Sequence[int],
        tile: int | None,
        channels: Channels | None,
    ) -> Instances:
        def search(pixels: NDArray[np.uint8]) -> Instances:
            with self._lock:  # Each graph reuses its buffers.
                instances = self._pipeline(Pyramid(pixels), conf, wanted)
            return apply_mask_nms(instances) if self._needs_mask_nms else instances

        found = search(pixels)
        if tile is not None:
            found = predict_in_tiles(search, pixels, tile, whole=found)
        return replace(found, source=kept_source(image, pixels, channels))

    def __repr__(self) -> str:
        return (
            f"<Model: {len(self.classes)} classes, size {self.size}, conf {self.conf}, "
            f"{self.precision} on {self.device}>"
        )


@dataclass(frozen=True)
class Tiled:
    """A model that always runs sliced inference, for `evaluate`."""

    model: Model
    tile: int

    @property
    def classes(self) -> tuple[str, ...]:
        return self.model.classes

    @property
    def conf(self) -> float:
        return self.model.conf

    @property
    def training_images(self) -> TrainingImages | None:
        return self.model.training_images

    @property
    def channels(self) -> Channels | None:
        return self.model.channels

    def with_channels(self, channels: Sequence[int] | None) -> Self:
        return replace(self, model=self.model.with_channels(channels))

    def predict(self, image: ImageSource, /, *, conf: float) -> Instances:
        return self.model.predict(image, conf=conf, tile=self.tile)


def _groups[Photo: tuple[Any, Any]](photos: Iterable[Photo]) -> Iterator[list[Photo]]:
    group: list[Photo] = []
    for photo in photos:
        group.append(photo)
        if len(group) == AHEAD or sum(getattr(x, "nbytes", 0) for _, x in group) >= AHEAD_BYTES:
            yield group
            group = []
    if group:
        yield group


def check_tile(tile: int | None) -> int | None:
    if tile is not None and not (isinstance(tile, int | np.integer) and tile >= SMALLEST_TILE):
        raise CrispsegError(
            f"tile must be a whole number of pixels from {SMALLEST_TILE}, not {tile}"
        )
    return tile and int(tile)
