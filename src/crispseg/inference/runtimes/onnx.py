"""Exported graphs in ONNX Runtime, on the CPU."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from numpy.typing import NDArray

from crispseg.inference.runtimes.graph import Graph
from crispseg.inference.runtimes.threads import get_thread_limit

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Otherwise it reports each model to its maker.
import onnxruntime as ort

if TYPE_CHECKING:
    from torch import nn

    from crispseg.models.graphs import Input

ort.disable_telemetry_events()  # Some Windows builds ignore the variable.

OPSET = 18
_INPUT = "input"


class OnnxGraph(Graph):
    def __init__(self, file: Path) -> None:
        options = ort.SessionOptions()
        # Its default ignores the process's limits, and pins a thread to every core of the machine.
        options.intra_op_num_threads = get_thread_limit()
        # Each graph has its own threads, which must not spin while the next graph runs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.log_severity_level = 3
        self._session = ort.InferenceSession(file, options, ["CPUExecutionProvider"])
        inputs = self._session.get_inputs()
        # The file lacks any input that the network does not read.
        self._places = {x.name: int(x.name.removeprefix(_INPUT)) for x in inputs}
        self.batch = inputs[0].shape[0]

    def __call__(self, *inputs: NDArray) -> list[NDArray]:
        return self._session.run(None, {name: inputs[at] for name, at in self._places.items()})


open_graph = OnnxGraph


def write_graph(network: nn.Module, inputs: Sequence[Input], file: Path) -> None:
    import onnxscript  # noqa: F401  PyTorch's own error for its absence names no module.
    import torch

    from crispseg.models.tracing import prepare_export

    with prepare_export(network, inputs) as arguments:
        program = torch.onnx.export(
            network,
            **arguments,
            input_names=[f"{_INPUT}{index}" for index in range(len(inputs))],
            opset_version=OPSET,
            optimize=False,  # It takes minutes on dynamic shapes; ONNX Runtime optimizes on load.
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Debugging records, which only enlarge the file.
    program.save(file, external_data=False)
