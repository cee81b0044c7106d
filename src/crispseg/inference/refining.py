"""From anyone's boxes or rough masks to crisp masks, with no detector."""

import os
import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from crispseg.inference.boundary import sharpen
from crispseg.inference.coverage import Coverage
from crispseg.inference.crf import Crf
from crispseg.inference.finding import find_folder
from crispseg.inference.given import Masks, given_objects, kept_source
from crispseg.inference.patch import Grid, Patch
from crispseg.inference.pyramid import Pyramid
from crispseg.inference.runtimes import Runtime
from crispseg.inference.views import View, Viewer
from crispseg.media import ImageSource, validate_channels
from crispseg.media.alignment import read_aligned_image
from crispseg.model_folder import SHIPPED, ModelFolder
from crispseg.progress import console
from crispseg.structures import Instances, Mask
from crispseg.structures.windows import WINDOW_SIDE

BOX_VIEWS = (View(640, mirrored=True), View(640))
BOX_GAIN = 1.6
"""Mean logits are flatter than one view's, and the refiner strays where logits are flat."""
MASK_VIEWS = (View(544),)
TRUST, DISPUTE = 1.5, (0.1, 0.25)
"""The logits added for a given mask, which fade as this share of its outline is disputed."""
SETTLED = 0.2
"""A mask is already right if refining moves its outline by fewer pixels than this, on average."""
CRF = Crf(omega=0.01, window=7, pooling=1, start="tanh")
AT_ONCE = 256
"""The most objects whose windows are held together."""


class MaskRefiner:
    """Get one from `load_refiner`. Each network loads when first needed. Threads may share it."""

    def __init__(self, folder: ModelFolder, runtime: Runtime) -> None:
        style = folder.settings.refine_style
        self._style = folder.settings.style if style is None else style
        self._lock = threading.Lock()
        self.precision = runtime.precision
        self._graph = cache(partial(runtime.load, folder))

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
        """See `Model.refine`."""
        channels = validate_channels(channels)
        if isinstance(objects, Instances):
            pixels = objects.read_pixels(source, channels)
        else:
            pixels = read_aligned_image(source, channels=channels)
        given = given_objects((pixels.shape[0], pixels.shape[1]), objects, boxes, masks)
        photo, refined = Pyramid(pixels), list(given.masks)
        inside = given.boxes.clip(0, given.size[::-1] * 2)
        has_mask, has_box = given.areas > 0, (inside[:, 2:] > inside[:, :2]).all(1)
        with self._lock:  # Each graph reuses its buffers.
            for rows in _batches(has_box & ~has_mask):
                for row, mask in zip(rows, self._from_boxes(photo, inside[rows], crf), strict=True):
                    refined[row] = mask
            for rows in _batches(has_mask):
                rough = [given.masks[row] for row in rows]
                for row, mask in zip(rows, self._from_masks(photo, rough, crf), strict=True):
                    refined[row] = mask
        found = replace(given, masks=tuple(refined), source=kept_source(source, pixels, channels))
        if objects is None and boxes is None:
            return replace(found, boxes=np.array([mask.box for mask in refined], np.float32))
        return found

    def _patches(
        self, photo: Pyramid, boxes: NDArray, views: Sequence[View], style: float
    ) -> list[Patch]:
        viewer = Viewer(self._graph("mobilenet"), self._graph("mobilenet-head"))
        return viewer(photo, boxes, views, style)

    def _from_boxes(self, photo: Pyramid, boxes: NDArray, crf: bool) -> Iterator[Mask]:
        patches = self._patches(photo, boxes, BOX_VIEWS, self._style)
        patches = [Patch(BOX_GAIN * patch.logits, patch.box) for patch in patches]
        for box, grid in zip(boxes, sharpen(patches, photo, self._graph("refiner")), strict=True):
            yield _within(_mask(grid, photo, crf), box)

    def _from_masks(self, photo: Pyramid, masks: list[Mask], crf: bool) -> Iterator[Mask]:
        boxes = np.array([mask.box for mask in masks], np.float32)
        patches = self._patches(photo, boxes, MASK_VIEWS, style=0)
        pixels = np.stack([photo.window(patch.box, WINDOW_SIDE) for patch in patches])
        logits = np.stack([patch.logits for patch in patches])
        pairs = zip(masks, patches, strict=True)
        covered = np.stack([Coverage(mask).read(patch.box, patch.shape) for mask, patch in pairs])
        logits += self._graph("mask-prompt").map(pixels, logits, covered)[0]
        logits += _benefit_of_the_doubt(logits, covered)
        patches = [Patch(own, patch.box) for own, patch in zip(logits, patches, strict=True)]
        grids = sharpen(patches, photo, self._graph("guided-refiner"), masks)
        for given, grid in zip(masks, grids, strict=True):
            mask = _mask(grid, photo, crf)
            yield mask if mask.area and not _was_right(given, mask) else given


