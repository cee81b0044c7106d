"""One image and its objects."""

import base64
import binascii
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from crispseg.datasets.parsing import decode_json, read_bytes
from crispseg.datasets.shapes import Annotation, Id
from crispseg.errors import CrispsegError
from crispseg.media import Channels, ImageReference, read_image
from crispseg.structures import Instances
from crispseg.structures.rle import Size


class Sample(msgspec.Struct, gc=False):
    """An annotated image. Sizes, boxes and masks are all in the upright image's pixels."""

    path: Path
    """The image. It need not exist if it is embedded, or if only the labels are wanted."""
    size: Size
    objects: list[Annotation] = msgspec.field(default_factory=list)
    stem: str = ""
    """A file name, less its suffix, that no other image of the dataset has."""
    id: Id | None = None
    """The annotation file's id, in formats that have them."""
    source: Path | None = None
    """The annotation file."""
    embedded: bool = False
    """Whether the pixels are inside `source`, as LabelMe can store them."""
    negative: tuple[int, ...] | None = None
    """LVIS: labels known to be absent. None where every object in the image is annotated."""
    not_exhaustive: tuple[int, ...] = ()
    """LVIS: labels of which some objects are left unannotated."""
    record: bytes = b"{}"
    """The image's entry in a COCO file, as JSON."""
    is_labeled: bool = True
    """False if nobody has annotated the image. A labeled sample with no objects is a negative."""
    channels: Channels | None = None
    """The channels to read as RGB, counted from 1. None selects the first three."""
    page: int | None = None
    """The index of the image within a TIFF stack."""

    @classmethod
    def from_instances(cls, found: Instances, path: Path, stem: str, id: Id | None = None) -> Self:
        """Describe a prediction, for a writer. `stem` comes from `media.output_stems`."""
        columns = (found.labels.tolist(), found.masks, found.boxes.tolist(), found.scores.tolist())
        objects = [
            Annotation(label, found.size, mask.to_rle()["counts"], tuple(box), mask.area, score=p)
            for label, mask, box, p in zip(*columns, strict=True)
        ]
        return cls(Path(path), found.size, objects, stem, id)

    @property
    def details(self) -> dict[str, Any]:
        """Every field of the image's entry in a COCO file, such as `license`."""
        return decode_json(self.record, dict[str, Any])

    def photo(self) -> Path | bytes:
        """Return the image's file, or the embedded file's contents, for `crispseg.media`."""
        if not (self.embedded and self.source):
            return self.path
        return decode_base64(decode_json(read_bytes(self.source), _Embedded).imageData)

    def pixels(self) -> NDArray[np.uint8]:
        """Return the upright image, (height, width, 3) RGB."""
        pixels = read_image(self.photo(), channels=self.channels, page=self.page)
        if pixels.shape[:2] != self.size:
            raise CrispsegError(f"{self.path}: {wrong_size(self.size, pixels.shape)}")
        return pixels

    def to_instances(self, classes: Sequence[str]) -> Instances:
        """Decode every object, ignore regions too. Labels have a score of 1."""
        is_whole_file = self.page is None and self.channels is None
        source = self.path if is_whole_file else ImageReference(self.path, self.page, self.channels)
        return Instances(
            boxes=np.array([found.box for found in self.objects], np.float32),
            scores=np.array([1 if o.score is None else o.score for o in self.objects], np.float32),
            labels=np.array([found.label for found in self.objects], np.int64),
            masks=tuple(found.mask() for found in self.objects),
            classes=tuple(classes),
            size=self.size,
            source=self.pixels() if self.embedded else source,
        )


class _Embedded(msgspec.Struct):
    imageData: str


def decode_base64(text: str) -> bytes:
    try:
        return base64.b64decode(text)
    except (binascii.Error, ValueError) as error:
        raise CrispsegError("an embedded image is not base64; save the labels again") from error


def wrong_size(recorded: Sequence[int], actual: Sequence[int]) -> str:
    return (
        f"the labels were drawn on {recorded[1]}×{recorded[0]} pixels but the photo has "
        f"{actual[1]}×{actual[0]}; use the photo that was labelled"
    )
