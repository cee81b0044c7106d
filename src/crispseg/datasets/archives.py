"""Extraction of a zipped dataset into a temporary directory that lasts until the process exits."""

import atexit
import os
import shutil
import stat
import tempfile
import zipfile
import zlib
from contextlib import suppress
from functools import cache
from pathlib import Path, PureWindowsPath

from crispseg.errors import CrispsegError, explained, one_line
from crispseg.media import is_searched, safe_stem

MAX_EXTRACTED_BYTES = 50 * 2**30
MAX_ENTRY_COUNT = 1_000_000
MAX_PATH_DEPTH = 32
MAX_COMPRESSION_RATIO = 100
"""Applies above `RATIO_EXEMPT_BYTES`, since a few uncompressed masks can exceed it."""
RATIO_EXEMPT_BYTES = 2**28

# zipfile bounds the output of each decompression step only for these methods.
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
_ENCRYPTED_FLAG, _UTF8_FLAG = 0x1, 0x800
_DECODE_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, ValueError)


def is_zip(path: Path) -> bool:
    return path.suffix.lower() == ".zip" and path.is_file()


def extract_zip(path: Path) -> Path:
    """Return the directory that holds the archive's dataset. Repeated calls share one copy."""
    status = path.stat()
    try:
        return _extract_once(path.resolve(), (status.st_size, status.st_mtime_ns, status.st_ino))
    except CrispsegError as error:
        raise CrispsegError(one_line(f"{path}: {error}")) from error
    except (*_DECODE_ERRORS, NotImplementedError) as error:
        message = f"{path}: not a valid zip file ({error}); download it again"
        raise CrispsegError(one_line(message)) from error
    except OSError as error:
        raise CrispsegError(one_line(f"cannot extract {path}: {explained(error)}")) from error


@cache
def _extract_once(path: Path, _signature: tuple[int, ...]) -> Path:
    with zipfile.ZipFile(path) as archive:
        _check_limits(archive.infolist(), path.stat().st_size)
        entries = [(entry, _parse_entry_path(entry)) for entry in archive.infolist()]
        temporary_directory = Path(tempfile.mkdtemp(prefix="crispseg-zip-"))
        root = temporary_directory / safe_stem(path.stem)
        try:
            root.mkdir()
            for entry, parts in entries:
                if parts and not entry.filename.endswith(("/", "\\")):
                    _extract_entry(archive, entry, root.joinpath(*parts))
        except BaseException:
            shutil.rmtree(temporary_directory, ignore_errors=True)
            raise
    atexit.register(_remove_directory, temporary_directory, os.getpid())
    return _skip_wrapper_directories(root)


def _check_limits(entries: list[zipfile.ZipInfo], archive_size: int) -> None:
    """Check the declared sizes, past which zipfile never reads an entry."""
    extracted_size = sum(entry.file_size for entry in entries)
    remedy = "extract it yourself and name the directory"
    if len(entries) > MAX_ENTRY_COUNT:
        raise CrispsegError(f"over the limit of {MAX_ENTRY_COUNT:,} entries; {remedy}")
    if extracted_size > MAX_EXTRACTED_BYTES:
        limit = f"{MAX_EXTRACTED_BYTES // 2**30} GiB"
        raise CrispsegError(f"its contents are over the limit of {limit}; {remedy}")
    if extracted_size > max(RATIO_EXEMPT_BYTES, MAX_COMPRESSION_RATIO * archive_size):
        limit = f"{MAX_COMPRESSION_RATIO} times its size"
        raise CrispsegError(f"its contents are over the limit of {limit}; {remedy}")
    if extracted_size > shutil.disk_usage(tempfile.gettempdir()).free:
        raise CrispsegError(
            f"{tempfile.gettempdir()} lacks {extracted_size:,} free bytes; set TMPDIR, or {remedy}"
        )
    for entry in entries:
        if entry.flag_bits & _ENCRYPTED_FLAG:
            raise CrispsegError(f"{entry.filename} is encrypted; {remedy}")
        if entry.compress_type not in _METHODS:
            raise CrispsegError(f"{entry.filename} is not compressed with Deflate; {remedy}")
        if stat.S_ISLNK(entry.external_attr >> 16):
            raise CrispsegError(f"{entry.filename} is a symbolic link; {remedy}")


def _parse_entry_path(entry: zipfile.ZipInfo) -> tuple[str, ...]:
    """Return the components of a path that stays inside the extraction directory on any OS."""
    name = entry.filename
    if not entry.flag_bits & _UTF8_FLAG:
        with suppress(UnicodeError):  # macOS writes UTF-8 names without setting the flag.
            name = name.encode("cp437").decode()
    path = PureWindowsPath(name)
    # Windows strips trailing dots and spaces, and a drive in any component restarts a path.
    if path.anchor or any(not x.strip(". ") or Path(x).anchor for x in path.parts):
        raise CrispsegError(f"the entry {name} points outside the archive; zip the dataset again")
    if len(path.parts) > MAX_PATH_DEPTH:
        raise CrispsegError(f"an entry is over the limit of {MAX_PATH_DEPTH} directory levels")
    return path.parts


def _extract_entry(archive: zipfile.ZipFile, entry: zipfile.ZipInfo, target: Path) -> None:
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with archive.open(entry) as source, target.open("xb") as destination:
            shutil.copyfileobj(source, destination)
    except (FileExistsError, NotADirectoryError) as error:
        message = f"two entries have the path {entry.filename}; zip the dataset again"
        raise CrispsegError(message) from error


def _skip_wrapper_directories(directory: Path) -> Path:
    """Descend while the only visible entry is a directory, as when a directory was zipped."""
    children = [child for child in directory.iterdir() if is_searched(child)]
    if len(children) == 1 and children[0].is_dir():
        return _skip_wrapper_directories(children[0])
    return directory


def _remove_directory(directory: Path, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # A forked child inherits the exit handler.
        shutil.rmtree(directory, ignore_errors=True)
