"""`crispseg convert`"""

from pathlib import Path
from typing import Literal


def convert(
    data: Path,
    /,
    *,
    to: str,
    out: Path,
    labels: str | None = None,
    iscrowd: Literal["crowd", "object"] | None = None,
    missing_labels: Literal["negative", "unlabeled"] | None = None,
) -> None:
    """Convert every split of a dataset to another annotation format, and copy its images.

    Parameters
    ----------
    data
        A dataset's directory, annotation file or zip.
    to
        The output format: coco, yolo, labelme or png.
    out
        The output directory. Files that you created or edited in it are never overwritten.
    labels
        The annotation format to read, where a directory contains several, such as coco or yolo.
    iscrowd
        What COCO's `iscrowd: 1` marks: a crowd region or an object. Inferred by default.
    missing_labels
        How to read an image without a YOLO label file. By default a negative, unless most lack one.
    """
    from crispseg.datasets import read_dataset, summarise, write_dataset

    dataset = read_dataset(data, labels, iscrowd=iscrowd, missing_labels=missing_labels)
    lost = write_dataset(dataset, to, out)
    for name, split in dataset.splits.items():
        objects = sum(len(sample.objects) for sample in split)
        unlabeled = f" ({split.unlabeled_count:,} unlabeled)" if split.unlabeled_count else ""
        print(f"{name}: {len(split):,} photos{unlabeled}, {objects:,} objects")
    for line in summarise(dataset.findings):
        print(line)
    for what, count in lost.items():
        print(f"{to}: {what} (×{count:,})")
    print(f"Wrote {out}")
