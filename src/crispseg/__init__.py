"""Instance segmentation with crisp masks, fast on a CPU."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from crispseg.errors import CrispsegError

if TYPE_CHECKING:
    from crispseg.datasets import read_dataset
    from crispseg.evaluation import compare, evaluate
    from crispseg.exporting import export
    from crispseg.inference import Model, load, load_refiner
    from crispseg.structures import Instances, Mask
    from crispseg.training import train
    from crispseg.training.transforming import train_transform

__all__ = [
    "CrispsegError",
    "Instances",
    "Mask",
    "Model",
    "compare",
    "evaluate",
    "export",
    "load",
    "load_refiner",
    "read_dataset",
    "train",
    "train_transform",
]

# Imported on first use, so that the command line starts at once.
_HOMES = {
    "Instances": "structures",
    "Mask": "structures",
    "Model": "inference",
    "compare": "evaluation",
    "evaluate": "evaluation",
    "export": "exporting",
    "load": "inference",
    "load_refiner": "inference",
    "read_dataset": "datasets",
    "train": "training",
    "train_transform": "training.transforming",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'crispseg' has no attribute {name!r}")
    return getattr(import_module(f"crispseg.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
