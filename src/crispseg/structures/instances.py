"""The objects in one image, as columns that are indexed together."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from crispseg.errors import CrispsegError
from crispseg.structures.foreign import from_detections, to_detections
from crispseg.structures.mask import Mask
from crispseg.structures.rle import Size

if TYPE_CHECKING:
    from PIL import Image
    from supervision import Detections

    from crispseg.media import ImageReference, ImageSource


@dataclass(frozen=True, eq=False, repr=False)
class Instances:
    """N objects. Any index gives another `Instances`: `instances[instances.names == "cup"]`."""

    boxes: NDArray[np.float32]
    """(N, 4), xyxy in the image's pixels, with exclusive far edges."""
    scores: NDArray[np.float32]
    """(N,), confidence scores from 0 to 1."""
    labels: NDArray[np.int64]
    """(N,), indices into `classes`."""
    masks: tuple[Mask, ...]
    classes: tuple[str, ...]
    """Every class that the model knows, detected or not."""
    size: Size
    """The image's (height, width)."""
    source: Path | ImageReference | NDArray[np.uint8] | None = None
    """The image. A path is read again when needed, so a long list of results holds no pixels."""
    track_ids: NDArray[np.int64] | None = None
    """(N,), in a tracked video: each object's number, the same in every frame."""
    track_labels: NDArray[np.int64] | None = None
    """(N,), in a tracked video: the most frequent label of each object's track so far."""
    reached_detection_limit: bool = False
    """Whether the model stopped at its maximum number of detections, so some may be missing."""

    def __post_init__(self) -> None:
        columns: dict[str, Any] = {
            "boxes": np.asarray(self.boxes, np.float32).reshape(-1, 4),
            "scores": np.asarray(self.scores, np.float32),
            "labels": np.asarray(self.labels, np.int64),
            "masks": tuple(self.masks),
        }
        for name in ("track_ids", "track_labels"):
            if getattr(self, name) is not None:
                columns[name] = np.asarray(getattr(self, name), np.int64)
        lengths = {name: len(column) for name, column in columns.items()}
        if len(set(lengths.values())) > 1:
            raise CrispsegError(f"each column needs one row an object, but lengths are {lengths}")
        size = (int(self.size[0]), int(self.size[1]))
        for name, value in (columns | {"classes": tuple(self.classes), "size": size}).items():
            object.__setattr__(self, name, value)
        if ((self.labels < 0) | (self.labels >= len(self.classes))).any():
            raise CrispsegError(f"labels must count from 0 into the {len(self.classes)} classes")
        if any(mask.size != size for mask in self.masks):
            raise CrispsegError(f"every mask must have the photo's size, {size}")

    @property
    def names(self) -> NDArray[np.str_]:
        """(N,), each object's class name."""
        return np.array([self.classes[label] for label in self.labels], np.str_)

    @property
    def areas(self) -> NDArray[np.int64]:
        """(N,), each mask's number of pixels."""
        return np.array([mask.area for mask in self.masks], np.int64)

    def draw(self, image: ImageSource | None = None) -> Image.Image:
        """Return the source image, or `image`, with each instance's mask and label drawn."""
        from crispseg.visualization.overlay import draw_overlay

        return draw_overlay(self.read_pixels(image), self)

    def cutouts(self, image: ImageSource | None = None) -> list[Image.Image]:
        """Return each instance on a transparent background, as an RGBA crop of its mask's box."""
        from crispseg.visualization.cutouts import extract_cutout

        pixels = self.read_pixels(image)
        return [extract_cutout(pixels, mask) for mask in self.masks]

    def to_supervision(self) -> Detections:
        """Return supervision's `Detections`, with the masks as a `CompactMask`."""
        detections = to_detections(
            self.boxes, self.scores, self.labels, self.names, self.masks, self.size
        )
        detections.tracker_id = None if self.track_ids is None else self.track_ids.copy()
        return detections

    @classmethod
    def from_supervision(
        cls,
        detections: Detections,
        size: Size | None = None,
        classes: Sequence[str] | None = None,
    ) -> Self:
        """Read supervision's `Detections`. Those with no masks get empty ones, and need `size`.

        `classes` are the names of all class ids; by default, those that the detections carry.
        """
        return cls(**from_detections(detections, size, classes))

    def read_pixels(
        self, image: ImageSource | None = None, channels: Sequence[int] | None = None
    ) -> NDArray[np.uint8]:
        """Return the image, or `image` in its place, as RGB in these objects' coordinates."""
        from crispseg.media.alignment import read_aligned_image

        source = self.source if image is None else image
        if source is None:
            raise CrispsegError("these objects do not record their photo; pass it as `image`")
        pixels = read_aligned_image(source, self.size, self.source, channels)
        if pixels.shape[:2] != self.size:
            raise CrispsegError(
                f"the image's (height, width) is {pixels.shape[:2]}, but these objects were found "
                f"in one of {self.size}; pass the same photo"
            )
        return pixels

    def __len__(self) -> int:
        return len(self.masks)

    def __getitem__(self, index: int | slice | Sequence[int] | NDArray[Any]) -> Self:
        rows = np.atleast_1d(np.arange(len(self))[index])
        return replace(
            self,
            boxes=self.boxes[rows],
            scores=self.scores[rows],
            labels=self.labels[rows],
            masks=tuple(self.masks[row] for row in rows),
            track_ids=None if self.track_ids is None else self.track_ids[rows],
            track_labels=None if self.track_labels is None else self.track_labels[rows],
        )

    def __iter__(self) -> Iterator[Self]:
        return (self[row] for row in range(len(self)))

    def summary(self) -> str:
        """Count the objects by class: `2 person, 1 dog`."""
        counts = Counter(self.names.tolist()).most_common()
        return ", ".join(f"{count} {name}" for name, count in counts) or "no objects"

    def __repr__(self) -> str:
        path = getattr(self.source, "path", self.source)
        photo = path.name if isinstance(path, Path) else "an image"
        return f"<Instances: {self.summary()} in {photo} of {self.size[1]}×{self.size[0]}>"

    def _repr_html_(self) -> str:
        from crispseg.visualization.notebook import render_instances

        return render_instances(self)
