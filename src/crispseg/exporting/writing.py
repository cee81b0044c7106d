"""Writing each of a model's graphs in a runtime's format, and checking the result."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec import convert, structs
from torch import nn

from crispseg.datasets import Sample
from crispseg.detector_config import DETECTOR_CONFIG_FILE, DETECTOR_GRAPH, ConversionError
from crispseg.errors import CrispsegError
from crispseg.exporting.calibration import int8_plans
from crispseg.exporting.checks import check_graph, check_objects
from crispseg.inference.compiled_detector import (
    CONVERTIBLE_MODEL_TYPES,
    build_detector_graph,
    is_convertible,
)
from crispseg.inference.detectors import fetch_detector
from crispseg.inference.loading import assemble, load
from crispseg.inference.runtimes import Runtime, back_end, last_line
from crispseg.inference.runtimes.graph import Graph
from crispseg.model_folder import (
    EXPORT_FILE,
    GRAPH_SUFFIXES,
    GRAPHS,
    SETTINGS_FILE,
    Export,
    Folder,
    Int8Plan,
    Trained,
    checksum,
    write_json,
)
from crispseg.models.graphs import Input
from crispseg.models.stored import graph_names, stored_graph
from crispseg.progress import console, step

_DETR_GRAPHS = ("detr", "detr-adapted", "detr-head", "deblurrer")


def write_export(
    source: Folder,
    format: str,
    photos: Sequence[Sample],
    out: Path,
    detector: str | os.PathLike[str] | None = None,
) -> None:
    """Fill the empty folder `out`. Half of the `photos`, if any, calibrate int8; half check it."""
    names, plans = graph_names(source), {}
    if photos:
        with step(f"Calibrating int8 on {len(photos[::2])} photos."):
            plans = int8_plans(source, names, photos[::2])
    (out / GRAPHS).mkdir()
    if detector is not None:
        _write_detector(detector, format, out / GRAPHS)
        names = [name for name in names if name not in _DETR_GRAPHS]
    for name in names:
        with step(f"Exporting {name}."):
            _write_graph(source, name, plans.get(name), format, out / GRAPHS)

    checksums = {file.name: checksum(file) for file in sorted((out / GRAPHS).iterdir())}
    precision, settings = "int8" if photos else "float32", source.settings
    if isinstance(settings, Trained):
        settings = structs.replace(settings, int8=False)  # Its plan stays behind.
    record = {"format": format, "precision": precision, "checksums": checksums}
    write_json(out / EXPORT_FILE, convert(record, Export))
    write_json(out / SETTINGS_FILE, settings)
    if photos:
        with step(f"Comparing it with its source on {len(photos[1::2])} other photos."):
            exact = assemble(source, Runtime("cpu", "float32", pytorch=True))
            agreement = check_objects(load(out), exact, photos[1::2])
        console.print(f"Its masks have a mean IoU of {agreement:.3f} with the source's.")


def _write_graph(source: Folder, name: str, plan: Int8Plan | None, format: str, out: Path) -> None:
    network, inputs = stored_graph(source, name, plan)

    def check(graph: Graph) -> None:
        check_graph(name, graph, network, inputs, plan is not None)

    _write_network(name, network, inputs, check, format, out)


def _write_detector(detector: str | os.PathLike[str], format: str, out: Path) -> None:
    directory, name = fetch_detector(detector), os.fspath(detector)
    if not is_convertible(directory):
        raise CrispsegError(
            f"cannot export {name}: the model_type in its config.json must be one of "
            f"{', '.join(CONVERTIBLE_MODEL_TYPES)}"
        )
    with step(f"Exporting {name}."):
        try:
            network = build_detector_graph(directory, name)
            check = network.check_conversion
            _write_network(DETECTOR_GRAPH, network, network.inputs, check, format, out)
        except ConversionError as error:
            raise CrispsegError(f"cannot export {name} to {format}: {error}") from error
    write_json(out / DETECTOR_CONFIG_FILE, network.config)


def _write_network(
    name: str,
    network: nn.Module,
    inputs: Sequence[Input],
    check: Callable[[Graph], None],
    format: str,
    out: Path,
) -> None:
    runtime = back_end(format)
    files = [out / f"{name}{suffix}" for suffix in GRAPH_SUFFIXES[format]]
    try:
        runtime.write_graph(network, inputs, files[0])
        check(runtime.open_graph(*files))
    except CrispsegError, ImportError, OSError:
        raise
    except Exception as error:  # A backbone may use an operation that the format lacks.
        raise CrispsegError(
            f"cannot export {name} to {format}: {last_line(error)}; try the other format"
        ) from error
