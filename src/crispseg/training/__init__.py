"""Training any architecture on a dataset. PyTorch is imported only when a run starts."""

import os
import time
from pathlib import Path
from typing import Any, Literal

from crispseg.datasets import Dataset
from crispseg.inference import Model, load
from crispseg.training.config import gather_knobs

__all__ = ["train"]


def train(
    data: Dataset | str | os.PathLike[str],
    *,
    arch: str | None = None,
    minutes: float | None = None,
    epochs: int | None = None,
    init: str | os.PathLike[str] | None = None,
    config: str | os.PathLike[str] | None = None,
    resume: bool = False,
    out: str | os.PathLike[str] | None = None,
    device: str | None = None,
    iscrowd: Literal["crowd", "object"] | None = None,
    missing_labels: Literal["negative", "unlabeled"] | None = None,
    **settings: Any,
) -> Model:
    """Train on a dataset, save the best model in a directory, and return it.

    Args:
        data: A dataset, or a path for `read_dataset`.
        arch: The architecture; by default `crisp`.
        minutes: The time budget; by default 10.
        epochs: The number of epochs, instead of `minutes`.
        init: Initial weights: a model directory, `hf:OWNER/NAME`, or torchvision's COCO checkpoint
            of Mask R-CNN.
        config: A flat TOML file of hyperparameters. Arguments override it.
        resume: Resume from the checkpoint in `out`, or from the latest one under `runs`.
        out: The output directory, new or empty; by default a new one under `runs`.
        device: `cpu`, `cuda`, `cuda:N` or `mps`; by default a GPU if there is one.
        iscrowd: As for `read_dataset`.
        missing_labels: As for `read_dataset`.
        **settings: Any other hyperparameter, such as `batch=8` or `learning_rate=0.001`.
    """
    started = time.monotonic()
    knobs = gather_knobs(config, {"arch": arch, "minutes": minutes, "epochs": epochs} | settings)
    from crispseg.training.launch import run

    folder = None if out is None else Path(out)
    outcome = run(
        data,
        knobs,
        out=folder,
        init=init,
        resume=resume,
        device=device,
        dataset_options={"iscrowd": iscrowd, "missing_labels": missing_labels},
        started=started,
    )
    return load(outcome.folder, device=device)
