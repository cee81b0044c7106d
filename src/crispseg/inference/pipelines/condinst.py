"""CondInst: FCOS's boxes, each with the weights of its own mask head."""

import math
from collections.abc import Iterator, Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from crispseg.inference.pipelines.trained import Found, Frame, Graphs, TrainedPipeline, candidates
from crispseg.inference.resampling import Positions, aligned, half, identity, read_grid, read_rows
from crispseg.inference.rois import Floats, best, suppress
from crispseg.inference.runtimes.graph import Finish
from crispseg.model_folder import Trained
from crispseg.options import CondInstOptions
from crispseg.structures import Mask

LOWEST = math.sqrt(0.05)
"""The paper keeps class × centre-ness above 0.05, and a score is the root of that."""
A_LEVEL = 1000
AT_ONCE = 32
_ABOVE_ZERO = 1e-30


def select(
    scores: Floats,
    boxes: Floats,
    strides: Floats,
    conf: float,
    wanted: Sequence[int],
    options: CondInstOptions,
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """The locations and labels of FCOS's detections, best first."""
    rows, labels = candidates(scores, conf, wanted)
    found, top = scores[rows, labels], np.zeros(len(rows), bool)
    for stride in np.unique(strides[rows]):
        level = np.flatnonzero(strides[rows] == stride)
        top[level[best(found[level], max(A_LEVEL, 10 * options.max_objects))]] = True
    rows, labels = rows[top], labels[top]
    kept = suppress(boxes[rows], found[top], labels, options.nms_iou)[: options.max_objects]
    return rows[kept], labels[kept]


class CondInst(TrainedPipeline):
    def __init__(self, settings: Trained, graphs: Graphs) -> None:
        super().__init__(settings, graphs)
        self.branch, self._head = map(graphs, ("branch", "masks"))

    def find(self, frame: Frame, conf: float, wanted: Sequence[int]) -> Found:
        scores, boxes, theta, points, strides, *maps = self.image(frame.pixels)
        boxes = frame.clipped(boxes)
        rows, labels = select(scores, boxes, strides, max(conf, LOWEST), wanted, self.options)
        objects = theta[rows], points[rows], strides[rows]
        masks = list(self.masks(frame, *self.branch(*maps), *objects)) if len(rows) else []
        return frame.on_photo(boxes[rows]), scores[rows, labels], labels, masks

    def masks(self, frame: Frame, features: Floats, *objects: Floats) -> Iterator[Mask]:
        """From F_mask and each object's θ, location and stride, to its mask on the photo."""
        sides = zip(features.shape[2:], frame.size, frame.photo.size, strict=True)
        down, across = (Axis(self.options.upsampling, *side) for side in sides)
        for first in range(0, len(objects[0]), AT_ONCE):
            columns = (column[first : first + AT_ONCE] for column in objects)
            for logits in self._head.map(*columns, shared=(features,))[0]:
                yield enlarge(logits, down, across, self._head.finish)


class Axis:
    """Where each output of one axis's three resizes reads its input.

    Logits are upsampled, their probabilities go to the frame, and those go to the photo.
    """

    def __init__(self, upsampling: int, cells: int, unpadded: int, photo: int) -> None:
        to_frame = aligned(cells * upsampling, 8 // upsampling)[:unpadded]
        self._resizes = aligned(cells, upsampling), to_frame, half(unpadded, photo)
        self._cells, self.length = (self._resizes[2].clip(0, unpadded - 1) - 4) / 8, photo

    def around(self, first: int, count: int) -> tuple[int, list[Positions]]:
        """The first pixel that a range of cells can reach, and the resizes cut to all such."""
        start, stop = np.searchsorted(self._cells, (first - 2, first + count + 1)).tolist()
        fine, frame, photo = self._resizes
        photo = photo[start:stop]
        if not len(photo):
            return 0, []
        frame = frame[(in_frame := max(int(photo[0]), 0)) : int(photo[-1]) + 2]
        fine = fine[(in_fine := max(int(frame[0]), 0)) : int(frame[-1]) + 2]
        return start, [fine, frame - in_fine, photo - in_frame]


def enlarge(logits: Floats, down: Axis, across: Axis, finish: Finish | None = None) -> Mask:
    """Upsample, take σ, resize to the photo and threshold, only near the positive logits."""
    x, y, width, height = cv2.boundingRect((logits > 0).view(np.uint8))
    (top, rows), (left, columns) = down.around(y, height), across.around(x, width)
    inside = np.zeros((0, 0), bool)
    if rows and columns:
        # σ(z) − ½ is tanh(z/2) / 2, and a resize's weights sum to one.
        crop = np.tanh(read_grid(logits, rows[0], columns[0]) / 2)
        if finish:
            inside = finish(_last_two(rows), crop, _last_two(columns), _ABOVE_ZERO)
        else:
            inside = read_grid(read_grid(crop, rows[1], columns[1]), rows[2], columns[2]) > 0
    return Mask.from_crop(inside, top, left, (down.length, across.length))


def _last_two(resizes: list[Positions]) -> Floats:
    """One matrix for the resizes to the frame and to the photo."""
    return read_rows(read_rows(identity(len(resizes[0])), resizes[1]), resizes[2])