def _batches(chosen: NDArray[np.bool_]) -> list[NDArray]:
    rows = np.flatnonzero(chosen)
    return [rows[start : start + AT_ONCE] for start in range(0, len(rows), AT_ONCE)]


def _benefit_of_the_doubt(logits: NDArray, covered: NDArray[np.uint8]) -> NDArray:
    """A mask whose outline the network mostly confirms is likelier right on the rest too."""
    signs = covered / np.float32(127.5) - 1
    edges = np.abs(np.diff(signs, axis=1))[:, :, 1:] + np.abs(np.diff(signs, axis=2))[:, 1:] + 1e-9
    disputed = np.abs(np.tanh(logits / 2) - signs)[:, 1:, 1:] / 2
    shares = np.average(disputed, (1, 2), edges, keepdims=True)
    trust = np.interp(shares, DISPUTE, (TRUST, 0)) * signs
    for own, inside in zip(trust, (signs > 0).view(np.uint8), strict=True):
        rings, _ = cv2.findContours(inside, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
        own[cv2.fillPoly(0 * inside, rings, (1,)) > inside] = 0  # Even good masks have false holes.
    return trust


def _mask(grid: Grid, photo: Pyramid, crf: bool) -> Mask:
    if not crf:
        return grid.to_mask(photo.size)
    left, top, right, bottom = extent = grid.extent(1, photo.size)
    crop = CRF.mask(grid.read(1, *extent), photo[0][top:bottom, left:right])
    return Mask.from_crop(crop, top, left, photo.size)


def _within(mask: Mask, box: NDArray) -> Mask:
    """The mask's pixels inside `box`. If there are none, all the box's: no object is lost."""
    height, width = mask.size
    left, top = min(round(box[0]), width - 1), min(round(box[1]), height - 1)
    right, bottom = max(round(box[2]), left + 1), max(round(box[3]), top + 1)
    y, x = max(top - mask.top, 0), max(left - mask.left, 0)
    crop = mask.crop[y : max(bottom - mask.top, 0), x : max(right - mask.left, 0)]
    if not crop.any():
        return Mask(np.ones((bottom - top, right - left), bool), top, left, mask.size)
    return Mask.from_crop(crop, mask.top + y, mask.left + x, mask.size)


def _was_right(before: Mask, after: Mask) -> bool:
    """Whether refining hardly moved the outline, and took away no hole or island."""
    old, new = (
        cv2.findContours(mask.crop.view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)[0]
        for mask in (before, after)
    )
    iou = before.iou(after)
    changed = (before.area + after.area) * (1 - iou) / (1 + iou)
    return len(new) >= len(old) and changed < SETTLED * sum(map(len, old))


def load_refiner(
    model: str | os.PathLike[str] | None = None,
    *,
    device: str | None = None,
    precision: str | None = None,
) -> MaskRefiner:
    """Return what `Model.refine` uses, without loading or downloading a detector.

    The options are those of `crispseg.load`. A model with no mask prompt of its own, such as one
    from `train`, refines with the shipped weights.
    """
    folder = find_folder(model)
    if not (
        isinstance(folder, ModelFolder)
        and (folder.export or folder.weights("mask-prompt").exists())
    ):
        console.print(f"{model} has no mask prompt of its own, so the shipped one is used.")
        folder = ModelFolder.open(SHIPPED)
    return MaskRefiner(folder, Runtime.for_folder(folder, device, precision))
