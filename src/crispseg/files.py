"""Atomic file writes."""

import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path

from crispseg.errors import CrispsegError, explained

SCRATCH = ".crispseg-scratch-"
_ABANDONED = 24 * 3600  # Seconds. A younger scratch file may be another process's.


@contextmanager
def atomic(path: Path, durable: bool = False) -> Iterator[Path]:
    """Yield a scratch path with `path`'s suffix, which replaces `path` if the block succeeds.

    A `durable` file reaches the disk first, so that a power cut leaves the old one or the new.
    """
    scratch = path.with_name(f"{SCRATCH}{uuid.uuid4().hex}{path.suffix}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _tidy_once(path.parent.absolute())
        try:
            yield scratch
            if durable:
                with scratch.open("rb+") as file:
                    os.fsync(file.fileno())
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise CrispsegError(f"cannot write {path}: {explained(error)}") from error


def remove_scratch(folder: Path, age: float = 0) -> None:
    """Delete what `atomic` left in a folder when it was killed, at least `age` seconds ago."""
    for file in folder.glob(f"{SCRATCH}*"):
        with suppress(OSError):  # It may be gone already, or another user's.
            if not age or time.time() - file.stat().st_mtime > age:
                file.unlink()


@lru_cache
def _tidy_once(folder: Path) -> None:
    remove_scratch(folder, _ABANDONED)
