"""Opening a model."""

import os
from dataclasses import replace
from functools import partial

from msgspec import structs

from crispseg.errors import CrispsegError
from crispseg.inference.coco_detector import BundledDetector
from crispseg.inference.compiled_detector import has_exported_detector
from crispseg.inference.detectors import Detector, OtherDetector, SharedDetr
from crispseg.inference.finding import find_folder
from crispseg.inference.model import Model
from crispseg.inference.pipelines.prompted import Prompted
from crispseg.inference.pipelines.table import PIPELINES
from crispseg.inference.runtimes import Runtime
from crispseg.model_folder import DETR, Folder, ModelFolder, TrainedFolder

SMALLEST_SIZE, LARGEST_SIZE = 64, 2048


def load(
    model: str | os.PathLike[str] | None = None,
    *,
    detector: str | os.PathLike[str] | None = None,
    size: int | None = None,
    device: str | None = None,
    precision: str | None = None,
) -> Model:
    """Return a model that is ready to predict. The first call downloads and compiles it.

    Args:
        model: A model directory, an export or `hf:OWNER/NAME`. By default the bundled model.
        detector: The directory or repository of a transformers detector, which replaces DETR.
        size: Inference resolution in pixels. Larger values detect smaller objects, more slowly.
        device: `cpu`, `cuda`, `cuda:N` or `mps`. By default a GPU if there is one.
        precision: `int8` or `float32`, by default the device's faster one; on CUDA also `float16`.
    """
    if size is not None and not SMALLEST_SIZE <= size <= LARGEST_SIZE:
        raise CrispsegError(f"size must be from {SMALLEST_SIZE} to {LARGEST_SIZE}, not {size}")
    folder = find_folder(model, detector)
    runtime = Runtime.for_folder(folder, device, precision)
    if isinstance(folder, TrainedFolder) and not (folder.export or folder.settings.int8):
        if precision == "int8":
            raise CrispsegError(f"{folder.path} has no int8 ranges; use float32")
        if runtime.precision == "int8":
            runtime = replace(runtime, precision="float32")
    return assemble(folder, runtime, size, detector)


def assemble(
    folder: Folder,
    runtime: Runtime,
    size: int | None = None,
    detector: str | os.PathLike[str] | None = None,
) -> Model:
    """The folder's model, on the graphs that `runtime` gives."""
    if isinstance(folder, TrainedFolder):
        model = _trained(folder, runtime, size)
    else:
        model = _build_prompted_model(folder, runtime, size, detector)
    model.training_images = folder.settings.training_images
    return model


def _build_prompted_model(
    folder: ModelFolder, runtime: Runtime, size: int | None, detector: str | os.PathLike[str] | None
) -> Model:
    finder: Detector
    if folder.settings.detector != "detr":
        finder = BundledDetector(folder, runtime)
    elif detector in (None, DETR) and not has_exported_detector(folder):
        finder = SharedDetr(folder, runtime, deblur=detector is None)
    else:
        finder = OtherDetector(detector, folder, runtime)
    refiner = runtime.load(folder, "refiner")
    pipeline = Prompted(folder.settings, finder, refiner, size or folder.settings.size)
    return Model(pipeline, runtime, folder if folder.export else None, needs_mask_nms=False)


def _trained(folder: TrainedFolder, runtime: Runtime, size: int | None) -> Model:
    settings, options = folder.settings, folder.settings.options
    if size:
        long_side = round(options.long_side * size / options.size)
        options = structs.replace(options, short_side=round(0.75 * size), long_side=long_side)
    settings = structs.replace(settings, options=options)
    pipeline = PIPELINES[options.arch](settings, partial(runtime.load, folder))
    return Model(pipeline, runtime, channels=settings.image_channels)
