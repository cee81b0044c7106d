"""Shared fixtures. Property-based tests draw the same examples on every run and are never timed."""

from dataclasses import replace
from functools import cache

import pytest
from hypothesis import HealthCheck, settings

import crispseg
from crispseg.inference.runtimes import Runtime
from crispseg.model_folder import TrainedFolder

settings.register_profile(
    "crispseg",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("crispseg")


@pytest.fixture(scope="session", autouse=True)
def compile_cache(tmp_path_factory, worker_id):
    """A new cache for each run, which its workers and subprocesses share."""
    root = tmp_path_factory.getbasetemp()
    directory = (root if worker_id == "master" else root.parent) / "compiled"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CRISPSEG_CACHE", str(directory))
        yield directory


@pytest.fixture
def skip_compilation(monkeypatch):
    """Returns a function that makes a trained model's named graphs, or all, run in PyTorch.

    A conversion takes seconds, so each distinct graph is converted in only one or two tests.
    """
    load = Runtime.load

    def use_pytorch(*names):
        def load_graph(runtime, source, name):
            if isinstance(source, TrainedFolder) and (name in names or not names):
                runtime = replace(runtime, pytorch=True)
            return load(runtime, source, name)

        monkeypatch.setattr(Runtime, "load", load_graph)

    return use_pytorch


@pytest.fixture(scope="session")
def model(compile_cache):
    """The bundled `detr`, whichever is the default. It downloads DETR the first time."""
    return crispseg.load("detr", device="cpu")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives the folder of an architecture's untrained model, which is made once."""
    from tests.tiny import write_model

    return cache(lambda arch: write_model(tmp_path_factory.mktemp(arch), arch))


@pytest.fixture(scope="session")
def exported(tiny, tmp_path_factory):
    """Returns the directory of an untrained model's export, which is written once."""

    @cache
    def export_model(arch, format):
        return crispseg.export(tiny(arch), format=format, out=tmp_path_factory.mktemp(format))

    return export_model


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keep the tests that share a costly fixture in one worker."""
    groups = {"training": "runs", "exporting": "exports", "inference": "model", "cli": "model"}
    for item in items:
        if group := groups.get(item.path.parent.name):
            item.add_marker(pytest.mark.xdist_group(group))
