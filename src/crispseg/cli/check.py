"""`crispseg check`"""

from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter


def check(
    data: Path,
    /,
    *,
    json: Annotated[bool, Parameter(negative=())] = False,
    out: Path = Path("runs/check"),
    labels: str | None = None,
    iscrowd: Literal["crowd", "object"] | None = None,
    missing_labels: Literal["negative", "unlabeled"] | None = None,
    channels: str | None = None,
) -> None:
    """Validate a dataset: print its statistics, errors and repairs, and draw a contact sheet.

    Parameters
    ----------
    data
        A dataset's directory, annotation file or zip.
    json
        Print the whole report as JSON.
    out
        The output directory for the contact sheet and the full report.
    labels
        The annotation format to read, where a directory contains several, such as coco or yolo.
    iscrowd
        What COCO's `iscrowd: 1` marks: a crowd region or an object. Inferred by default.
    missing_labels
        How to read an image without a YOLO label file. By default a negative, unless most lack one.
    channels
        The image channels to read as RGB, counted from 1, such as 4,3,2.
    """
    from json import dumps

    from crispseg.datasets import check_dataset
    from crispseg.media import parse_channels
    from crispseg.progress import console

    report = check_dataset(
        data,
        labels,
        iscrowd=iscrowd,
        missing_labels=missing_labels,
        channels=parse_channels(channels),
    )
    print(dumps(report.to_dict(), indent=1) if json else report.text())
    console.print("Wrote", " and ".join(map(str, report.save(out))))
    report.raise_problems()
