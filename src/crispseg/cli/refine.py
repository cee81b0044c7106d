"""`crispseg refine`: segment boxes and refine coarse masks."""

import sys
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from crispseg.cli.jobs import CommaList, Flag, follow, saved_line, split_commas


def refine(
    data: Path,
    /,
    *,
    start: Annotated[Literal["boxes", "masks"] | None, Parameter(name="--from")] = None,
    predictions: Path | None = None,
    model: str | None = None,
    format: CommaList = None,
    split: str | None = None,
    labels: str | None = None,
    iscrowd: Literal["crowd", "object"] | None = None,
    missing_labels: Literal["negative", "unlabeled"] | None = None,
    channels: str | None = None,
    crf: Flag = False,
    overlay: bool = True,
    resume: Flag = False,
    out: Path | None = None,
    device: str | None = None,
    precision: str | None = None,
) -> None:
    """Segment the boxes, or refine the coarse masks, of a dataset or of predictions.

    Parameters
    ----------
    data
        A dataset's directory, annotation file or zip. It is never changed.
    start
        The prompt type. By default boxes, rectangles and --predictions are refined, and other
        masks are kept.
    predictions
        Refine these predictions on DATA's images: COCO results, or a complete COCO file.
    model
        A model directory or hf:OWNER/NAME, if it has its own mask prompt network.
    format
        Additional outputs: a dataset as coco, yolo, labelme or png; cutouts; csv.
    split
        The one split to refine. By default all, or with --predictions the one that `eval` scores.
    labels
        The annotation format to read, where a directory contains several, such as coco or yolo.
    iscrowd
        What COCO's `iscrowd: 1` marks: a crowd region or an object. Inferred by default.
    missing_labels
        How to read an image without a YOLO label file. By default a negative, unless most lack one.
    channels
        Channels (bands) to read as RGB, counted from 1, such as 4,3,2. By default the first three.
    crf
        Post-process the masks with ConvCRF.
    overlay
        Save each image with its masks drawn on it.
    resume
        Resume the job in --out, skipping finished images.
    out
        The output directory. By default a new one under runs.
    device
        cpu, cuda, cuda:N or mps. By default a GPU if there is one.
    precision
        int8 or float32, by default the faster that the device has; on CUDA also float16.
    """
    from crispseg.datasets import read_dataset, summarise
    from crispseg.inference import RefineJob, load_refiner
    from crispseg.media import parse_channels
    from crispseg.processes import join_processes
    from crispseg.progress import console

    job = RefineJob(
        read_dataset(data, labels, iscrowd=iscrowd, missing_labels=missing_labels),
        out,
        split_commas(format),
        overlay,
        start=start,
        predictions=predictions,
        split=split,
        channels=parse_channels(channels),
        resume=resume,
        processes=join_processes(),
    )
    for line in summarise(job.findings) if job.processes.leads else ():
        console.print(line)
    refiner = load_refiner(model, device=device, precision=precision)
    status = follow(job, job.run(refiner, crf, origin=[model]), each=False)
    for what, count in job.tally.items():
        print(f"{what}: {count:,}")
    if job.saved:
        print(saved_line(job, overlay))
    for folder in job.datasets:
        print(f"Saved the dataset in {folder}")
    sys.exit(status)
