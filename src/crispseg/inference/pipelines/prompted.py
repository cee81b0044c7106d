"""The bundled models: a detector → the prompted mask head → boundary refinement."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from crispseg.datasets.shapes import Id
from crispseg.inference.boundary import refine
from crispseg.inference.detectors import Detections, Detector
from crispseg.inference.prompts import coarse_masks, input_size
from crispseg.inference.pyramid import Pyramid
from crispseg.inference.runtimes.graph import Graph
from crispseg.inference.seams import predict_in_tiles
from crispseg.inference.suppression import apply_mask_nms
from crispseg.model_folder import Settings
from crispseg.structures import Instances
from crispseg.structures.coco_classes import COCO_CLASSES
from crispseg.structures.names import name_key

CROWD_TILE_FRACTIONS = (0.4, 0.58)
"""The tile size for an image on which the detector collapses, then for a tile that saturates it.

Each is a fraction of the square root of the area.
"""
MIN_CROWD_TILE = 64
NESTED_SCORE_FACTOR = 0.5
"""COCO has real objects within others of their class, so dropping nested masks lowers AP.

This factor still puts each of them under the default threshold.
"""


class Prompted:
    def __init__(self, settings: Settings, detector: Detector, refiner: Graph, size: int) -> None:
        self.classes, self.conf, self.size = detector.classes, detector.conf, size
        self.detector, self._settings, self._refiner = detector, settings, refiner
        coco = {name_key(x): (hint, id) for hint, (id, x) in enumerate(COCO_CLASSES.items(), 1)}
        keys = [name_key(name) for name in self.classes]  # RT-DETR and D-FINE use VOC's spellings.
        self._hints = np.array([coco.get(key, (0,))[0] for key in keys], np.int64)
        # COCO's own ids if all classes are COCO's, else counted from 1.
        self.category_ids: tuple[Id, ...] = tuple(
            coco[key][1] if self._hints.all() else number for number, key in enumerate(keys, 1)
        )

    def look_ahead(self, photos: Sequence[Pyramid]) -> None:
        inputs = [photo.resized(input_size(photo.size, self.size))[None] for photo in photos]
        self.detector.graph.look_ahead(inputs)

    def __call__(self, photo: Pyramid, conf: float, wanted: Sequence[int]) -> Instances:
        return self._segment_crowd(photo, conf, wanted, CROWD_TILE_FRACTIONS)

    def _segment_crowd(
        self, image: Pyramid, conf: float, class_indices: Sequence[int], fractions: Sequence[float]
    ) -> Instances:
        """Segment the image, and also its tiles if it is too crowded for the detector."""
        whole, detections = self._segment(image, conf, class_indices)
        is_tile = len(fractions) < len(CROWD_TILE_FRACTIONS)
        needs_tiles = detections.is_saturated if is_tile else detections.is_collapsed
        tile = round(fractions[0] * math.sqrt(math.prod(image.size))) if fractions else 0
        if not needs_tiles or tile < MIN_CROWD_TILE:
            return whole

        def segment_tile(pixels: NDArray[np.uint8]) -> Instances:
            return self._segment_crowd(Pyramid(pixels), conf, class_indices, fractions[1:])

        return predict_in_tiles(segment_tile, image[0], tile, whole)

    def _segment(
        self, photo: Pyramid, conf: float, wanted: Sequence[int]
    ) -> tuple[Instances, Detections]:
        """Return the objects of one pass, and the detections behind them."""
        size = input_size(photo.size, self.size)
        found = self.detector(photo, size, conf)
        boxes, photo = found.boxes.clip(0, 1), found.photo
        rows = np.flatnonzero(np.isin(found.labels, wanted) & (boxes[:, 2:] > boxes[:, :2]).all(1))
        hints, style = self._hints[found.labels[rows]], self._settings.style
        patches, quality = coarse_masks(
            self.detector.head, found.maps, photo, size, boxes[rows], hints, style
        )
        scores = found.scores[rows] * quality**self._settings.quality_power
        ranked = np.argsort(-scores, kind="stable")[: np.count_nonzero(scores >= conf)]
        objects = Instances(
            boxes=boxes[rows[ranked]] * np.array(photo.size[::-1] * 2, np.float32),
            scores=scores[ranked],
            labels=found.labels[rows[ranked]],
            masks=tuple(refine([patches[row] for row in ranked], photo, self._refiner)),
            classes=self.classes,
            size=photo.size,
            reached_detection_limit=found.is_saturated or found.is_truncated,
        )
        objects = apply_mask_nms(objects, NESTED_SCORE_FACTOR, conf)
        return objects[np.argsort(-objects.scores, kind="stable")], found
