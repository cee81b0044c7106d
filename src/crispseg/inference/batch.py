"""What `predict` and `refine` share: dividing a job among processes, resuming it, merging it."""

import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from crispseg.errors import CrispsegError
from crispseg.files import remove_scratch
from crispseg.inference.journal import Journal, Record, fingerprint, stamp
from crispseg.inference.saving import Saver
from crispseg.media import describe_default_channels, new_results_folder, read_header
from crispseg.model_folder import GRAPHS
from crispseg.processes import Processes
from crispseg.progress import console, track

Origin = Iterable[str | os.PathLike[str] | None]
"""The folders or repositories that a model was loaded from."""

_WEIGHTS = (".safetensors", ".bin", ".onnx", ".xml")


class Done[Outcome](NamedTuple):
    row: int
    path: Path
    outcome: Outcome | CrispsegError | None
    """None announces an item whose files may be left unfinished, so that it no longer is done."""
    record: Record | None = None
    """What the files of the whole job need of this item."""


class Batch(ABC):
    """Each process writes its items' own files and a journal. The leader merges the journals."""

    _command: str
    _activity: str

    def __init__(
        self, out: str | os.PathLike[str] | None, resume: bool, processes: Processes
    ) -> None:
        if resume and out is None:
            raise CrispsegError("--resume needs --out, the folder of the job to continue")
        self.out = None if out is None else Path(out)
        self.saved = 0
        """The number of photos in `out`'s predictions.json, once the run has ended."""
        self.failed = 0
        """The number of files that could not be read or saved, by any process."""
        self._resume, self.processes = resume, processes

    @abstractmethod
    def _stems(self) -> list[str]:
        """The name of each item's files."""

    @abstractmethod
    def _keys(self) -> list[str]:
        """For each item, a text that changes if its result would."""

    @abstractmethod
    def _merge(self, saver: Saver, records: Iterator[tuple[int, Record]], whole: bool) -> None:
        """Write the files of the whole job. It is not `whole` if it was stopped."""

    def _begin(self, output_directory: Path) -> None:  # noqa: B027
        """Called in the leading process once it holds the directory's lock."""

    def _folder(self) -> Path:
        return self.out or new_results_folder(Path("runs"), self._command)

    def _run[Outcome](
        self,
        options: dict[str, Any],
        open_saver: Callable[[Path], Saver],
        work: Callable[[Saver, Sequence[int]], Generator[Done[Outcome]]],
    ) -> Generator[tuple[Path, Outcome | CrispsegError]]:
        processes, named = self.processes, self.out is not None
        if len(set(processes.gather(fingerprint(self._stems())))) > 1:
            raise CrispsegError("the processes see different files; give each the same ones")
        self.out = out = processes.by_leader(self._folder)
        saver, journal = open_saver(out), Journal(out, {"command": self._command} | options)

        def begin() -> tuple[int, list[str], list[int]]:
            with saver.folder.reporting(journal.folder.name):
                stack.enter_context(journal.locked())
                run, keys = journal.begin(self._resume), self._keys()
                self._begin(out)
                pending = journal.pending(keys)
                if self._resume:
                    console.print(f"{len(keys) - len(pending):,} of {len(keys):,} are done.")
                for folder in out, *saver.own_folders():
                    remove_scratch(folder)
            return run, keys, pending

        def recorded(
            results: Iterator[Done[Outcome]],
        ) -> Iterator[tuple[Path, Outcome | CrispsegError]]:
            for row, path, outcome, record in results:
                failed = isinstance(outcome, CrispsegError)
                self.failed += failed
                if record is not None:
                    add(keys[row], record, outcome is not None and not failed)
                if outcome is not None:
                    yield path, outcome

        def finish(whole: bool) -> None:
            with saver.folder.reporting(journal.folder.name):
                self._merge(saver, journal.records(keys), whole)
                if whole and not self.failed:
                    journal.prune()

        with ExitStack() as stack:
            if processes.leads and not named:
                stack.callback(_remove_if_empty, out)
            run, keys, pending = processes.by_leader(begin)
            if not all(processes.gather(journal.folder.is_dir())):
                raise CrispsegError(f"the machines do not share {out}; choose an --out they do")
            rows, self.failed = processes.share(pending), 0
            try:
                with (
                    saver.folder.reporting(journal.folder.name),
                    journal.log(run, processes.rank) as add,
                    closing(work(saver, rows)) as results,
                ):
                    ended = recorded(results)
                    yield from track(ended, self._activity, len(rows)) if processes.leads else ended
                self.failed = sum(processes.gather(self.failed))
            except BaseException:
                if processes.leads:  # The others may be gone, so it does not wait for them.
                    finish(whole=False)
                raise
            processes.by_leader(lambda: finish(whole=True))


def pixels_or_error(read: Callable[[], NDArray[np.uint8]]) -> NDArray[np.uint8] | CrispsegError:
    """One photo that cannot be read must not end the job."""
    try:
        pixels = read()
    except CrispsegError as error:
        return error
    pixels.flags.writeable = False  # So that the result need not hold a copy.
    return pixels


class ChannelNotice:
    """Prints once that the default selection omits some channels of the images."""

    def __init__(self) -> None:
        self._printed: set[str] = set()

    def report(self, path: Path) -> None:
        if path.suffix.lower() not in (".tif", ".tiff"):
            return
        with suppress(CrispsegError):  # It is reported when the image is read.
            line = describe_default_channels(read_header(path))
            if line and line not in self._printed:
                self._printed.add(line)
                console.print(line)


def describe(origin: Origin) -> list[str]:
    """Name a model's sources so that the names change if a folder is trained or exported again."""
    names = []
    for name in filter(None, origin):
        files = sorted([*Path(name).glob("*"), *Path(name).glob(f"{GRAPHS}/*")])
        weights = [stamp(x) for x in files if x.suffix in _WEIGHTS]
        names.append(f"{Path(name).resolve()}@{fingerprint(weights)[:8]}" if weights else str(name))
    return names


def _remove_if_empty(folder: Path) -> None:
    """A run with no results leaves no numbered folder."""
    if not any(path.is_file() for path in folder.rglob("[!.]*.*")):
        shutil.rmtree(folder, ignore_errors=True)
