"""`crisp`: a detector proposes boxes, a judge rates them, and the default model outlines them."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from crispseg.inference.boundary import refine
from crispseg.inference.deblurring import deblurred
from crispseg.inference.patch import Patch
from crispseg.inference.pipelines.trained import (
    Found,
    Frame,
    Graphs,
    TrainedPipeline,
    candidates,
    scaled,
)
from crispseg.inference.prompts import coarse_masks
from crispseg.inference.pyramid import Pyramid
from crispseg.inference.rois import Floats, best, suppress
from crispseg.model_folder import Trained
from crispseg.structures.windows import JUDGE_SIDE

STYLE = 0.5
"""Fine-tuning makes this style of outline the user's own."""
LOWEST, LOWEST_JUDGED = 0.04, 0.005
"""Of a box's best score: to be judged, and then to be outlined."""
SAME_BOX = 0.8
"""Boxes with a higher IoU are one, whatever their classes."""
CLASSES_A_BOX = 3
MISFIT = 0.06
"""A box is outlined again if its mask's is off by more than this share of a side."""


def judged_pixels(photo: Pyramid, boxes: Floats) -> NDArray[np.uint8]:
    """What the judge sees of each of the photo's (M, 4) boxes."""
    reach = 0.15 * (boxes[:, 2:] - boxes[:, :2]) + 2
    windows = (boxes + np.hstack([-reach, reach])).tolist()
    return np.stack([photo.window(window, JUDGE_SIDE) for window in windows])


def _promising(scores: Floats, sure: float, spare: int) -> NDArray[np.intp]:
    """Every `sure` row, and as many others and `spare`. Each costs time, and most are wrong."""
    return best(scores, 2 * int((scores >= sure).sum()) + spare)


class Crisp(TrainedPipeline):
    def __init__(self, settings: Trained, graphs: Graphs) -> None:
        super().__init__(settings, graphs)
        self._head, self._refiner = map(graphs, ("head", "refiner"))
        self._judge = graphs("judge") if self.options.judge else None
        self._deblurrer = graphs("deblurrer") if self.options.deblur else None

    def restored(self, photo: Pyramid) -> Pyramid:
        size = scaled(photo.size, self.options.scale_for(photo.size))
        return (self._deblurrer and deblurred(photo, size, self._deblurrer)) or photo

    def propose(self, frame: Frame, lowest: float) -> tuple[Floats, Floats, list[Floats]]:
        """The detector's (M, 4) boxes on the photo and (M, K) scores, best first, and the maps."""
        scores, boxes, *maps = self.image(frame.pixels)
        top, boxes = scores.max(1), frame.on_photo(frame.clipped(boxes))
        rows = _promising(top, 0.15, 1000)
        rows = rows[top[rows] >= lowest]
        rows = rows[suppress(boxes[rows], top[rows], scores[rows].argmax(1), self.options.nms_iou)]
        rows = rows[suppress(boxes[rows], top[rows], np.zeros_like(rows), SAME_BOX)]
        rows = rows[_promising(top[rows], 0.4, 60)]
        return boxes[rows], scores[rows], maps

    def find(self, frame: Frame, conf: float, wanted: Sequence[int]) -> Found:
        # An object's score is the cube root of these, times a quality of at most 1.
        boxes, joint, maps = self.propose(frame, max(conf**3, LOWEST))
        if self._judge and len(boxes):
            step = 256  # So that a crowded photo's windows are never all in memory.
            for start in range(0, len(boxes), step):
                pixels = judged_pixels(frame.photo, boxes[start : start + step])
                joint[start : start + step] *= self._judge.map(pixels)[0][:, 1:]
        places = _promising(top := joint.max(1), 0.2, 16)
        places = places[top[places] >= LOWEST_JUDGED]
        boxes, joint = boxes[places], joint[places]
        ranks = np.argsort(np.argsort(-joint, 1, kind="stable"), 1)
        rows, labels = candidates(np.where(ranks < CLASSES_A_BOX, joint, -1), conf**3, wanted)
        kept = suppress(boxes[rows], joint[rows, labels], labels, self.options.nms_iou)
        rows, labels = rows[kept], labels[kept]

        places, place = np.unique(rows, return_inverse=True)  # Classes at one place share a mask.
        patches, quality = self._outline(frame, maps, boxes[places])
        scores = np.cbrt(joint[rows, labels]) * quality[place] ** self.options.quality_power
        ranked = best(scores, min(int((scores >= conf).sum()), self.options.max_objects))
        places, place = np.unique(place[ranked], return_inverse=True)
        refined = refine([patches[row] for row in places], frame.photo, self._refiner)
        masks = [refined[row] for row in place]
        # A mask's box is much closer to the truth than the box that prompted it.
        tight: Floats = np.array([mask.box for mask in masks], np.float32).reshape(-1, 4)
        return tight, scores[ranked], labels[ranked], masks

    def _outline(
        self, frame: Frame, maps: list[Floats], boxes: Floats
    ) -> tuple[list[Patch], Floats]:
        def prompted(prompts: Floats) -> tuple[list[Patch], Floats]:
            shares = np.divide(prompts, frame.photo.size[::-1] * 2, dtype=np.float32)
            hints = np.zeros(len(prompts), np.int64)
            return coarse_masks(self._head, maps, frame.photo, frame.size, shares, hints, STYLE)

        patches, quality = prompted(boxes)
        tight = np.array([patch.tight_box() for patch in patches], np.float32).reshape(-1, 4)
        tight = tight.clip(0, np.array(frame.photo.size[::-1] * 2, np.float32))
        sides = np.tile(tight[:, 2:] - tight[:, :2], 2)
        # A poor mask's box is no better a prompt than the first.
        again = (np.abs(tight - boxes) > MISFIT * sides).any(1) & (sides > 0).all(1)
        rows = np.flatnonzero(again & (quality > 0.5))
        for row, patch in zip(rows.tolist(), prompted(tight[rows])[0], strict=True):
            patches[row] = patch
        return patches, quality
