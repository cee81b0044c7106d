"""Matching a predictions file's photos to a dataset's, by file name."""

import unicodedata
from collections.abc import Sequence
from pathlib import Path

from crispseg.datasets.splits import split_named
from crispseg.errors import CrispsegError


def match_photos(names: Sequence[str], paths: Sequence[Path]) -> list[int]:
    """Return each path's index in `names`. Folders decide between equal base names."""
    by_base: dict[str, list[tuple[list[str], int]]] = {}
    for index, name in enumerate(names):
        parts = _parts(name)
        by_base.setdefault(parts[0], []).append((parts, index))
    matches: dict[int, Path] = {}
    missing = []
    for path in paths:
        parts = _parts(str(path.absolute()))
        fits = [(_fit(other, parts), index) for other, index in by_base.get(parts[0], [])]
        best, index = max(fits, default=(0, -1))
        if not best:
            missing.append(path)
        elif index in matches or sum(fit == best for fit, _ in fits) > 1:
            raise CrispsegError(
                f"cannot tell which photo called {path.name} is meant; put its folder in file_name"
            )
        else:
            matches[index] = path
    if missing:
        raise CrispsegError(
            f"it does not list {len(missing):,} of the {len(paths):,} photos to score, such as "
            f"{missing[0]}; predict on them all, or choose another split"
        )
    return list(matches)


def _parts(name: str) -> list[str]:
    """Return the base name, then the folders outwards, however the system wrote them."""
    parts = unicodedata.normalize("NFC", name).replace("\\", "/").split("/")
    return [parts[-1], *(part for part in parts[-2::-1] if part not in ("", ".", ".."))]


def _fit(recorded: list[str], actual: list[str]) -> float:
    """Count the parts that agree, plus a half if none disagrees; 0 for another split's photo."""
    for agreed, (first, second) in enumerate(zip(recorded, actual, strict=False)):
        if first != second:
            splits = {split_named(first), split_named(second)} - {None}
            return 0 if len(splits) == 2 else agreed
    return min(len(recorded), len(actual)) + 0.5
