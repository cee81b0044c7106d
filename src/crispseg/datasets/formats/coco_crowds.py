"""Deciding whether `iscrowd: 1` marks a crowd, or only says that a mask is RLE.

CVAT sets it on every brush mask, and supervision on every mask with holes or several parts.
"""

from dataclasses import dataclass, field
from pathlib import Path

from crispseg.datasets.reading import Reading
from crispseg.datasets.shapes import Annotation

MAX_CROWD_FRACTION = 0.05  # Official COCO has about 0.01.
FIRST_OFFICIAL_CROWD_ID = 900_000_000_000


@dataclass
class CrowdEvidence:
    """What one COCO file shows about its use of `iscrowd`."""

    file: Path
    objects: list[Annotation] = field(default_factory=list)
    is_deliberate: bool = False
    """Whether the file comes from a source whose crowds are crowds."""
    flags_rle: bool = False
    """Whether the file comes from an exporter that sets `iscrowd` on RLE masks."""


def resolve_crowds(files: list[CrowdEvidence], reading: Reading) -> None:
    """Clear `crowd` where it only marks RLE. Report a problem where the files cannot tell."""
    objects = [x for evidence in files for x in evidence.objects if not x.is_void]
    crowds = [x for x in objects if x.crowd]
    if not crowds or reading.iscrowd == "crowd":
        return
    # Neither exporter writes an RLE without the flag, or an official id.
    is_deliberate = any(isinstance(x.shape, str) and not x.crowd for x in objects) or any(
        isinstance(x.id, int) and x.id >= FIRST_OFFICIAL_CROWD_ID for x in crowds
    )
    for evidence in files:
        flagged = [x for x in evidence.objects if x.crowd and not x.is_void]
        masks = [x for x in flagged if isinstance(x.shape, str)]
        if reading.iscrowd == "object":
            _clear_crowds(flagged, evidence.file, reading)
        elif not flagged or is_deliberate or evidence.is_deliberate:
            continue
        elif masks and (evidence.flags_rle or len(crowds) == len(objects)):
            _clear_crowds(masks, evidence.file, reading)
        elif len(crowds) == len(objects):
            what = "every object has iscrowd 1, so all are ignored; if the exporter probably meant"
            reading.log.warn(f"{what} objects, pass --iscrowd object", evidence.file)
        elif masks and len(crowds) > MAX_CROWD_FRACTION * len(objects):
            reading.log.problem(
                f"{len(crowds):,} of {len(objects):,} annotations have iscrowd 1, which some "
                "exporters set on every RLE mask; pass --iscrowd object if they are objects, or "
                "--iscrowd crowd if they are regions to ignore",
                evidence.file,
            )
        elif masks:
            what = "an RLE mask with iscrowd 1 is an ignore region; --iscrowd object overrides this"
            for annotation in masks:
                reading.log.repair(what, evidence.file, f"annotation {annotation.id}")


def _clear_crowds(annotations: list[Annotation], file: Path, reading: Reading) -> None:
    what = "iscrowd 1 only marked an RLE mask, which was read as an object"
    for annotation in annotations:
        annotation.crowd = False
        reading.log.repair(what, file, f"annotation {annotation.id}")
