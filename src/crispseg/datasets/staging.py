"""Writing a whole dataset as a transaction: it is complete, absent, or marked as incomplete."""

import filecmp
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from crispseg.datasets.listing import Listing
from crispseg.datasets.output import LOCK_FILE, UNKNOWN_OWNER, OutputFolder
from crispseg.errors import CrispsegError, one_line
from crispseg.media import is_image
from crispseg.media.discovery import INCOMPLETE_MARKER

_STAGING_DIRECTORY = ".crispseg-staging"


class StagedOutput(OutputFolder):
    """Collects files in a hidden directory, and moves them into `path` on `commit`."""

    def __init__(self, path: Path, owner: str) -> None:
        super().__init__(path, owner)
        self._staging = path / _STAGING_DIRECTORY
        self._lock = FileLock(path / LOCK_FILE, thread_local=False)
        with self.reporting(LOCK_FILE):
            try:
                self._lock.acquire(blocking=False)
            except Timeout as error:
                raise CrispsegError(
                    f"another command is writing to {path}; wait for it, or choose another --out"
                ) from error
        shutil.rmtree(self._staging, ignore_errors=True)  # Left by a killed process.

    def reserve(self, name: str) -> None:
        """Check only the name: whether a file may be replaced depends on its new contents."""
        self._resolve_name(name)

    @contextmanager
    def file(self, name: str) -> Iterator[Path]:
        self.reserve(name)
        staged = self._staging / name
        with self.reporting(name):
            staged.parent.mkdir(parents=True, exist_ok=True)
            yield staged
            self._check_target(name)
        self.written_names.append(name)

    def commit(self) -> None:
        """Publish the staged files, and delete those that only the owner's last run wrote."""
        marker = self.path / INCOMPLETE_MARKER
        with self.reporting(INCOMPLETE_MARKER):
            stale_files = self._find_stale_files()
            names = [name for name in dict.fromkeys(self.written_names) if self._check_target(name)]
            marker.touch()
            for name in names:
                self._record(name, self._staging / name)
                (self.path / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.move(self._staging / name, self.path / name)
            for file in stale_files:
                file.unlink()
            marker.unlink()

    def close(self) -> None:
        """Discard whatever was not committed."""
        shutil.rmtree(self._staging, ignore_errors=True)
        self._lock.release()

    def _check_target(self, name: str) -> bool:
        """Return whether the staged file must be moved. Raise if its target is protected."""
        target = self.path / name
        if target.is_file() and filecmp.cmp(self._staging / name, target, shallow=False):
            return self.get_owner(target) == UNKNOWN_OWNER
        super().reserve(name)
        return True

    def _find_stale_files(self) -> list[Path]:
        """Return the owner's obsolete files. Raise for another's that would join the dataset."""
        names = {Path(name) for name in self.written_names}
        kinds = set(map(_get_file_kind, names))
        stale_files = []
        for file in Listing(self.path).offered(""):
            name = file.absolute().relative_to(self.path.absolute())
            if name in names:
                continue
            if self.get_owner(file) == self.owner:
                stale_files.append(file)
            elif _get_file_kind(name) in kinds and (len(name.parts) > 1 or ("", "image") in kinds):
                raise CrispsegError(
                    one_line(
                        f"{file} would be read as part of the new dataset; choose another --out "
                        "or move it away"
                    )
                )
        return stale_files


def _get_file_kind(name: Path) -> tuple[str, str]:
    """Return the top-level directory of a relative path, and its file type."""
    directory = name.parts[0] if len(name.parts) > 1 else ""
    return directory, "image" if is_image(name) else name.suffix.lower()
