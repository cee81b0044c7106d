"""Finding photos on disk, and naming what is made from them."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import count, takewhile
from pathlib import Path

from crispseg.errors import CrispsegError

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".heic", ".heif", ".hif"}
    | {".avif", ".tif", ".tiff", ".bmp", ".gif", ".jp2", ".pgm", ".ppm"}
)
VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi", ".mts", ".m2ts", ".mpg", ".mpeg"}
    | {".wmv", ".flv", ".ogv"}
)

_JUNK = {".ds_store", "thumbs.db", "desktop.ini", "__macosx", "@eadir"}
_RESULTS_MARK = ".crispseg-results"
INCOMPLETE_MARKER = ".crispseg-incomplete"
"""Present in a dataset's directory while its files are moved into place."""
_UNSAFE = re.compile(r'[\x00-\x1f<>:"/\\|?*\ud800-\udfff]|^\.')
_WINDOWS_DEVICE = re.compile(r"^(?=(con|prn|aux|nul|com\d|lpt\d)(\.|$))", re.IGNORECASE)
_MAX_STEM_BYTES = 160  # Of a file name's 255, leaving room for what callers append.


def is_image(path: Path) -> bool:
    """Whether the name is that of an image and not hidden."""
    return path.suffix.lower() in IMAGE_SUFFIXES and not path.name.startswith(".")


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def make_results_folder(folder: Path) -> None:
    """Make a new folder that searches for photos and labels do not enter from above."""
    folder.mkdir(parents=True)
    mark_results_folder(folder)


def mark_results_folder(folder: Path) -> None:
    (folder / _RESULTS_MARK).touch()


def new_results_folder(parent: Path, name: str) -> Path:
    """Make the first of `name`, `name-2`, `name-3` and so on that does not exist."""
    for number in count(1):
        folder = parent / (name if number == 1 else f"{name}-{number}")
        try:
            make_results_folder(folder)
        except FileExistsError:
            continue
        except OSError as error:
            raise CrispsegError(f"cannot make {folder}: {error.strerror}; pass --out") from error
        break
    return folder


def is_searched(folder: Path) -> bool:
    """Whether a search from above enters `folder`: not if hidden, junk or made for our results."""
    if folder.name.startswith(".") or _is_junk(folder.name):
        return False
    markers = (_RESULTS_MARK, INCOMPLETE_MARKER)
    return not any(os.path.exists(folder / marker) for marker in markers)  # noqa: PTH110


def find_images(
    sources: str | os.PathLike[str] | Iterable[str | os.PathLike[str]], *, videos: bool = False
) -> list[Path]:
    """List files as given and folders recursively in name order, each file once, `videos` too.

    A named file stays in the list even if it is missing, so that reading it reports that file
    alone.
    """
    found: dict[str, Path] = {}
    visited: set[str] = set()
    for source in map(Path, [sources] if isinstance(sources, str | os.PathLike) else sources):
        is_folder = os.path.isdir(source)  # noqa: PTH112
        for path in _walk(source, visited, videos) if is_folder else [source]:
            if not _is_junk(path.name):
                found.setdefault(os.path.abspath(path), path)  # noqa: PTH100
    return list(found.values())


def output_stems(paths: Sequence[Path]) -> list[str]:
    """Return a flat file name without a suffix for each path, distinct on any file system.

    It is the path's own stem where that is unique. Otherwise folders, then the suffix, then a
    number tell them apart: `day1_a`, `a_png`, `a_png_2`.
    """
    stems = [safe_stem(path.stem) for path in paths]
    clashes: dict[str, list[int]] = {}
    for index, stem in enumerate(stems):
        clashes.setdefault(get_stem_key(stem), []).append(index)
    taken = {key for key, group in clashes.items() if len(group) == 1}
    numbers: Counter[str] = Counter()
    for group in (group for group in clashes.values() if len(group) > 1):
        for index, stem in zip(group, _longer_stems([paths[i] for i in group]), strict=True):
            unique = stem
            while get_stem_key(unique) in taken:
                numbers[get_stem_key(stem)] += 1
                unique = f"{stem}_{numbers[get_stem_key(stem)] + 1}"
            taken.add(get_stem_key(unique))
            stems[index] = unique
    return stems


def _walk(folder: Path, visited: set[str], videos: bool) -> Iterator[Path]:
    """Follow links to folders, as datasets often hold them, but enter each folder once."""
    visited.add(os.path.realpath(folder))
    try:
        with os.scandir(folder) as listing:
            entries = sorted((entry.name, entry.is_dir()) for entry in listing)
    except OSError as error:
        raise CrispsegError(f"cannot list {folder}: {error.strerror}") from error
    for name, is_folder in entries:
        path = folder / name
        if not is_folder:
            if is_image(path) or (videos and is_video(path) and not name.startswith(".")):
                yield path
        elif is_searched(path) and os.path.realpath(path) not in visited:
            yield from _walk(path, visited, videos)


def _is_junk(name: str) -> bool:
    return name.lower() in _JUNK or name.startswith("._")


def _longer_stems(paths: list[Path]) -> list[str]:
    folders = [path.absolute().parent.parts for path in paths]
    shared = len(list(takewhile(lambda names: len(set(names)) == 1, zip(*folders, strict=False))))
    stems = [
        safe_stem("_".join((*folder[shared:], path.stem)))
        for folder, path in zip(folders, paths, strict=True)
    ]
    counts = Counter(map(get_stem_key, stems))
    return [
        stem if counts[get_stem_key(stem)] == 1 else safe_stem(stem + path.suffix.replace(".", "_"))
        for stem, path in zip(stems, paths, strict=True)
    ]


def safe_stem(stem: str) -> str:
    """Return any text as part of a file name that every file system takes."""
    # The end of a long name is kept, as that is where serial numbers are.
    short = _UNSAFE.sub("_", stem).encode()[-_MAX_STEM_BYTES:].decode(errors="ignore")
    return _WINDOWS_DEVICE.sub("_", _UNSAFE.sub("_", short)) or "image"


def get_stem_key(stem: str) -> str:
    """macOS and Windows take names that differ in case or in Unicode form for one name."""
    return unicodedata.normalize("NFD", stem).casefold()
