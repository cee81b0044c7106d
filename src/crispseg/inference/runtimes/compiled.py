"""The cache of compiled graphs. A missing or damaged entry only means compiling again."""

import hashlib
import os
import zlib
from collections.abc import Iterable
from functools import cache
from importlib.metadata import distributions
from pathlib import Path

from platformdirs import user_cache_path

from crispseg.errors import CrispsegError
from crispseg.files import atomic
from crispseg.model_folder import INT8_FILE, SETTINGS_FILE, Folder
from crispseg.progress import console

_PACKAGE = Path(__file__).parents[2]
GRAPH_SOURCES = (
    "models/**/*.py",
    "detector_config.py",
    "inference/runtimes/openvino.py",
    "model_folder.py",
    "options.py",
    "structures/windows.py",
)
"""The modules that define graphs, their constants and their conversion."""


@cache
def _get_library_versions() -> list[str]:
    """Read from the metadata, since importing these libraries takes seconds."""
    names = ("timm", "torch", "torchvision")
    return [package.version for name in names for package in distributions(name=name)]


def entry(folder: Folder, name: str, *conditions: object) -> Path:
    """The cache path of one of a model directory's graphs."""
    files = (folder.weights(name), folder.path / INT8_FILE, folder.path / SETTINGS_FILE)
    return compute_entry_path(name, files, *conditions)


def compute_entry_path(name: str, files: Iterable[Path], *conditions: object) -> Path:
    """A path that changes with the content of `files`, the code, the libraries and `conditions`."""
    digest = hashlib.sha256(repr((conditions, _get_library_versions())).encode())
    sources = [file for pattern in GRAPH_SOURCES for file in sorted(_PACKAGE.glob(pattern))]
    for file in (*files, *sources):
        digest.update(file.read_bytes() if file.exists() else b"")
    home = os.environ.get("CRISPSEG_CACHE") or user_cache_path("crispseg", appauthor=False)
    return Path(home) / f"{name}-{digest.hexdigest()[:20]}.blob"


def _checksum(blob: bytes) -> bytes:
    return zlib.crc32(blob).to_bytes(4)


def read(path: Path) -> bytes | None:
    try:
        with path.open("rb") as file:
            checksum, blob = file.read(4), file.read()
    except OSError:
        return None
    return blob if blob and checksum == _checksum(blob) else None


def write(path: Path, blob: bytes) -> None:
    try:
        with atomic(path) as scratch:
            scratch.write_bytes(_checksum(blob) + blob)
    except CrispsegError as error:
        console.print(f"warning: {error}. Set CRISPSEG_CACHE to a folder to compile only once")
