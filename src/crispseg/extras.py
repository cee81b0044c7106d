"""Packages that may be absent: the extras, and most others where only an export is run."""

from collections.abc import Iterator
from contextlib import contextmanager

from crispseg.errors import CrispsegError

_INSTALLS = {
    "onnx": "onnx onnxscript",
    # Without --no-deps, it would put OpenCV's desktop build over ours, which fails on most servers.
    "trackers": "supervision && pip install --no-deps trackers",
}


@contextmanager
def needing_packages(task: str) -> Iterator[None]:
    """Turn a missing module into the command that installs it."""
    try:
        yield
    except ModuleNotFoundError as error:
        missing = str(error.name).partition(".")[0]
        command = f"pip install {_INSTALLS.get(missing, missing)}"
        raise CrispsegError(f"{task} needs {missing}; run: {command}") from error
