"""Starting from an earlier model, whose classes and architecture may differ."""

import hashlib
import os
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path

import torch
from msgspec import structs
from torch import Tensor

from crispseg.errors import CrispsegError
from crispseg.evaluation.classes import match_classes
from crispseg.inference.finding import find_folder
from crispseg.model_folder import TrainedFolder
from crispseg.models import torchvision_checkpoint
from crispseg.models.networks import Network, read_network
from crispseg.options import AnyOptions
from crispseg.structures.coco_classes import COCO_CLASSES
from crispseg.training.config import Knobs
from crispseg.training_images import TrainingImages

_RUNS_OWN = ("crf_", "cached_steps")
_ARCHITECTURES_OWN = ("anchor_scale", "coverage", "nms_iou", "mask_rois", "max_objects")


@dataclass(frozen=True)
class Start:
    options: AnyOptions
    classes: tuple[str, ...]
    weights: dict[str, Tensor]
    training_images: TrainingImages = field(default_factory=TrainingImages)
    image_channels: tuple[int, ...] | None = None

    def compute_digest(self) -> str:
        """Identify the weights, wherever they are stored."""
        digest = hashlib.sha256()
        for _, tensor in sorted(self.weights.items()):
            digest.update(tensor.detach().float().numpy().tobytes())
        return digest.hexdigest()

    def knobs(self, arch: str) -> Knobs:
        """The settings that a network of `arch` takes over, so that the weights fit it."""
        own = _RUNS_OWN if arch == self.options.arch else _RUNS_OWN + _ARCHITECTURES_OWN
        knobs = structs.asdict(self.options)
        return {name: value for name, value in knobs.items() if not name.startswith(own)}

    def fill(self, network: Network, classes: tuple[str, ...]) -> float:
        """Copy the weights that fit, and return their share. Classes are matched by name."""
        rows = self._rows_of(classes)
        state, copied = network.state_dict(), 0
        for name in state.keys() & self.weights.keys():
            new, old = state[name], self.weights[name]
            by_class = any(fnmatch(name, pattern) for pattern in network.class_layers)
            background = int(name.startswith("box_head."))
            counts = len(classes) + background, len(self.classes) + background
            if by_class and len(new) * counts[1] == len(old) * counts[0] and len(new) >= counts[0]:
                new, old = new.unflatten(0, (counts[0], -1)), old.unflatten(0, (counts[1], -1))
                sources = [0] * background + [r if r is None else r + background for r in rows]
                pairs = [(a, old[b]) for a, b in zip(new, sources, strict=True) if b is not None]
            else:
                pairs = [(new, old)]
            for target, source in pairs:
                if target.shape == source.shape:
                    with torch.no_grad():
                        copied += target.copy_(source).numel()
        return copied / sum(value.numel() for value in state.values())

    def _rows_of(self, classes: tuple[str, ...]) -> list[int | None]:
        try:
            labels = match_classes(self.classes, classes, lvis=False).tolist()
        except CrispsegError:  # They share no class.
            labels = []
        return [labels.index(label) if label in labels else None for label in range(len(classes))]


def read_start(init: str | os.PathLike[str]) -> Start:
    """`init` is a model's directory or `hf:` name, or torchvision's Mask R-CNN checkpoint."""
    path = Path(init)
    if path.suffix == ".pth" and not path.is_dir():
        if not path.exists():
            raise CrispsegError(f"there is no file {path}")
        weights = torchvision_checkpoint.read_torchvision(path)
        return Start(torchvision_checkpoint.OPTIONS, tuple(COCO_CLASSES.values()), weights)
    if path.is_file():
        raise CrispsegError(
            f"cannot start from {path}; give a model's folder, or a .pth checkpoint"
        )
    folder = find_folder(init)
    if not isinstance(folder, TrainedFolder):
        raise CrispsegError(f"cannot start from {init}: only models that train made can be trained")
    settings, weights = folder.settings, read_network(folder).state_dict()
    return Start(
        settings.options,
        settings.classes,
        weights,
        settings.training_images,
        settings.image_channels,
    )
