"""Models' AP on sharp photos and under single blurs.

python benchmarks/blur.py DATA [--models M...] [--blurs clean disc streak ...]
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

import cv2
import cyclopts
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

import crispseg
from crispseg.datasets import read_dataset
from crispseg.evaluation.robustness import Blurring
from crispseg.media.corruptions import corrupt
from crispseg.media.kernels import blurred, streak

Pixels = NDArray[np.uint8]
_REACH = np.arange(-6, 7)
_DISC = (_REACH[:, None] ** 2 + _REACH**2 <= 36).astype(np.float32)


def _saved(pixels: Pixels, random: Generator) -> Pixels:
    """With noise of two grey levels, as a JPEG of quality 85."""
    noisy = (pixels + random.normal(0, 2, pixels.shape)).round().clip(0, 255).astype(np.uint8)
    file = cv2.imencode(".jpg", noisy[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 85])[1]
    return np.asarray(cv2.imdecode(file, cv2.IMREAD_COLOR_RGB))


def _disc(pixels: Pixels, random: Generator) -> Pixels:
    return blurred(pixels, _DISC / _DISC.sum())


def _shake(pixels: Pixels, random: Generator) -> Pixels:
    path = streak(21, random.uniform(0, 2 * np.pi), random.normal(0, 0.8), random.normal(0, 1))
    return _saved(blurred(pixels, path), random)


BLURS: dict[str, Callable[..., Pixels]] = {
    "clean": lambda pixels, random: pixels,
    "disc": _disc,
    "streak": lambda pixels, random: blurred(pixels, np.full((1, 21), 1 / 21, np.float32)),
    "disc-jpeg": lambda pixels, random: _saved(_disc(pixels, random), random),
    "shake-jpeg": _shake,
    "glass": partial(corrupt, kind="glass", severity=3),
    "zoom": partial(corrupt, kind="zoom", severity=3),
}
Many = cyclopts.Parameter(consume_multiple=True)


def main(
    data: Path,
    *,
    models: Annotated[list[Path] | None, Many] = None,
    blurs: Annotated[tuple[str, ...], Many] = ("clean", "disc", "streak"),
) -> None:
    """Print each model's box and mask AP under each blur. By default, the default model's."""
    dataset = read_dataset(data)
    for folder in models or [None]:
        model = crispseg.load(folder)
        for name in blurs:
            scores = crispseg.evaluate(Blurring(model, BLURS[name]), dataset, kinds=("box", "mask"))
            box, mask = (measure.ap for measure in scores.measures.values())
            print(f"{folder or 'default'} {name}: box AP {box:.1f}, mask AP {mask:.1f}", flush=True)


if __name__ == "__main__":
    cyclopts.run(main)
