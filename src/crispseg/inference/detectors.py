"""The first step of prediction: boxes, classes, and the feature maps for the mask head."""

import os
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import numpy as np
from numpy.typing import NDArray

from crispseg.detector_config import ConversionError
from crispseg.extras import needing_packages
from crispseg.inference.compiled_detector import (
    CompiledDetector,
    is_convertible,
    load_compiled_detector,
    open_exported_detector,
)
from crispseg.inference.deblurring import deblurred
from crispseg.inference.pyramid import Pyramid
from crispseg.inference.runtimes import Runtime
from crispseg.inference.runtimes.graph import Graph
from crispseg.model_folder import ModelFolder
from crispseg.progress import console
from crispseg.structures.coco_classes import COCO_CLASSES

if TYPE_CHECKING:
    from crispseg.models.detectors.pretrained import PretrainedDetector

CONFIDENT_SCORE = 0.9
MIN_UNRESOLVED_COUNT = 14
"""DETR misses objects if a class's expected count exceeds all confident queries by this much."""
MIN_COLLAPSED_COUNT, CONFIDENT_WEIGHT = 34, 6
"""It has collapsed if all classes' expected count is this large, less this per confident query."""
CAPACITY, MIN_CONFIDENT_AT_CAPACITY = 22, 12
"""DETR starts to miss objects at this expected count of a class, with this many confident."""


@dataclass(frozen=True)
class Detections:
    boxes: NDArray[np.float32]
    """(K, 4) xyxy, as shares of the photo's width and height."""
    scores: NDArray[np.float32]
    labels: NDArray[np.int64]
    maps: list[NDArray[np.float32]]
    """The neck's (1, C, H, W) maps, which hold until the detector's next call."""
    photo: Pyramid
    """The pixels in which to outline them."""
    is_saturated: bool = False
    """Whether the image has more objects than the detector can tell apart."""
    is_truncated: bool = False
    """Whether every detection that the detector can output passed the threshold."""
    is_collapsed: bool = False
    """Whether the detector is so saturated that it misses nearly all objects, and needs tiles."""


class Detector(Protocol):
    classes: tuple[str, ...]
    conf: float
    """The default threshold."""
    graph: Graph
    """From the photo to the maps."""
    head: Graph
    """The mask head that was trained on this detector's maps."""

    def __call__(self, photo: Pyramid, size: tuple[int, int], conf: float) -> Detections:
        """Find the objects that score at least `conf`, with maps of the photo at `size`."""


def is_detr_saturated(scores: NDArray[np.float32]) -> bool:
    """Whether DETR's (queries, classes) probabilities indicate a crowd.

    DETR resolves about 25 objects of one class. Beyond that it spreads its probability over all
    queries: the expected count of the class stays high, but few queries remain confident.
    """
    expected_counts, confident_counts = scores.sum(0), (scores > CONFIDENT_SCORE).sum(0)
    is_unresolved = expected_counts - confident_counts.sum() >= MIN_UNRESOLVED_COUNT
    is_full = (expected_counts >= CAPACITY) & (confident_counts >= MIN_CONFIDENT_AT_CAPACITY)
    return bool((is_unresolved | is_full).any())


def is_detr_collapsed(scores: NDArray[np.float32]) -> bool:
    """Whether a crowd has left DETR with hardly any confident query.

    A tenth of COCO's images saturate it with distant objects, too many to pay for tiles on each.
    """
    excess = scores.sum() - CONFIDENT_WEIGHT * (scores > CONFIDENT_SCORE).sum()
    return bool(excess >= MIN_COLLAPSED_COUNT) and is_detr_saturated(scores)


class SharedDetr:
    """DETR, whose own features also serve the mask head.

    With `deblur`, a blurred photo is filtered, and goes to a copy that is adapted to such photos.
    """

    def __init__(self, folder: ModelFolder, runtime: Runtime, deblur: bool) -> None:
        self.classes, self.conf = tuple(COCO_CLASSES.values()), folder.settings.conf
        self.graph, self.head = runtime.load(folder, "detr"), runtime.load(folder, "detr-head")
        self._deblurrer = runtime.load(folder, "deblurrer") if deblur else None
        # Many users have no blurred photo, and need not wait for it or hold it in memory.
        self._adapted = cache(partial(runtime.load, folder, "detr-adapted"))

    def __call__(self, photo: Pyramid, size: tuple[int, int], conf: float) -> Detections:
        graph = self.graph
        if self._deblurrer and (restored := deblurred(photo, size, self._deblurrer)):
            graph, photo = self._adapted(), restored
        scores, boxes, *maps = graph(photo.resized(size)[None])
        scores = scores[:, list(COCO_CLASSES)]
        kept = scores.max(1) >= conf
        return Detections(
            boxes[kept],
            scores[kept].max(1),
            scores[kept].argmax(1),
            maps,
            photo,
            is_saturated=is_detr_saturated(scores),
            is_truncated=bool(kept.all()),
            is_collapsed=is_detr_collapsed(scores),
        )


def fetch_detector(detector: str | os.PathLike[str]) -> Path:
    """Return the directory of a transformers checkpoint. A path object is never a repository id."""
    from crispseg.hub import fetch

    name = detector if isinstance(detector, str) else os.path.abspath(detector)  # noqa: PTH100
    return fetch(name, "preprocessor_config.json")


def _load_detector(
    source: str | os.PathLike[str], runtime: Runtime
) -> CompiledDetector | PretrainedDetector:
    """Load a transformers detector: in OpenVINO if it is convertible, and otherwise in PyTorch."""
    with needing_packages("--detector"):
        directory, name = fetch_detector(source), os.fspath(source)
        if not runtime.pytorch and is_convertible(directory):
            try:
                return load_compiled_detector(directory, name)
            except ConversionError as error:
                console.print(f"warning: {name} cannot be compiled, so it runs in PyTorch: {error}")
        from crispseg.models.detectors.pretrained import PretrainedDetector

    return PretrainedDetector(directory, name, runtime.device)


class OtherDetector:
    """A detector from transformers, with MobileNet's features for the mask head."""

    conf = 0.4
    """transformers' own default of 0.5, times a typical mask's quality."""

    def __init__(
        self, source: str | os.PathLike[str] | None, folder: ModelFolder, runtime: Runtime
    ) -> None:
        """With no `source`, `folder` is an export that contains the detector."""
        self._detector = (
            open_exported_detector(folder, runtime)
            if source is None
            else _load_detector(source, runtime)
        )
        # COCO checkpoints fill the gaps between category ids with this name.
        names = {key: name for key, name in sorted(self._detector.names.items()) if name != "N/A"}
        self.classes = tuple(dict.fromkeys(names.values()))
        self._labels = {key: self.classes.index(name) for key, name in names.items()}
        self.graph = runtime.load(folder, "mobilenet")
        self.head = runtime.load(folder, "mobilenet-head")

    def __call__(self, photo: Pyramid, size: tuple[int, int], conf: float) -> Detections:
        # Detectors shrink a photo to at most 1,333 pixels, far more slowly than the pyramid does.
        pixels = photo[photo.level_for(max(photo.size), 2 * 1333)]
        boxes, scores, keys = self._detector(pixels, 0)  # All of them, to see if the cap is hit.
        labels = np.array([self._labels.get(key, -1) for key in keys.tolist()], np.int64)
        kept, is_truncated = (
            (labels >= 0) & (scores > conf),
            bool(len(scores) and scores.min() > conf),
        )
        maps = self.graph(photo.resized(size)[None])
        return Detections(
            boxes[kept], scores[kept], labels[kept], maps, photo, is_truncated=is_truncated
        )
