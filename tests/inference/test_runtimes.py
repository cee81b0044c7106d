"""Thread limits, forked processes and the compile cache."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from torch import nn

import crispseg
from crispseg.inference.runtimes import compiled, openvino
from crispseg.inference.runtimes.threads import get_thread_limit
from crispseg.model_folder import SHIPPED, Int8Plan, open_folder
from crispseg.models.quantization import quantize

PACKAGE = Path(crispseg.__file__).parent


@pytest.mark.parametrize(
    ("variable", "expected"), [("3", 3), ("2,1", 2), ("64", 8), ("", 8), ("0", 8), ("many", 8)]
)
def test_omp_num_threads_only_lowers_the_thread_limit(monkeypatch, variable, expected):
    monkeypatch.setattr(cv2, "getNumberOfCPUs", lambda: 8)
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    assert get_thread_limit() == expected


@pytest.mark.parametrize("name", ["image", "head"])
@pytest.mark.parametrize(("variable", "cpu_quota"), [("1", 8), ("", 1)])
def test_openvino_respects_the_thread_limit(monkeypatch, name, variable, cpu_quota):
    monkeypatch.setattr(cv2, "getNumberOfCPUs", lambda: cpu_quota)
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    model = openvino.compile_network(nn.ReLU(), [((1, 4), torch.float32)], name)
    assert model.get_property("INFERENCE_NUM_THREADS") == model.get_property("NUM_STREAMS") == 1


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_openvino_raises_in_a_forked_child(tmp_path):
    parameter = openvino.ov.opset13.parameter([1, 4], np.float32)
    model = openvino.ov.Model([openvino.ov.opset13.relu(parameter)], [parameter])
    openvino.ov.save_model(model, tmp_path / "head.xml")
    script = """
import os, signal, sys
from pathlib import Path
import numpy as np
from crispseg.errors import CrispsegError
from crispseg.inference.runtimes.openvino import open_graph

files, values = (Path("head.xml"), Path("head.bin")), np.ones((1, 4), np.float32)
graph = open_graph(*files)
graph.map(values)
for call in lambda: graph(values), lambda: graph.map(values), lambda: open_graph(*files):
    if not os.fork():
        signal.alarm(10)  # Ends a deadlocked child.
        try:
            call()
        except CrispsegError as error:
            print(error, flush=True)
        os._exit(0)
    os.wait()
print(graph.map(values)[0].sum())
"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert output.count("forked after a model was loaded") == 3
    assert output.endswith("4.0\n")


def test_int8_layers_compile_to_integer_kernels_at_any_size():
    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.linear = nn.Conv2d(16, 64, 3), nn.Linear(64, 64)

        def forward(self, features):
            return (self.linear(self.conv(features).relu().flatten(2).transpose(1, 2)),)

    torch.manual_seed(0)
    network = Network().eval().requires_grad_(False)
    quantize(network, Int8Plan({"conv": (0, 1), "linear": (0, 2)}, {}, ["conv", "linear"]))
    model = openvino.compile_network(network, [((1, 16, -8, -8), torch.float32)], "image")
    precisions = {
        node.rt_info["layerType"].astype(str): node.rt_info["runtimePrecision"].astype(str)
        for node in model.get_runtime_model().get_ops()
    }
    assert precisions["Convolution"] == precisions["FullyConnected"] == "u8"
    features = torch.rand(1, 16, 7, 11)
    np.testing.assert_allclose(model(features.numpy())[0], network(features)[0], atol=0.01)


def test_the_cache_key_changes_with_a_library_version(monkeypatch):
    before = compiled.entry(open_folder(SHIPPED), "refiner")
    assert len(compiled._get_library_versions()) >= 3
    monkeypatch.setattr(compiled, "_get_library_versions", lambda: ["0"])
    assert compiled.entry(open_folder(SHIPPED), "refiner") != before


def test_the_cache_key_covers_every_module_that_the_networks_import():
    imported = {
        node.module.removeprefix("crispseg.")
        for file in PACKAGE.glob("models/**/*.py")
        for node in ast.walk(ast.parse(file.read_bytes()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("crispseg.")
    }
    covered = {
        ".".join(file.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__")
        for pattern in compiled.GRAPH_SOURCES
        for file in PACKAGE.glob(pattern)
    }
    assert imported - covered <= {"errors", "hub", "structures.coco_classes"}
