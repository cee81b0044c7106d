"""The rule for writing: inside the output directory, and only over the writer's own output.

A hidden manifest holds the digest and the owner of each file written. A file is replaced only by
its owner, and only while it matches its digest. So a prediction never replaces ground truth, and
a prediction that the user has corrected counts as ground truth.
"""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path

from crispseg.datasets.listing import Listing
from crispseg.datasets.parsing import head
from crispseg.datasets.splits import parse_split_name
from crispseg.errors import CrispsegError, explained, one_line
from crispseg.files import atomic
from crispseg.media.discovery import INCOMPLETE_MARKER, mark_results_folder

LEDGER = ".crispseg-written"
LOCK_FILE = ".crispseg-lock"
PREDICTIONS_FILE = "predictions.json"
GENERATOR = "crispseg"
"""The value of `info.generator` in the COCO files that this package writes."""

RESULT = "result"
"""The owner of files that hold no annotations: overlays, tables and reports."""
PREDICTION = "prediction"
"""The owner of annotation files that hold a model's output."""
UNKNOWN_OWNER = ""
"""The owner of manifest entries that predate owners. They may be ground truth."""


def get_dataset_owner(*source: object) -> str:
    """Return the owner of ground truth that is derived from `source`."""
    return f"dataset-{hashlib.sha256(ascii(source).encode()).hexdigest()[:8]}"


class ProtectedFileError(CrispsegError):
    """The target exists and is not the writer's own unmodified output."""


class OutputFolder:
    """A directory in which `owner` may create files, and replace its own unmodified ones."""

    def __init__(self, path: Path, owner: str = RESULT) -> None:
        self.path, self.owner = path, owner
        self.replaces_unknown_owner = owner != PREDICTION
        self.written_names: list[str] = []
        """The files written since the caller last cleared this list."""
        with self.reporting(LEDGER):
            path.mkdir(parents=True, exist_ok=True)
            self._owners = _read_manifest(path)

    def reserve(self, name: str) -> None:
        """Refuse now, before any work is done, a file that `file` would refuse later."""
        target = self._resolve_name(name)
        with self.reporting(name):
            if not target.exists():
                return
            owner = self._owners.get(_digest(name, target))
        if owner is None:
            reason = "is not an earlier run's untouched output"
        elif owner == self.owner or (owner == UNKNOWN_OWNER and self._replaces_unknown(name)):
            return
        else:
            reason = "was written by another command or from another dataset"
        raise ProtectedFileError(
            one_line(
                f"{target} exists and {reason}, so it was kept; choose another --out or move it "
                "away"
            )
        )

    def get_owner(self, file: Path) -> str | None:
        """Return the owner of `file`, or None unless it is an earlier run's unmodified output."""
        file, directory = file.resolve(), self.path.resolve()
        if not (self._owners and file.is_relative_to(directory) and os.access(file, os.R_OK)):
            return None
        return self._owners.get(_digest(file.relative_to(directory).as_posix(), file))

    def wrote(self, file: Path) -> bool:
        """Whether `file` is an earlier run's untouched output."""
        return self.get_owner(file) is not None

    @contextmanager
    def file(self, name: str) -> Iterator[Path]:
        """Yield a temporary path, which becomes `name` if the block succeeds."""
        self.reserve(name)
        with atomic(self.path / name) as temporary_path:
            yield temporary_path
            self.reserve(name)  # The user may have saved a file of this name in the meantime.
            self._record(name, temporary_path)
        self.written_names.append(name)

    def write(self, name: str, text: str) -> None:
        with self.file(name) as temporary_path:
            temporary_path.write_bytes(text.encode(errors="replace"))

    @contextmanager
    def reporting(self, name: str) -> Iterator[None]:
        """Turn a full or read-only disk into our own error."""
        try:
            yield
        except OSError as error:
            message = f"cannot write {error.filename or self.path / name}: {explained(error)}"
            raise CrispsegError(one_line(message)) from error

    def _replaces_unknown(self, name: str) -> bool:
        return self.replaces_unknown_owner or name == PREDICTIONS_FILE

    def _resolve_name(self, name: str) -> Path:
        target = self.path / name
        if not _normalize_path(target).is_relative_to(_normalize_path(self.path)):
            raise CrispsegError(one_line(f"{name} would be written outside {self.path}"))
        return target

    def _record(self, name: str, contents: Path) -> None:
        """Call before the rename: after a crash in between, either version may be replaced."""
        digest = _digest(name, contents)
        if self._owners.get(digest) != self.owner:
            with (self.path / LEDGER).open("ab") as manifest:
                manifest.write(f"\n{self.owner}:{digest}".encode())


