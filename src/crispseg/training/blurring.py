"""The two ways in which training blurs a photo. Neither moves an edge, so labels stay true."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from crispseg.errors import CrispsegError
from crispseg.media import read_image
from crispseg.media.discovery import find_images
from crispseg.media.kernels import blurred, random_kernel
from crispseg.models.transformation import Transformation
from crispseg.options import Options
from crispseg.training.styling import PHOTOS, Pixels, as_seen

TRANSFORM_FILE = "transform.safetensors"


@dataclass(frozen=True)
class Blurs:
    analytic: float = 0.0
    """The share of photos that get a random kernel."""
    learned: float = 0.0
    """The share that pass through `network`."""
    network: Transformation | None = None

    def __call__(self, pixels: Pixels, random: np.random.Generator, radius: float) -> Pixels:
        """At most one of the two. `radius` is the largest kernel's."""
        draw = random.random()
        if draw < self.analytic:
            return blurred(pixels, random_kernel(random, radius))
        if self.network and draw < self.analytic + self.learned:
            return transformed(self.network, pixels)
        return pixels


def transformed(network: Transformation, pixels: Pixels) -> Pixels:
    return network(torch.tensor(pixels)[None])[0].round().clamp(0, 255).byte().contiguous().numpy()


def photos_in(
    source: Path, options: Options, channels: tuple[int, ...] | None = None
) -> list[Pixels]:
    """Some photos from all over a folder, as a network with these options sees them."""
    if not (paths := find_images(source) if source.exists() else []):
        raise CrispsegError(f"there are no photos in {source}; check the path")
    paths = paths[:: -(-len(paths) // PHOTOS)]
    return as_seen((read_image(path, channels=channels) for path in paths), options)


def read_transformation(folder: Path) -> Transformation:
    network = Transformation()
    try:
        network.load_state_dict(load_file(folder / TRANSFORM_FILE))
    except (OSError, SafetensorError, RuntimeError) as error:
        raise CrispsegError(
            f"{folder / TRANSFORM_FILE} is damaged; make it again with `crispseg transform`"
        ) from error
    return network.eval().requires_grad_(False)
