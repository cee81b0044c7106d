"""`crispseg predict`: segment the objects in images and videos."""

import sys
from pathlib import Path

from crispseg.cli.jobs import CommaList, Flag, follow, saved_line, split_commas


def predict(
    source: list[Path],
    /,
    *,
    model: str | None = None,
    detector: str | None = None,
    conf: float | None = None,
    classes: CommaList = None,
    size: int | None = None,
    tile: int | None = None,
    track: Flag = False,
    channels: str | None = None,
    format: CommaList = None,
    overlay: bool = True,
    resume: Flag = False,
    out: Path | None = None,
    device: str | None = None,
    precision: str | None = None,
) -> None:
    """Segment the objects in images and videos, and save the results and overlays.

    Parameters
    ----------
    source
        Images, videos, or directories of them.
    model
        A model directory, or hf:OWNER/NAME. By default the one for COCO's 80 classes.
    detector
        Another Hugging Face detector to find the boxes.
    conf
        The confidence threshold, from 0 to 1. By default the model's best-F1 threshold.
    classes
        Keep only these classes, such as person,dog.
    size
        Inference resolution in pixels. Larger values detect smaller objects, more slowly.
    tile
        Run sliced inference on overlapping tiles of this size in pixels.
    track
        Give each object in a video an id that it keeps from frame to frame.
    channels
        Channels (bands) to read as RGB, counted from 1, such as 4,3,2. By default the model's.
    format
        What else to save, of coco, yolo, labelme, png, cutouts and csv, such as cutouts,csv.
    overlay
        Save each image with its objects drawn on it.
    resume
        Continue the job in --out, passing over what it has finished.
    out
        The directory for the results. By default a new one under runs.
    device
        cpu, cuda, cuda:N or mps. By default a GPU if there is one.
    precision
        int8 or float32, by default the faster that the device has; on CUDA also float16.
    """
    from crispseg.inference import Job, load
    from crispseg.media import parse_channels
    from crispseg.processes import join_processes
    from crispseg.progress import console

    job = Job(
        source,
        out,
        split_commas(format),
        overlay,
        tile=tile,
        videos=True,
        track=track,
        channels=parse_channels(channels),
        resume=resume,
        processes=join_processes(),
    )
    loaded = load(model, detector=detector, size=size, device=device, precision=precision)
    results = job.run(loaded, conf, split_commas(classes) or None, origin=[model, detector])
    status = follow(job, results, each=True)
    if job.limited_count:
        console.print(
            f"warning: the model reached its detection limit in {job.limited_count:,} of the "
            f"images or frames, so objects may be missing; pass {'a smaller ' * bool(tile)}--tile"
        )
    if job.annotated_count and job.processes.leads:
        print(f"Skipped {job.annotated_count:,} already annotated in {job.out}")
    if job.saved:
        print(saved_line(job, overlay))
    if job.saved_videos:
        print(f"Saved each video's frames/*.jsonl{' and overlay' * overlay} in {job.out}")
    sys.exit(status)
