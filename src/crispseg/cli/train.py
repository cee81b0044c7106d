"""`crispseg train`: train a model on an annotated dataset."""

import sys
import time
from pathlib import Path
from typing import Literal

from crispseg.cli.jobs import Flag
from crispseg.errors import CrispsegError


def train(
    data: Path | None = None,
    /,
    *,
    arch: str | None = None,
    minutes: float | None = None,
    epochs: int | None = None,
    backbone: str | None = None,
    preset: str | None = None,
    init: str | None = None,
    config: Path | None = None,
    seed: int | None = None,
    resume: Flag = False,
    out: Path | None = None,
    device: str | None = None,
    labels: str | None = None,
    iscrowd: Literal["crowd", "object"] | None = None,
    missing_labels: Literal["negative", "unlabeled"] | None = None,
    show_config: Flag = False,
    **settings: str,
) -> None:
    """Train or fine-tune a model on an annotated dataset.

    Parameters
    ----------
    data
        A dataset's directory, annotation file or zip.
    arch
        The architecture: crisp, the default; or condinst, refinemask, maskrcnn or maskrcnn-crf.
    minutes
        The time budget of the whole command. By default 10.
    epochs
        The number of epochs, instead of --minutes.
    backbone
        Any timm model, such as resnet18. By default the bundled MobileNet.
    preset
        Default hyperparameters: small, for a CPU; or paper, the published size and optimizer.
    init
        Initial weights: a model directory, hf:OWNER/NAME, or torchvision's Mask R-CNN checkpoint.
    config
        A flat TOML file of hyperparameters. Command-line options override it.
    seed
        The random seed of initialization, sampling and augmentation.
    resume
        Resume from the checkpoint in --out, or from the latest one under runs.
    out
        The output directory, new or empty. By default a new one under runs.
    device
        cpu, cuda, cuda:N or mps. By default a GPU if there is one.
    labels
        The annotation format to read, where a directory contains several, such as coco or yolo.
    iscrowd
        What COCO's `iscrowd: 1` marks: a crowd region or an object. Inferred by default.
    missing_labels
        How to read an image without a YOLO label file. By default a negative, unless most lack one.
    show_config
        Print the architecture's hyperparameters and their descriptions as TOML, and exit.
    settings
        Any hyperparameter that --show-config lists, such as --batch 8 or --learning-rate 0.001;
        or --channels 4,3,2 for the bands of multiband images.
    """
    started = time.monotonic()
    from crispseg.training.config import Config, gather_knobs

    given = {"arch": arch, "minutes": minutes, "epochs": epochs, "backbone": backbone}
    knobs = gather_knobs(config, given | {"preset": preset, "seed": seed} | settings)
    if show_config:
        print(Config.of(knobs).to_toml(), end="")
        return
    if data is None:
        raise CrispsegError("give the dataset to train on, as in: crispseg train my-data/")
    if not (resume or init):  # A typing mistake need not wait for PyTorch.
        Config.of(knobs)
    from crispseg.training.launch import run

    try:
        outcome = run(
            data,
            knobs,
            out=out,
            init=init,
            resume=resume,
            device=device,
            dataset_options={
                "format": labels,
                "iscrowd": iscrowd,
                "missing_labels": missing_labels,
            },
            started=started,
        )
    except KeyboardInterrupt:
        sys.exit(130)
    if outcome.scores:
        print(f"{outcome.scores}\n\nSaved the model and report.html in {outcome.folder}")
