"""The one-stage detector of the COCO recipe's `base` and `nano` models."""

import numpy as np
from numpy.typing import NDArray

from crispseg.inference.detectors import Detections
from crispseg.inference.pyramid import Pyramid
from crispseg.inference.rois import best, suppress
from crispseg.inference.runtimes import Runtime
from crispseg.model_folder import ModelFolder
from crispseg.structures.coco_classes import COCO_CLASSES

MAX_CANDIDATE_COUNT, MAX_DETECTION_COUNT = 5000, 300
"""The limits before and after NMS. An object gives about ten candidates."""
NMS_IOU = 0.65


def select_detections(
    scores: NDArray[np.float32], boxes: NDArray[np.float32], conf: float
) -> tuple[NDArray[np.intp], NDArray[np.intp], bool]:
    """Apply `conf`, top-k and class-wise NMS to (L, K) scores and (L, 4) xyxy boxes in pixels.

    Return the locations and labels, best first, and whether a limit dropped any.
    """
    flat_scores = scores.ravel()
    passing = np.flatnonzero(flat_scores >= conf)
    candidates = passing[best(flat_scores[passing], MAX_CANDIDATE_COUNT)]
    locations, labels = np.divmod(candidates, scores.shape[1])
    kept = suppress(boxes[locations], flat_scores[candidates], labels, NMS_IOU)
    is_truncated = len(passing) > MAX_CANDIDATE_COUNT or len(kept) > MAX_DETECTION_COUNT
    kept = kept[:MAX_DETECTION_COUNT]
    return locations[kept], labels[kept], is_truncated


class BundledDetector:
    def __init__(self, directory: ModelFolder, runtime: Runtime) -> None:
        self.classes, self.conf = tuple(COCO_CLASSES.values()), directory.settings.conf
        name = directory.settings.detector
        self.graph = runtime.load(directory, name)
        self.head = runtime.load(directory, f"{name}-head")

    def __call__(self, photo: Pyramid, size: tuple[int, int], conf: float) -> Detections:
        scores, boxes, *feature_maps = self.graph(photo.resized(size)[None])
        # Mask quality only lowers a score, so a box under `conf` never needs the mask head.
        locations, labels, is_truncated = select_detections(scores, boxes, conf)
        return Detections(
            boxes[locations] / np.array(size[::-1] * 2, np.float32),
            scores[locations, labels],
            labels,
            feature_maps,
            photo,
            is_truncated=is_truncated,
        )
