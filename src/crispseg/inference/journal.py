"""A job's finished work, a line an item, from which it is resumed and its results are merged.

Each process of each run appends to a log of its own, which begins with the run's options. A line
carries a checksum, so one that a kill cut short only means doing that item again.
"""

import hashlib
import json
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import takewhile
from pathlib import Path
from typing import IO, Any

from filelock import FileLock, Timeout

from crispseg.errors import CrispsegError

FOLDER = ".crispseg-job"

Record = dict[str, Any]


def fingerprint(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:24]


def stamp(file: Path) -> tuple[int, int] | None:
    """What changes when a file does, and costs no reading."""
    try:
        status = file.stat()
    except OSError, ValueError:
        return None
    return status.st_size, status.st_mtime_ns


class Journal:
    """Only the leading process calls anything but `log`."""

    def __init__(self, out: Path, options: dict[str, Any]) -> None:
        self._out, self.folder = out, out / FOLDER
        self._options = _drop_unset(json.loads(json.dumps(options)))  # As they will be read back.
        self._unused: list[Path] = []

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.folder.mkdir(exist_ok=True)
        try:
            held = FileLock(self.folder / "lock").acquire(blocking=False)
        except Timeout as error:
            raise CrispsegError(
                f"another job is writing to {self._out}; wait for it, or choose another --out"
            ) from error
        with held:
            yield

    def begin(self, resume: bool) -> int:
        """Choose the earlier logs that count, and return this run's number.

        None is deleted yet, so a run that forgot `resume` can be stopped and given it.
        """
        logs = self._logs()
        headed = [(log, options) for log in logs[::-1] if (options := _options_of(log))]
        if resume and headed and (earlier := headed[0][1]) != self._options:
            name = next(
                x for x in earlier | self._options if earlier.get(x) != self._options.get(x)
            )
            raise CrispsegError(
                f"the job in {self._out} was started with {name} {earlier.get(name)!r}, not "
                f"{self._options.get(name)!r}; repeat its options, or drop --resume to start again"
            )
        # A run with other options has replaced files that the runs before it wrote.
        kept = {log for log, _ in takewhile(lambda x: resume and x[1] == self._options, headed)}
        self._unused = [log for log in logs if log not in kept]
        return int(logs[-1].name[:6]) + 1 if logs else 1

    @contextmanager
    def log(self, run: int, rank: int) -> Iterator[Callable[[str, Record, bool], None]]:
        """Yield `add(key, record, done)`. An item that is not `done` is tried again on resuming."""
        files: list[IO[bytes]] = []

        def add(key: str, record: Record, done: bool) -> None:
            if not files:  # Only now, so that a run with no results outdates no other.
                path = self.folder / f"{run:06}-{rank}.log"
                files.append(stack.enter_context(path.open("xb")))
                files[0].write(_line(json.dumps(self._options)))
            files[0].write(_line(f"{key} {done:d} {json.dumps(record, separators=(',', ':'))}"))
            files[0].flush()

        with ExitStack() as stack:
            yield add

    def pending(self, keys: Sequence[str]) -> list[int]:
        """The indices in `keys` of the items that are not done, or whose files were deleted."""
        index = self._index()
        done = {
            keys[row]
            for row, record in self.records(keys)
            if index[keys[row]][2]
            and all((self._out / name).exists() for name in record.get("files", ()))
        }
        return [row for row, key in enumerate(keys) if key not in done]

    def records(self, keys: Sequence[str]) -> Iterator[tuple[int, Record]]:
        """Each item's place in `keys` and its newest record, in that order, whoever made it."""
        index = self._index()
        for row, key in enumerate(keys):
            if key in index:
                log, offset, _ = index[key]
                with log.open("rb") as file:
                    file.seek(offset)
                    yield row, json.loads(file.readline().split(b" ", 3)[3])

    def prune(self) -> None:
        """Delete the logs of the runs that this one replaces."""
        for log in self._unused:
            log.unlink()

    def _logs(self) -> list[Path]:
        return sorted(self.folder.glob(f"{'[0-9]' * 6}-*.log"))

    def _index(self) -> dict[str, tuple[Path, int, bool]]:
        index = {}
        for log in (log for log in self._logs() if log not in self._unused):
            with log.open("rb") as file:
                offset = len(file.readline())
                for line in file:
                    if text := _checked(line):
                        key, done, _ = text.split(b" ", 2)
                        index[key.decode()] = log, offset, done == b"1"
                    offset += len(line)
        return index


def _line(text: str) -> bytes:
    return b"%08x %s\n" % (zlib.crc32(text.encode()), text.encode())


def _checked(line: bytes) -> bytes | None:
    text = line[9:-1]
    return text if line.endswith(b"\n") and line[:8] == b"%08x" % zlib.crc32(text) else None


def _options_of(log: Path) -> dict[str, Any]:
    with log.open("rb") as file:
        return _drop_unset(json.loads(_checked(file.readline()) or "{}"))


def _drop_unset(options: dict[str, Any]) -> dict[str, Any]:
    """An option that is None equals one that the release which wrote the log did not have."""
    return {name: value for name, value in options.items() if value is not None}
