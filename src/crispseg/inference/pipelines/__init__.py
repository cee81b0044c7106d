"""From a photo to its objects: one NumPy driver for each family of models."""

from collections.abc import Sequence
from typing import Protocol

from crispseg.datasets.shapes import Id
from crispseg.inference.pyramid import Pyramid
from crispseg.structures import Instances


class Pipeline(Protocol):
    classes: tuple[str, ...]
    category_ids: tuple[Id, ...]
    conf: float
    """The default threshold."""
    size: int
    """The long side at which a 4:3 photo is searched."""

    def look_ahead(self, photos: Sequence[Pyramid]) -> None:
        """Run the first graph on the photos of the next calls together, if its runtime can."""

    def __call__(self, photo: Pyramid, conf: float, wanted: Sequence[int]) -> Instances:
        """The objects, best first, that score at least `conf` and have a `wanted` label."""
