"""Training the transformation network, by itself or at the start of a run."""

import os
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import numpy as np
from PIL import Image
from safetensors.torch import save

from crispseg.datasets.output import OutputFolder
from crispseg.errors import CrispsegError
from crispseg.media.discovery import new_results_folder
from crispseg.media.sharpness import blur_level, edge_shifts
from crispseg.models.transformation import Transformation
from crispseg.options import CrispOptions, Options
from crispseg.training.blurring import TRANSFORM_FILE, photos_in, read_transformation, transformed
from crispseg.training.data import Data
from crispseg.training.run_folder import RUNS, RunFolder, refuse_used
from crispseg.training.schedule import Schedule
from crispseg.training.styling import (
    CROP,
    PHOTOS,
    Pixels,
    as_seen,
    blurred_copies,
    fit_transformation,
)

EXAMPLES_FILE = "examples.jpg"
TIME_BUDGET_FRACTION = 0.05
"""The maximum fraction of a timed run that is spent fitting the network."""


@dataclass(frozen=True)
class Transformed:
    """A trained network's directory, and mean blur levels from 0 for sharp to 1."""

    folder: Path
    photos: float
    styles: float
    outputs: float
    shift: float
    """The median displacement of the images' edges, in pixels."""

    def __str__(self) -> str:
        return (
            f"Blur, from 0 to 1: photos {self.photos:.2f}, style {self.styles:.2f}, "
            f"output {self.outputs:.2f}. Edges move by {self.shift:.2f} px."
        )


def for_run(data: Data, options: Options, schedule: Schedule, seconds: float) -> Transformation:
    """The network that `schedule.style` names, or one that is fitted to that style."""
    style = Path(schedule.style)
    if schedule.style and (style / TRANSFORM_FILE).exists():
        return read_transformation(style)
    images = as_seen((sample.pixels() for sample in data.some_training_photos(PHOTOS)), options)
    channels = schedule.image_channels or None
    styles = (
        photos_in(style, options, channels)
        if schedule.style
        else blurred_copies(images, schedule.seed)
    )
    return fit_transformation(images, styles, schedule.seed, TIME_BUDGET_FRACTION * seconds)


def train_transform(
    photos: str | os.PathLike[str],
    *,
    style: str | os.PathLike[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    seed: int = 0,
    examples: str | os.PathLike[str] | None = None,
) -> Transformed:
    """Train a network that transfers the blur of the images in `style` to those in `photos`.

    Without `style` it learns from blurred copies. `out` is a new or empty directory, for `train`'s
    `style` setting, and holds no image. `examples` is another directory, in which to write
    examples.jpg: rows of inputs, outputs and style images.
    """
    if not 0 <= seed < 2**32:
        raise CrispsegError(f"the seed must be from 0 to {2**32 - 1}, not {seed}")
    if out:
        refuse_used(Path(out))
    sharp = photos_in(Path(photos), CrispOptions())
    styles = photos_in(Path(style), CrispOptions()) if style else blurred_copies(sharp, seed)
    # Opened before training, so that an unwritable directory fails early.
    directory = Path(out) if out else new_results_folder(RUNS, "transform")
    examples_output = _open_examples_directory(Path(examples), directory) if examples else None
    with closing(RunFolder(directory, resume=False)) as run:
        network = fit_transformation(sharp, styles, seed)
        run.write(TRANSFORM_FILE, save(network.state_dict()))
    outputs = [transformed(network, image) for image in sharp]
    if examples_output:
        with examples_output.file(EXAMPLES_FILE) as temporary_path:
            _draw_examples([sharp, outputs, styles]).save(temporary_path, quality=92)
    shifts = np.concatenate([edge_shifts(*pair) for pair in zip(sharp, outputs, strict=True)])
    levels = (fmean(map(blur_level, group)) for group in (sharp, styles, outputs))
    return Transformed(directory, *(*levels, float(np.median(shifts)) if len(shifts) else 0.0))


def _open_examples_directory(path: Path, network_directory: Path) -> OutputFolder:
    if path.resolve().is_relative_to(network_directory.resolve()):
        raise CrispsegError(
            f"examples must be a directory outside {network_directory}, so that sharing the "
            "network shares no image"
        )
    output = OutputFolder(path)
    output.reserve(EXAMPLES_FILE)
    return output


def _draw_examples(rows: list[list[Pixels]]) -> Image.Image:
    """Tile unscaled center crops of each row's first four images."""
    size = 3 * CROP
    sheet = Image.new("RGB", (4 * size, len(rows) * size))
    for row, images in enumerate(rows):
        for column, image in enumerate(images[:4]):
            top, left = ((length - size) // 2 for length in image.shape[:2])
            crop = Image.fromarray(image).crop((left, top, left + size, top + size))
            sheet.paste(crop, (column * size, row * size))
    return sheet
