"""Teach a copy of DETR to see in a blurred photo what DETR sees in the sharp one."""

import copy
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

import cyclopts
import numpy as np
import torch
from numpy.random import Generator
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.utils import parametrize

from crispseg.files import atomic
from crispseg.inference.deblurring import deblurred
from crispseg.inference.prompts import input_size
from crispseg.inference.pyramid import Pyramid
from crispseg.inference.runtimes import Runtime
from crispseg.media import read_image
from crispseg.model_folder import SHIPPED, ModelFolder
from crispseg.models.detectors.detr import ADAPTED, Detr, published_detr
from recipes.blurs import INNER, Pixels, photographed, rippled
from recipes.labels import CACHE, Photo, read_photos
from recipes.package import write_weights
from recipes.train import make_optimizers

BATCH, CROP, SAVE_EVERY = 4, 192, 50
LEVEL_WEIGHTS = (0.1, 0.2, 0.5, 0.6, 0.8)
"""Of the errors at strides 4 to 16, which masks need, and at the encoder's input and output."""


class Change(nn.Module):
    """Adds to a weight in units of its rows' own size, since folded norms leave them unalike."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.delta = nn.Parameter(torch.zeros_like(weight))
        self.register_buffer("unit", weight.square().mean((1, 2, 3), keepdim=True).sqrt())

    def forward(self, weight: Tensor) -> Tensor:
        return weight + self.unit * self.delta


def blurred_pairs(
    photos: list[Photo], folder: ModelFolder, random: Generator
) -> Iterator[tuple[Photo, Pixels, Pixels]]:
    """Photos without end: sharp, and as prediction gives their blurred copies to the adapters."""
    deblurrer = Runtime.choose("cpu", None).load(folder, "deblurrer")
    while True:
        photo = photos[random.integers(len(photos))]
        sharp = read_image(photo.path)
        if random.random() < 0.25:
            blurred = photographed(rippled(sharp, random, random.uniform(0.7, 4)), random, 0)
        else:
            blurred = photographed(sharp, random, random.uniform(1, 3.1) ** 2)
        if restored := deblurred(seen := Pyramid(blurred[INNER]), seen.size, deblurrer):
            yield photo, sharp[INNER], restored[0]


def _crops(photo: Photo, pair: list[Pixels], size: int, random: Generator) -> Tensor:
    """(2, CROP, CROP, 3), at the detector's scale and most often on an object."""
    original = pair[0].shape[:2]
    scaled = np.maximum(input_size(original, size), CROP)
    middle = random.random(2) * original
    if photo.annotations and random.random() < 0.8:
        box = photo.annotations[random.integers(len(photo.annotations))]["bbox"]
        middle = (box[:2] + random.random(2) * box[2:])[::-1]
    top, left = (middle * scaled / original - CROP / 2).clip(0, scaled - CROP).astype(int)
    both = np.stack([Pyramid(pixels).resized(tuple(scaled)) for pixels in pair])
    crops = torch.from_numpy(both[:, top : top + CROP, left : left + CROP])
    return crops.flip(2) if random.random() < 0.5 else crops


def _features(detr: Detr, pixels: Tensor) -> list[Tensor]:
    *maps, deepest = detr.encode(pixels)
    return [*maps, *deepest.chunk(2, 1)]


def squared_error(made: Tensor, wanted: Tensor) -> Tensor:
    """(N,), as a share of the wanted maps' variance."""
    return (made - wanted).square().mean((1, 2, 3)) / wanted.var((0, 2, 3)).mean()


def bold_error(made: Tensor, wanted: Tensor) -> Tensor:
    """The same, but with no reward for hedging: faint features would detect nothing."""
    centre = wanted.mean((0, 2, 3), keepdim=True)
    made, wanted = made - centre, wanted - centre
    ours, theirs = (x.square().sum(1).add(1e-9).sqrt() for x in (made, wanted))
    turned = 2 * theirs * (theirs - (made * wanted).sum(1) / ours)
    return (turned + (ours - theirs).square()).mean((1, 2)) / theirs.square().mean()


_ERRORS = (*[squared_error] * 3, bold_error, bold_error)


def _student(teacher: Detr) -> Detr:
    student = copy.deepcopy(teacher)
    for name in ADAPTED:
        for layer in list(student.get_submodule(name).modules()):
            if isinstance(layer, nn.Conv2d):
                parametrize.register_parametrization(layer, "weight", Change(layer.weight))
    return student


def main(
    data: Path, *, steps: int = 1100, rate: float = 0.004, out: Path = SHIPPED, cache: Path = CACHE
) -> None:
    """Write `detr-adapted.safetensors`, after training on blurred copies of DATA's photos."""
    folder, teacher = ModelFolder.open(out), published_detr().to(memory_format=torch.channels_last)
    student, checkpoint, first = _student(teacher), cache / "adapters.pt", 0
    changes = nn.ModuleList(x for x in student.modules() if isinstance(x, Change))
    if checkpoint.exists():
        first, weights = torch.load(checkpoint)
        changes.load_state_dict(weights)
    now, figures, random = torch.zeros(()), [], np.random.default_rng(first)
    # The decay draws towards the published weights, so that noise does not pile up.
    optimizers = make_optimizers(changes, now, 0.5)
    pairs = blurred_pairs([x for x in read_photos(data) if not x.held_out], folder, random)
    for step in range(first, steps):
        now.fill_(rate * min((step - first + 1) / 10, 1, (1 - step / steps) / 0.8))
        drawn = (next(pairs) for _ in range(BATCH))
        crops = [_crops(photo, pair, folder.settings.size, random) for photo, *pair in drawn]
        sharp, blurred = torch.stack(crops, 1)
        levels = zip(_features(student, blurred), _features(teacher, sharp), strict=True)
        errors = torch.stack([error(*x) for error, x in zip(_ERRORS, levels, strict=True)], 1)
        changes.zero_grad()
        # The logarithm gives mild blur, where most can be won, as much say as hopeless blur.
        (errors @ torch.tensor(LEVEL_WEIGHTS) + 0.2).log().mean().backward()
        nn.utils.clip_grad_norm_(changes.parameters(), 1.0, error_if_nonfinite=True)
        for optimizer in optimizers:
            optimizer.step()
        figures.append(errors.mean(0).tolist())
        if (step + 1) % SAVE_EVERY == 0:
            with atomic(checkpoint) as scratch:
                torch.save((step + 1, changes.state_dict()), scratch)
            means = (f"{fmean(x):.3f}" for x in zip(*figures[-SAVE_EVERY:], strict=True))
            print(f"step {step + 1}: errors", *means, flush=True)

    for layer in filter(parametrize.is_parametrized, list(student.modules())):
        parametrize.remove_parametrizations(layer, "weight")
    weights = load_file(folder.weights("detr"))
    for name in ADAPTED:
        weights |= student.get_submodule(name).state_dict(prefix=f"detr.{name}.")
    write_weights(folder.weights("detr-adapted"), weights)


if __name__ == "__main__":
    cyclopts.run(main)
