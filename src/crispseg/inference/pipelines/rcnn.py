"""Mask R-CNN and the two models built on it: proposals, then boxes, then a mask in each box."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from crispseg.inference.crf import Crf
from crispseg.inference.pipelines.trained import Found, Frame, Graphs, TrainedPipeline, candidates
from crispseg.inference.rois import (
    Floats,
    best,
    paste,
    pyramid_align,
    roi_align,
    snapped,
    stretches,
    suppress,
)
from crispseg.model_folder import Trained
from crispseg.structures import Mask

LOWEST = 0.05
AT_ONCE, ROIS_AT_ONCE = 16, 250
SEMANTIC_MARGIN = 6
"""In cells: four convolutions reach four, and RoIAlign reads two more."""
Labels = NDArray[np.int64]


class MaskRcnn(TrainedPipeline):
    def __init__(self, settings: Trained, graphs: Graphs) -> None:
        super().__init__(settings, graphs)
        self._boxes, self._head = map(graphs, ("boxes", "masks"))
        self._exact = self.options.geometry == "aligned"

    def propose(self, frame: Frame) -> tuple[Floats, list[Floats]]:
        """The RPN's (R, 4) boxes, and P2 to P5 as (H, W, C)."""
        outputs, most = self.image(frame.pixels), self.options.proposals
        tops = [best(logits, most) for logits in outputs[:5]]
        logits = np.concatenate([level[top] for level, top in zip(outputs, tops, strict=False)])
        boxes = np.concatenate([level[top] for level, top in zip(outputs[5:], tops, strict=False)])
        boxes, levels = frame.clipped(boxes), np.repeat(range(5), [len(top) for top in tops])
        return boxes[suppress(boxes, logits, levels, 0.7)[:most]], [x[0] for x in outputs[10:]]

    def detect(
        self, frame: Frame, conf: float, wanted: Sequence[int]
    ) -> tuple[Floats, Floats, Labels, list[Floats]]:
        """Boxes, scores and labels, best first, and the maps that they came from."""
        proposals, maps = self.propose(frame)
        if not len(proposals):
            return proposals, np.zeros(0, np.float32), np.zeros(0, np.int64), maps
        parts = [proposals[some] for some in _batches(len(proposals), ROIS_AT_ONCE)]
        with ThreadPoolExecutor(2) as pool:  # Or all cores but one would wait for RoIAlign.
            crops = pool.map(lambda part: pyramid_align(maps, part, 7, self._exact), parts)
            outputs = list(map(self._boxes.map, crops, parts, strict=True))
        scores, boxes = map(np.concatenate, zip(*outputs, strict=True))
        rows, labels = candidates(scores, max(conf, LOWEST), wanted)
        boxes, scores = frame.clipped(boxes[rows, labels]), scores[rows, labels]
        kept = suppress(boxes, scores, labels, self.options.nms_iou)[: self.options.max_objects]
        return boxes[kept], scores[kept], labels[kept], maps

    def find(self, frame: Frame, conf: float, wanted: Sequence[int]) -> Found:
        boxes, scores, labels, maps = self.detect(frame, conf, wanted)
        return frame.on_photo(boxes), scores, labels, self.masks(frame, maps, boxes, labels)

    def masks(self, frame: Frame, maps: list[Floats], boxes: Floats, labels: Labels) -> list[Mask]:
        return [self._decide(frame, *grid) for grid in self.placed(frame, maps, boxes, labels)]

    def placed(
        self, frame: Frame, maps: list[Floats], boxes: Floats, labels: Labels
    ) -> Iterator[tuple[Floats, list[float]]]:
        """Each object's grid of probabilities, and the box that it covers on the photo."""
        for grid, box in zip(self._grids(maps, boxes, labels), frame.on_photo(boxes), strict=True):
            place = box if self._exact else snapped(box[None], len(grid))[0]
            yield grid, place.tolist()

    def _grids(self, maps: list[Floats], boxes: Floats, labels: Labels) -> Iterator[Floats]:
        for some in _batches(len(boxes)):
            crops = pyramid_align(maps, boxes[some], 14, self._exact)
            yield from self._head.map(crops, labels[some])[0]

    def _decide(self, frame: Frame, grid: Floats, box: list[float]) -> Mask:
        size = frame.photo.size
        if finish := self._head.finish:
            rows, columns, top, left = stretches(grid.shape, box, size)
            return Mask.from_crop(finish(rows, grid, columns, 0.5), top, left, size)
        probabilities, top, left = paste(grid, box, size)
        return Mask.from_crop(probabilities >= 0.5, top, left, size)


class MaskRcnnCrf(MaskRcnn):
    def _decide(self, frame: Frame, grid: Floats, box: list[float]) -> Mask:
        if not self.options.crf_omega:
            return super()._decide(frame, grid, box)
        probabilities, top, left = paste(grid, box, frame.photo.size)
        height, width = probabilities.shape
        pixels = frame.photo[0][top : top + height, left : left + width]
        inside = Crf.of(self.options).mask(to_logits(probabilities), pixels)
        return Mask.from_crop(inside, top, left, frame.photo.size)


class RefineMask(MaskRcnn):
    def __init__(self, settings: Trained, graphs: Graphs) -> None:
        super().__init__(settings, graphs)
        self._semantic = graphs("semantic")

    def _grids(self, maps: list[Floats], boxes: Floats, labels: Labels) -> Iterator[Floats]:
        if not len(boxes):
            return
        # The semantic head is most of the work, and only the part under the objects is read.
        left, top = (boxes[:, :2].min(0) / 4 - SEMANTIC_MARGIN).clip(min=0).astype(int)
        right, bottom = np.ceil(boxes[:, 2:].max(0) / 4 + SEMANTIC_MARGIN).astype(int)
        details = self._semantic(np.ascontiguousarray(maps[0][None, top:bottom, left:right]))
        cells = boxes / 4 - np.array([left, top] * 2, np.float32)
        for some in _batches(len(boxes)):
            crops = pyramid_align(maps, boxes[some], 14, self._exact)
            fine = [roi_align(x[0], cells[some], 14 << stage) for stage, x in enumerate(details)]
            yield from self._head.map(crops, labels[some], *map(np.asarray, fine))[0]


def to_logits(probabilities: Floats) -> Floats:
    probabilities = probabilities.clip(1e-6, 1 - 1e-6)
    return np.log(probabilities / (1 - probabilities))


def _batches(count: int, size: int = AT_ONCE) -> Iterator[slice]:
    return (slice(first, first + size) for first in range(0, count, size))