def is_prediction(file: Path) -> bool:
    """Whether `file` is `predict`'s unmodified output, or an unmodified `predictions.json`."""
    file = _normalize_path(file)
    is_summary = file.name == PREDICTIONS_FILE
    with suppress(OSError):
        for directory in file.parents:
            if owners := _read_manifest(directory):
                owner = owners.get(_digest(file.relative_to(directory).as_posix(), file))
                if owner is not None or is_summary:
                    return owner == PREDICTION or (is_summary and owner is not None)
            if is_summary:  # It was copied without the hidden manifest.
                return f'"generator":"{GENERATOR}"'.encode() in head(file)
    return False


def select_ground_truth_claims(claims: dict[str, list[Path]]) -> dict[str, list[Path]]:
    """Drop from each format's files the predictions that would make a dataset ambiguous.

    `predictions.json` yields to any other annotations, and a format that holds only predictions
    yields to one that holds ground truth.
    """
    per_image = {
        name: remaining
        for name, files in claims.items()
        if (remaining := [x for x in files if x.name != PREDICTIONS_FILE or not is_prediction(x)])
    }
    if len(per_image) < 2:
        return per_image or claims
    ground_truth = {
        name: files for name, files in per_image.items() if not all(map(is_prediction, files))
    }
    return ground_truth or per_image


def require_complete(path: str | os.PathLike[str]) -> None:
    """Raise if `path` is, or is inside, a dataset whose writing was interrupted."""
    path = _normalize_path(Path(path))
    for directory in (path, *path.parents):
        if os.path.exists(directory / INCOMPLETE_MARKER):  # noqa: PTH110
            raise CrispsegError(
                one_line(f"{directory} is incomplete; repeat the command that was writing it")
            )


def exclude_from_parent(directory: Path) -> bool:
    """Hide a new or empty output `directory` from searches of its parents; return if it did.

    Results inside a dataset are then not read as part of it.
    """
    with suppress(OSError):  # The writers report it.
        directory.mkdir(parents=True, exist_ok=True)
        # A directory such as `labels` is read through its parent, so it must stay visible.
        if not any(directory.glob("[!.]*")) and Listing(directory).root == directory:
            mark_results_folder(directory)
            return True
    return False


def prepare_prediction_directory(directory: Path) -> None:
    """As `exclude_from_parent`, but a directory named as a split is meant as part of a dataset."""
    if parse_split_name(directory.name) is None:
        exclude_from_parent(directory)


def _normalize_path(path: Path) -> Path:
    return Path(os.path.normpath(path.absolute()))


def _read_manifest(directory: Path) -> dict[str, str]:
    """Return the owner of each digest."""
    try:
        status = (directory / LEDGER).stat()
    except FileNotFoundError, NotADirectoryError:
        return {}
    return _parse_manifest(directory.absolute() / LEDGER, status.st_size, status.st_mtime_ns)


@lru_cache(maxsize=8)
def _parse_manifest(file: Path, _size: int, _modified: int) -> dict[str, str]:
    entries = (entry.rpartition(":") for entry in file.read_text("ascii", "replace").split())
    return {digest: owner for owner, _, digest in entries}


def _digest(name: str, file: Path) -> str:
    with file.open("rb") as stream:
        digest = hashlib.file_digest(stream, lambda: hashlib.sha256(os.fsencode(name) + b"\0"))
    return digest.hexdigest()[:24]
