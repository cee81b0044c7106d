"""Exporting a model to ONNX or OpenVINO. PyTorch is imported only once the request is checked."""

import os
from pathlib import Path

from crispseg.datasets import Dataset
from crispseg.errors import CrispsegError
from crispseg.exporting.destination import staged
from crispseg.exporting.photos import training_photos
from crispseg.extras import needing_packages
from crispseg.inference.finding import find_folder
from crispseg.inference.runtimes import back_end
from crispseg.model_folder import GRAPH_SUFFIXES, TrainedFolder

__all__ = ["export"]


def export(
    model: str | os.PathLike[str] | None = None,
    *,
    format: str,
    out: str | os.PathLike[str],
    detector: str | os.PathLike[str] | None = None,
    int8: Dataset | str | os.PathLike[str] | None = None,
    labels: str | None = None,
) -> Path:
    """Write a model directory that `load` runs without PyTorch, and return its path.

    An export that disagrees with its source is refused, and `out` is left as it was.

    Args:
        model: A model, as for `load`. By default the bundled one.
        format: `onnx` or `openvino`.
        out: A directory that is new or empty, or that holds only an earlier export.
        detector: The directory or repository of a transformers D-FINE, RT-DETRv2 or RF-DETR,
            to export with the bundled mask head.
        int8: A dataset or a directory of images on which to calibrate int8. By default, float32.
        labels: The annotation format of that dataset, if its directory holds two.
    """
    if format not in GRAPH_SUFFIXES:
        raise CrispsegError(f"unknown format {format!r}; choose from {', '.join(GRAPH_SUFFIXES)}")
    if not isinstance(model, str | os.PathLike | None):
        raise CrispsegError("export takes a model's folder or repository, not a loaded model")
    source = find_folder(model, detector)
    if source.export:
        raise CrispsegError(f"{model} is already an export; give the model it was made from")
    back_end(format)  # Its library may be missing.
    if detector is not None and int8 is not None:
        raise CrispsegError("an export with a detector is always float32; drop int8")
    channels = source.settings.image_channels if isinstance(source, TrainedFolder) else None
    photos = [] if int8 is None else training_photos(int8, labels, channels)
    with staged(Path(out)) as scratch, needing_packages("export"):
        from crispseg.exporting.writing import write_export

        write_export(source, format, photos, scratch, detector)
    return Path(out)
