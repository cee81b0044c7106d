"""Fitting ConvCRF's five scalars to a frozen network's masks on photos that it has not seen."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from msgspec import structs
from numpy.typing import NDArray

from crispseg.datasets import Sample
from crispseg.inference.crf import Crf
from crispseg.inference.pipelines.rcnn import MaskRcnn, to_logits
from crispseg.inference.pyramid import Pyramid
from crispseg.inference.rois import paste
from crispseg.options import MaskRcnnCrfOptions
from crispseg.structures import Mask
from crispseg.training.losses.terms import entropy, mean

SIDE, A_MASK, MOST_TILES = 64, 6, 2048
STEPS, A_STEP = 120, 12
_POSITIVE = ("smooth_weight", "smooth_scale", "colour_weight", "colour_scale")


def outline_tiles(
    pipeline: MaskRcnn, sample: Sample, random: np.random.Generator
) -> Iterator[NDArray[np.float32]]:
    """(5, SIDE, SIDE) tiles on the outlines of right detections: RGB, logits and the truth."""
    photo = Pyramid(sample.pixels())
    frame = pipeline.frame(photo)
    boxes, _, labels, maps = pipeline.detect(frame, 0.3, range(len(pipeline.classes)))
    truth = [(o.label, o.mask()) for o in sample.objects if o.has_mask and not o.crowd]
    pasted = (paste(*grid, photo.size) for grid in pipeline.placed(frame, maps, boxes, labels))
    for label, (probabilities, top, left) in zip(labels, pasted, strict=True):
        inside = probabilities >= 0.5
        found = Mask.from_crop(inside, top, left, photo.size)
        true = max((mask for k, mask in truth if k == label), key=found.iou, default=None)
        outline = np.argwhere(inside[:, 1:] != inside[:, :-1])
        if true is None or found.iou(true) < 0.5 or not len(outline):
            continue
        height, width = inside.shape
        wanted = Mask.from_crop(true.crop, true.top - top, true.left - left, (height, width))
        pixels = photo[0][top : top + height, left : left + width].transpose(2, 0, 1)
        planes = [*pixels, to_logits(probabilities), wanted.to_array()]
        for point in random.choice(outline, A_MASK):
            y, x = np.minimum(point - SIDE // 2, (height - SIDE, width - SIDE)).clip(min=0)
            cut = np.array([plane[y : y + SIDE, x : x + SIDE] for plane in planes], np.float32)
            tile = np.zeros((5, SIDE, SIDE), np.float32)
            tile[4] = -1  # Beyond a small box there is no truth.
            tile[:, : cut.shape[1], : cut.shape[2]] = cut
            yield tile


def fit_crf(
    pipeline: MaskRcnn, options: MaskRcnnCrfOptions, held_out: Sequence[Sample], deadline: float
) -> MaskRcnnCrfOptions:
    """Return `options` with fitted scalars, or with ω = 0 if no object was found to fit them on."""
    random, halfway = np.random.default_rng(0), (time.monotonic() + deadline) / 2
    found: list[NDArray[np.float32]] = []
    for sample in held_out:
        found += outline_tiles(pipeline, sample, random)
        if len(found) >= MOST_TILES or time.monotonic() > halfway:
            break
    if not found:
        return structs.replace(options, crf_omega=0.0)
    crf = fit(Crf.of(options), torch.from_numpy(np.stack(found, 1)), random, deadline)
    return structs.replace(options, **{f"crf_{k}": getattr(crf, k) for k in (*_POSITIVE, "omega")})


def fit(start: Crf, tiles: torch.Tensor, random: np.random.Generator, deadline: float) -> Crf:
    """Minimise the cross-entropy on (5, T, S, S) tiles, over the scalars' logarithms."""
    initial = [*(getattr(start, name) for name in _POSITIVE), start.omega / (1 - start.omega)]
    logs = torch.tensor(initial).log().requires_grad_()
    optimizer = torch.optim.Adam([logs])

    def with_scalars(values: Sequence) -> Crf:
        scalars = dict(zip(_POSITIVE, values, strict=False))
        return replace(start, **scalars, omega=values[4] / (1 + values[4]))

    began = time.monotonic()
    for step in range(STEPS):
        progress = max(step / STEPS, (time.monotonic() - began) / max(deadline - began, 1e-9))
        if progress >= 1:
            break
        some = tiles[:, random.integers(tiles.shape[1], size=A_STEP)]
        beliefs = with_scalars(logs.exp().unbind())(some[3], some[:3], torch)
        optimizer.param_groups[0]["lr"] = 0.15 * (1 - progress)
        optimizer.zero_grad()
        mean(entropy(beliefs, some[4] > 0), some[4] >= 0).backward()
        optimizer.step()
    return with_scalars([float(f"{value:.4g}") for value in logs.exp().tolist()])
