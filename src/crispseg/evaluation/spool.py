"""Scored predictions, set aside so that a report can draw them without their filling memory."""

import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from crispseg.errors import CrispsegError
from crispseg.evaluation.predicted import Predicted

IN_MEMORY = 2**22


class Spool:
    """A list of `Predicted` that moves to a nameless temporary file beyond `IN_MEMORY` bytes."""

    def __init__(self, photos: Iterable[Predicted] = ()) -> None:
        self._file = tempfile.SpooledTemporaryFile(IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._starts: list[int] = []
        for found in photos:
            self.append(found)

    def append(self, found: Predicted) -> None:
        try:
            self._starts.append(self._file.seek(0, 2))
            pickle.dump(found, self._file, pickle.HIGHEST_PROTOCOL)
            self._file.flush()
        except OSError as error:
            raise CrispsegError(
                f"cannot write a temporary file: {error.strerror}; "
                "set TMPDIR to a folder with free space"
            ) from error

    def __getitem__(self, index: int) -> Predicted:
        self._file.seek(self._starts[index])
        found: Predicted = pickle.load(self._file)
        return found

    def __iter__(self) -> Iterator[Predicted]:
        return (self[index] for index in range(len(self._starts)))

    def __reduce__(self) -> tuple[Any, ...]:
        """Let scores be copied, or sent to another process, which an open file cannot be."""
        return Spool, (list(self),)
