"""Comparing a converted graph with its PyTorch source, at input sizes other than the exported one.

`torch.export` records one branch of each size-dependent condition, so a conversion can succeed and
still be wrong at other sizes.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from crispseg.errors import CrispsegError
from crispseg.inference.runtimes import compiled, last_line
from crispseg.inference.runtimes.graph import Graph
from crispseg.inference.runtimes.pytorch import TorchGraph
from crispseg.models.backbones.pretrained import make_backbone
from crispseg.models.graphs import Input
from crispseg.models.networks.base import PHOTO
from crispseg.models.tracing import examples
from crispseg.options import SHIPPED_BACKBONE
from crispseg.progress import step

STRETCHES = ((0.75, 1.25), (1.75, 1.0))
"""A wide and a tall input, with odd and even multiples of the coarsest stride."""
FLOAT_ERROR = 1e-3
"""The largest mean absolute error of a float32 output, as a fraction of its mean magnitude."""


def compute_graph_error(converted: Graph, network: nn.Module, inputs: Sequence[Input]) -> float:
    """The largest relative error of any output. It is infinite for a wrong shape or a NaN."""
    source, errors = TorchGraph(network, "cpu"), []
    for stretch in STRETCHES:
        arrays = [example.numpy() for example in examples(inputs, stretch)]
        outputs, references = converted(*arrays), source(*arrays)
        if [x.shape for x in outputs] != [x.shape for x in references]:
            return np.inf
        for output, reference in zip(outputs, references, strict=True):
            difference = np.abs(np.subtract(output, reference, dtype=np.float64)).mean()
            errors.append(difference / (np.abs(reference).mean() + 1e-3))
    return float(np.nan_to_num(np.max(errors), nan=np.inf, posinf=np.inf))


def check_compiled_backbone(name: str) -> None:
    """Raise unless the timm backbone `name` gives the same features in OpenVINO as in PyTorch.

    A pass is recorded in the compile cache, so that later runs skip the conversion.
    """
    if name == SHIPPED_BACKBONE:
        return
    from crispseg.inference.runtimes import openvino

    entry = compiled.compute_entry_path("backbone", (), name, *openvino.get_compile_target())
    if compiled.read(entry):
        return
    with torch.random.fork_rng([]):
        backbone = make_backbone(name, pretrained=False).eval().requires_grad_(False)
    problem = f"backbone {name!r} does not compile correctly"
    remedy = "choose another, such as resnet18"
    with step(f"Checking that {name} compiles correctly."):
        try:
            graph = openvino.OpenVinoGraph(openvino.compile_network(backbone, (PHOTO,), "backbone"))
            relative_error = compute_graph_error(graph, backbone, (PHOTO,))
        except CrispsegError:
            raise
        except Exception as error:  # The exporter's and converter's errors share no narrower base.
            raise CrispsegError(f"{problem}: {last_line(error)}; {remedy}") from error
    if relative_error > FLOAT_ERROR:
        raise CrispsegError(f"{problem}: its features in OpenVINO differ from PyTorch's; {remedy}")
    compiled.write(entry, name.encode())
