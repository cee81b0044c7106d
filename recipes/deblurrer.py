"""Train the network that designs a deblurring filter, and add it to the model folder.

A filter's squared error follows from the two photos' spectra, so training never filters a photo.
"""

from collections.abc import Callable
from pathlib import Path
from statistics import fmean

import cv2
import cyclopts
import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional as F

from crispseg.files import atomic
from crispseg.inference.spectra import evidence, tapered
from crispseg.media import read_image
from crispseg.model_folder import SHIPPED
from crispseg.models.deblurrer import Deblurrer
from crispseg.models.graphs import DeblurrerGraph
from crispseg.structures.windows import SPECTRUM_SIDE
from recipes.blurs import INNER, Pixels, compressed, photographed, rippled
from recipes.labels import CACHE, read_photos
from recipes.package import write_weights
from recipes.train import make_optimizers

BATCH, PEAK_RATE = 16, 4e-3
_BINS = 3
"""Frequencies of the photos' spectra, a side, in each one of the filter's."""


def _pooled(power: NDArray) -> NDArray:
    return (
        np.fft.fftshift(np.roll(power, 1, (0, 1))).reshape((SPECTRUM_SIDE, _BINS) * 2).mean((1, 3))
    )


def case(sharp: NDArray, blurred: NDArray) -> NDArray:
    """The evidence, then A and B: gain G leaves A·G² − 2B·G + 1 of a frequency's power as error."""
    side = _BINS * SPECTRUM_SIDE
    x, y = (
        np.fft.fft2(tapered(grey[:side, :side]), (side, side), norm="ortho")
        for grey in (sharp, blurred)
    )
    scene = _pooled(abs(x) ** 2)
    terms = _pooled(abs(y) ** 2), _pooled((x * y.conj()).real)
    # Detail of under a few grey levels is not worth restoring.
    return np.concatenate(
        [evidence(blurred), np.stack([*terms, scene]) / (cv2.blur(scene, (5, 5)) + 4)]
    )


def _scaled(pixels: Pixels, scale: float) -> Pixels:
    method = cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC
    return np.asarray(cv2.resize(pixels, None, fx=scale, fy=scale, interpolation=method))


def _blurred(pixels: Pixels, random: Generator) -> tuple[Pixels, Pixels]:
    sharp = _scaled(pixels, min(random.uniform(0.6, 1.8), 1))
    radius = random.uniform(1, 3.6) ** 2 * (random.random() > 0.15)
    return sharp, photographed(sharp, random, radius)


def _deceptive(pixels: Pixels, random: Generator) -> tuple[Pixels, Pixels]:
    """Ripples, which look sharp and are not; or a resized, compressed photo, which is fine."""
    if random.random() < 0.45:
        return pixels, photographed(rippled(pixels, random, random.uniform(0.7, 4)), random, 0)
    sharp = compressed(_scaled(pixels, random.uniform(0.6, 1.4)), int(random.integers(40, 98)))
    return sharp, sharp


# How a round's new pairs are made, how many from each photo, and its steps. It keeps the old too.
ROUNDS = ((_blurred, 5, 3000), (_deceptive, 1, 900))


def _cases(data: Path, file: Path, make: Callable[..., tuple], each: int) -> Tensor:
    if file.exists():
        return torch.load(file)
    random, cases = np.random.default_rng(0), []
    for photo in read_photos(data):
        if min((pixels := read_image(photo.path)).shape[:2]) < 2 * SPECTRUM_SIDE:
            continue
        for _ in range(each):
            greys = [cv2.cvtColor(x, cv2.COLOR_RGB2GRAY)[INNER] for x in make(pixels, random)]
            if min(greys[0].shape) >= SPECTRUM_SIDE:
                cases.append(torch.from_numpy(case(*greys)).half())
    with atomic(file) as scratch:
        torch.save(stacked := torch.stack(cases), scratch)
    return stacked


def _varied(cases: Tensor) -> Tensor:
    """Transposed or mirrored, as their photos could have been."""
    cases = cases.float().mT if torch.rand(()) < 0.5 else cases.float()
    return cases.flip(-1).roll(1, -1) if torch.rand(()) < 0.5 else cases


def losses(network: Deblurrer, cases: Tensor) -> tuple[Tensor, Tensor]:
    """The (N,) shares of detail that stay wrong, and the severity's loss."""
    gains, severity = network(cases[:, :3])
    weights = (network.frequency[0] ** 2 + 0.05**2) ** -0.9  # Fine detail counts for less.
    a, b, scene = (cases[:, 3:] * weights).unbind(1)
    wrong, kept = (
        x.sum((1, 2)) / scene.sum((1, 2)) for x in (a * gains**2 - 2 * b * gains + scene, b)
    )
    return wrong, F.binary_cross_entropy(severity, (1 - kept).clamp(0, 1))


def fit(network: Deblurrer, cases: Tensor, steps: int) -> None:
    optimizers, figures = make_optimizers(network, rate := torch.zeros(()), 0.05), []
    for step in range(steps):
        rate.fill_(PEAK_RATE * min((step + 1) / 30, 1, (1 - step / steps) / 0.7))
        wrong, misjudged = losses(network, _varied(cases[torch.randint(len(cases), (BATCH,))]))
        network.zero_grad()
        # The logarithm keeps the hopeless cases from drowning the others.
        ((wrong + 0.1).log().mean() + misjudged).backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1.0, error_if_nonfinite=True)
        for optimizer in optimizers:
            optimizer.step()
        figures.append(wrong.mean().item())
        if (step + 1) % 300 == 0:
            print(f"step {step + 1}: error {fmean(figures[-300:]):.3f}", flush=True)


def main(data: Path, *, out: Path = SHIPPED, cache: Path = CACHE) -> None:
    """Write `deblurrer.safetensors`, after training on blurred copies of DATA's photos."""
    torch.manual_seed(0)
    graph, cases = DeblurrerGraph().to(memory_format=torch.channels_last), []
    for number, (make, each, steps) in enumerate(ROUNDS, 1):
        cases.append(_cases(data, cache / f"spectra-{number}.pt", make, each))
        if (finished := cache / f"deblurrer-{number}.safetensors").exists():
            graph.load_state_dict(load_file(finished))
        else:
            fit(graph.deblurrer, torch.cat(cases), steps)
            write_weights(finished, graph.state_dict())
    write_weights(out / "deblurrer.safetensors", graph.state_dict())


if __name__ == "__main__":
    cyclopts.run(main)
