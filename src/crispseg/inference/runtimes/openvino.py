"""Graphs in OpenVINO. Each is compiled once, for all photo sizes, and kept in the cache."""

import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING

import cv2
from numpy.typing import NDArray

from crispseg.errors import CrispsegError
from crispseg.inference.runtimes import compiled
from crispseg.inference.runtimes.graph import Graph
from crispseg.inference.runtimes.threads import get_thread_limit
from crispseg.model_folder import Folder
from crispseg.progress import step

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"  # Otherwise the import reports to its maker.
import openvino as ov

if TYPE_CHECKING:
    from torch import nn

    from crispseg.models.graphs import Input

# The processor's default can be bfloat16, which would round box coordinates by whole pixels.
_CONFIG: dict[str, object] = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32"}
MOST_STREAMS = 8


@cache
def _create_core() -> tuple[ov.Core, int]:
    """The core, and the id of the process that has its threads."""
    return ov.Core(), os.getpid()


def _check_process() -> None:
    """A forked child inherits OpenVINO's thread pools without their threads, and would deadlock."""
    if _create_core()[1] != os.getpid():
        raise CrispsegError(
            "OpenVINO cannot run in a process forked after a model was loaded; call crispseg.load "
            'only after the fork, or use the multiprocessing start method "spawn" or "forkserver"'
        )


def _get_core() -> ov.Core:
    _check_process()
    return _create_core()[0]


class OpenVinoGraph(Graph):
    def __init__(self, model: ov.CompiledModel) -> None:
        streams = model.get_property("OPTIMAL_NUMBER_OF_INFER_REQUESTS")
        # One more, so that no stream waits while its next inputs are made.
        self._requests = [model.create_infer_request() for _ in range(streams + (streams > 1))]
        self.batch = model.inputs[0].get_partial_shape()[0].get_length()

    def __call__(self, *inputs: NDArray) -> list[NDArray]:
        _check_process()
        outputs = self._requests[0].infer(inputs, share_inputs=True, share_outputs=True)
        return list(outputs.to_tuple())

    def each(self, calls: Iterable[Sequence[NDArray]]) -> Iterator[list[NDArray]]:
        _check_process()
        running: deque[ov.InferRequest] = deque()

        def oldest() -> list[NDArray]:
            running[0].wait()
            return [tensor.data for tensor in running.popleft().output_tensors]

        try:
            for request, inputs in zip(cycle(self._requests), calls):
                request.start_async(inputs, share_inputs=True)
                running.append(request)
                if len(running) == len(self._requests):
                    yield oldest()
            while running:
                yield oldest()
        finally:  # After Ctrl-C, a busy request would refuse the next call.
            for request in running:
                request.wait()


def _config(name: str) -> dict[str, object]:
    config, thread_limit = dict(_CONFIG), get_thread_limit()
    if thread_limit < (os.process_cpu_count() or 1):
        # With pinning, every limited process would use the same first cores.
        config |= {"INFERENCE_NUM_THREADS": thread_limit, "ENABLE_CPU_PINNING": False}
    # A graph of one object or a few tiles is too small to parallelize, so each thread runs its own.
    if name.endswith(("head", "refiner", "judge", "prompt")):
        config["NUM_STREAMS"] = min(thread_limit, MOST_STREAMS)
    return config


def get_compile_target() -> tuple[str, str]:
    """A compiled graph is valid only for this OpenVINO version and these CPU features."""
    return ov.get_version(), cv2.getCPUFeaturesLine()


def read_cached_graph(entry: Path, name: str) -> Graph | None:
    if (blob := compiled.read(entry)) is None:
        return None
    return OpenVinoGraph(_get_core().import_model(blob, "CPU", _config(name)))


def write_cached_graph(entry: Path, model: ov.CompiledModel) -> None:
    compiled.write(entry, model.export_model().getvalue())


def load_graph(folder: Folder, name: str, int8: bool) -> Graph:
    entry = compiled.entry(folder, name, int8, *get_compile_target())
    if graph := read_cached_graph(entry, name):
        return graph
    from crispseg.inference.runtimes.pytorch import TorchGraph
    from crispseg.models.stored import stored_graph
    from crispseg.models.tracing import SizeDependentGraphError

    network, inputs = stored_graph(folder, name, folder.int8_plan(name) if int8 else None)
    try:
        with step(f"Compiling {name} for this processor, once."):
            model = compile_network(network, inputs, name)
    except SizeDependentGraphError:  # Format 1 models were trained without a backbone check.
        return TorchGraph(network, "cpu")
    write_cached_graph(entry, model)
    return OpenVinoGraph(model)


def open_graph(xml: Path, weights: Path) -> Graph:
    """An exported graph. It skips the cache, so that it also runs where nothing can be written."""
    model = _get_core().read_model(xml, weights)
    return OpenVinoGraph(_get_core().compile_model(model, "CPU", _config(xml.stem)))


def write_graph(network: nn.Module, inputs: Sequence[Input], xml: Path) -> None:
    model = _convert(network, inputs)
    try:
        ov.save_model(model, xml, compress_to_fp16=False)
    except RuntimeError as error:  # It does not pass on the system's reason.
        raise OSError("OpenVINO could not save a file, as happens on a full disk") from error


def compile_network(network: nn.Module, inputs: Sequence[Input], name: str) -> ov.CompiledModel:
    return _get_core().compile_model(_convert(network, inputs), "CPU", _config(name))


def _convert(network: nn.Module, inputs: Sequence[Input]) -> ov.Model:
    import torch

    from crispseg.models.tracing import prepare_export

    with prepare_export(network, inputs) as arguments:
        program = torch.export.export(network, **arguments)
    model = ov.convert_model(program)
    # The converter makes every dimension dynamic, and static ones select faster kernels.
    shapes = (ov.PartialShape([max(size, -1) for size in shape]) for shape, _ in inputs)
    model.reshape(dict(enumerate(shapes)))
    return model
