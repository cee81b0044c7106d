"""The folder of an export, which gets its files only when all are written and checked."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from crispseg.errors import CrispsegError
from crispseg.model_folder import EXPORT_FILE, GRAPHS, SETTINGS_FILE, read_export

_SCRATCH = ".crispseg-export-"


def _refuse_used(out: Path) -> None:
    """Only an earlier export's files, and what a killed one left, may be replaced."""
    own: set[Path] = set(out.glob(f"{_SCRATCH}*"))
    with suppress(CrispsegError):  # Without a sound list, no file is known to be ours.
        if earlier := read_export(out):
            own |= {out / SETTINGS_FILE, out / EXPORT_FILE, out / GRAPHS}
            own |= {out / GRAPHS / name for name in earlier.checksums}
    if others := sorted({*out.iterdir(), *out.glob(f"{GRAPHS}/*")} - own):
        raise CrispsegError(
            f"{out} holds {others[0].relative_to(out)}, which export did not write; "
            "choose a new or empty folder"
        )


@contextmanager
def staged(out: Path) -> Iterator[Path]:
    """Yield a scratch folder, whose content becomes `out`'s if the block succeeds.

    It lies inside `out`, which may be a mounted volume that cannot be renamed.
    """
    missing: list[Path] = []
    try:
        missing += [folder for folder in (out, *out.parents) if not folder.exists()]
        out.mkdir(parents=True, exist_ok=True)
        _refuse_used(out)
        with TemporaryDirectory(prefix=_SCRATCH, dir=out) as scratch:
            yield Path(scratch)
            _refuse_used(out)
            # Without its settings a folder is no model, so they leave first and arrive last.
            (out / SETTINGS_FILE).unlink(missing_ok=True)
            with suppress(FileNotFoundError):
                (out / GRAPHS).rename(Path(scratch, "replaced"))
            for name in EXPORT_FILE, GRAPHS, SETTINGS_FILE:
                Path(scratch, name).replace(out / name)
        for left in out.glob(f"{_SCRATCH}*"):
            shutil.rmtree(left, ignore_errors=True)
    except OSError as error:
        reason = "it is a file" if isinstance(error, FileExistsError) else error.strerror or error
        raise CrispsegError(f"cannot write in {out}: {reason}; choose another folder") from error
    finally:
        for folder in missing:
            with suppress(OSError):  # It is not empty if the export succeeded.
                folder.rmdir()
