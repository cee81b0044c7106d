"""Resolving the paths in a YOLO YAML file, which may have been written on another computer."""

import os
from pathlib import Path

from crispseg.datasets.splits import split_named

_MAX_SUFFIX_PARTS = 8


class SplitLocator:
    """Finds each split's directory or image list. Call `locate` for `train` first.

    An existing `path:` is the only root. Otherwise paths are relative to the YAML file, and may
    lose leading parts: the same ones for every split, so that a missing split is never replaced
    by an unrelated directory.
    """

    def __init__(self, config_directory: Path, declared_root: str) -> None:
        self._config_directory = config_directory
        root = _join(config_directory, declared_root) if declared_root else None
        self.root = root if root and os.path.isdir(root) else None  # noqa: PTH112
        self._dropped: list[str] | None = None

    def locate(self, entry: str) -> Path | None:
        parts = _split_path(entry)
        base = self.root or self._config_directory
        as_written, inside = _join(base, entry), base.joinpath(*parts)
        # Roboflow's `../train/images` means `train/images`, whatever lies beside the dataset.
        is_absolute = entry.startswith(("/", "\\"))
        candidates = [as_written, inside] if self.root or is_absolute else [inside, as_written]
        for candidate in (*candidates, _match_case(base, parts)):
            if self._exists(candidate):
                self._dropped = self._dropped or []
                return candidate
        for start in range(max(len(parts) - _MAX_SUFFIX_PARTS, 1), len(parts)):
            dropped, candidate = parts[:start], base.joinpath(*parts[start:])
            names_split = any(map(split_named, parts[start:]))
            if self._dropped is None:
                may_drop = names_split or not split_named(dropped[-1])
            else:
                may_drop = dropped == self._dropped or (is_absolute and names_split)
            if may_drop and self._exists(candidate):
                self._dropped = self._dropped or dropped
                return candidate
        return None

    def locate_image(self, line: str, list_directory: Path) -> Path | None:
        """Find a line of an image list, by ever shorter suffixes of its path."""
        parts = _split_path(line)
        starts = range(max(len(parts) - _MAX_SUFFIX_PARTS, 0), len(parts))
        bases = [list_directory, self.root or self._config_directory]
        candidates = [_join(base, line) for base in bases]
        candidates += [base.joinpath(*parts[start:]) for start in starts for base in bases]
        return next((path for path in candidates if path and os.path.isfile(path)), None)  # noqa: PTH113

    def _exists(self, path: Path | None) -> bool:
        # A parent of the YAML file's directory could be the whole disk.
        above = (self.root or self._config_directory).resolve().parents
        return path is not None and os.path.exists(path) and path.resolve() not in above  # noqa: PTH110


def _split_path(text: str) -> list[str]:
    return [part for part in text.replace("\\", "/").split("/") if part not in ("", ".", "..")]


def _match_case(directory: Path, parts: list[str]) -> Path | None:
    """Resolve a path that was typed on a case-insensitive file system."""
    for part in parts:
        try:
            [directory] = (x for x in directory.iterdir() if x.name.casefold() == part.casefold())
        except OSError, ValueError:  # No match, or several.
            return None
    return directory


def _join(directory: Path, text: str) -> Path | None:
    text = text.replace("\\", "/")
    # A path that starts with two slashes would make Windows call another computer.
    return None if text.startswith("//") else directory / text
