"""D-FINE, RT-DETRv2 and RF-DETR without PyTorch: from the compile cache, or from an export."""

from contextlib import suppress
from importlib.metadata import distributions
from pathlib import Path
from typing import TYPE_CHECKING

import cv2
import msgspec
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from crispseg.detector_config import (
    DETECTOR_CONFIG_FILE,
    DETECTOR_GRAPH,
    ConversionError,
    DetectorConfig,
)
from crispseg.errors import CrispsegError
from crispseg.inference.runtimes import Runtime, compiled, last_line
from crispseg.inference.runtimes.graph import Graph
from crispseg.model_folder import GRAPHS, Folder
from crispseg.progress import step

if TYPE_CHECKING:
    from crispseg.models.detectors.convertible import DetectorGraph

CONVERTIBLE_MODEL_TYPES = ("d_fine", "rf_detr", "rt_detr_v2")
_CHECKPOINT_PATTERNS = ("*.json", "*.safetensors", "pytorch_model*.bin")


class CompiledDetector:
    """A converted graph, with the resize and the top-k selection of its image processor."""

    def __init__(self, graph: Graph, config: DetectorConfig) -> None:
        self._graph, self._config, self.names = graph, config, config.names

    def __call__(self, image: NDArray[np.uint8], conf: float) -> tuple[NDArray, NDArray, NDArray]:
        """Return (K, 4) normalized xyxy boxes, (K,) scores and (K,) keys of `names`."""
        scores, boxes = self._graph(resize_input(image, self._config)[None])
        # As many (query, class) pairs as there are queries, so one query can give several classes.
        indices = np.argpartition(-scores, len(boxes) - 1, axis=None)[: len(boxes)]
        indices = indices[scores.flat[indices] > conf]
        indices = indices[np.argsort(-scores.flat[indices], kind="stable")]
        queries, labels = np.divmod(indices, scores.shape[1])
        centers, half_sizes = boxes[queries, :2], boxes[queries, 2:] / 2
        corners = np.hstack((centers - half_sizes, centers + half_sizes))
        return corners, scores[queries, labels], labels


def resize_input(image: NDArray[np.uint8], config: DetectorConfig) -> NDArray:
    """Return the float32 (height, width, 3) input, in 0..255. The graph normalizes it."""
    size = config.input_size[::-1]
    if config.antialias:
        resized = Image.fromarray(image).resize(size, Image.Resampling.BILINEAR)
        return np.asarray(resized).astype(np.float32)
    return cv2.resize(image.astype(np.float32), size, interpolation=cv2.INTER_LINEAR)


def is_convertible(directory: Path) -> bool:
    """Whether the checkpoint's `model_type` is supported. transformers reports a bad config."""
    with suppress(OSError, msgspec.DecodeError):
        config = msgspec.json.decode((directory / "config.json").read_bytes(), type=dict)
        return config.get("model_type") in CONVERTIBLE_MODEL_TYPES
    return False


def build_detector_graph(directory: Path, name: str) -> DetectorGraph:
    from crispseg.models.detectors.convertible import DetectorGraph
    from crispseg.models.detectors.pretrained import PretrainedDetector

    return DetectorGraph(PretrainedDetector(directory, name, "cpu"))


def load_compiled_detector(directory: Path, name: str) -> CompiledDetector:
    """Only a cache miss imports transformers, whose resolved settings are cached too."""
    from crispseg.inference.runtimes.openvino import get_compile_target, read_cached_graph

    files = [file for pattern in _CHECKPOINT_PATTERNS for file in sorted(directory.glob(pattern))]
    versions = [package.version for package in distributions(name="transformers")]
    try:
        entry = compiled.compute_entry_path(DETECTOR_GRAPH, files, versions, *get_compile_target())
    except OSError as error:
        raise CrispsegError(f"cannot read {error.filename}: {error.strerror}") from error
    config_entry = entry.with_stem(f"{entry.stem}-config")
    if (config := compiled.read(config_entry)) and (
        graph := read_cached_graph(entry, DETECTOR_GRAPH)
    ):
        return CompiledDetector(graph, msgspec.json.decode(config, type=DetectorConfig))
    network = build_detector_graph(directory, name)
    with step(f"Compiling {name} for this processor, once."):
        graph = _compile_graph(network, entry)
    compiled.write(config_entry, msgspec.json.encode(network.config))
    return CompiledDetector(graph, network.config)


def _compile_graph(network: DetectorGraph, entry: Path) -> Graph:
    from crispseg.inference.runtimes import openvino

    try:
        model = openvino.compile_network(network, network.inputs, DETECTOR_GRAPH)
        network.check_conversion(graph := openvino.OpenVinoGraph(model))
    except CrispsegError:
        raise
    except Exception as error:  # A checkpoint's options may need an unsupported operator.
        raise ConversionError(last_line(error)) from error
    openvino.write_cached_graph(entry, model)
    return graph


def has_exported_detector(folder: Folder) -> bool:
    return folder.export is not None and DETECTOR_CONFIG_FILE in folder.export.checksums


def open_exported_detector(folder: Folder, runtime: Runtime) -> CompiledDetector:
    assert folder.export
    file = folder.export.verify_file(folder.path / GRAPHS / DETECTOR_CONFIG_FILE)
    config = msgspec.json.decode(file.read_bytes(), type=DetectorConfig)
    return CompiledDetector(runtime.load(folder, DETECTOR_GRAPH), config)
