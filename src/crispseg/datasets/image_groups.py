"""Choosing among images that share a file name, in time independent of how many do."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path
from typing import Any


class ImageGroup(list[Path]):
    """Candidate images. Each partition of the group is computed once, so do not mutate it."""

    def __init__(self, paths: Iterable[Path] = ()) -> None:
        super().__init__(paths)
        self._partitions: dict[Hashable, dict[Hashable, ImageGroup]] = {}

    def select(self, value: Hashable, get_key: Callable[..., Hashable], *args: Any) -> ImageGroup:
        """Return the images for which `get_key(path, *args) == value`.

        `get_key` and `args` are the cache key, so `get_key` must not be a new lambda each time.
        """
        if len(self) < 2:  # The usual case, which is not worth a cache.
            return self if self and get_key(self[0], *args) == value else ImageGroup()
        if (get_key, args) not in self._partitions:
            members: dict[Hashable, list[Path]] = {}
            for path in self:
                members.setdefault(get_key(path, *args), []).append(path)
            self._partitions[get_key, args] = {k: ImageGroup(v) for k, v in members.items()}
        return self._partitions[get_key, args].get(value) or ImageGroup()

    def select_in_directory(self, directory: Path) -> ImageGroup:
        return self.select(directory, _get_parent)

    def select_longest_prefix(self, directories: Sequence[str]) -> ImageGroup:
        """Return the images whose directory starts with the most of `directories`."""
        return self._narrow(enumerate(directories))

    def select_longest_suffix(self, directories: Sequence[str]) -> ImageGroup:
        """Return the images whose directory ends with the most of `directories`."""
        return self._narrow((-depth, name) for depth, name in enumerate(reversed(directories), 1))

    def _narrow(self, components: Iterable[tuple[int, str]]) -> ImageGroup:
        group = self
        for index, name in components:
            if len(group) < 2 or not (matches := group.select(name, _get_directory_name, index)):
                break
            group = matches
        return group


def _get_parent(path: Path) -> Path:
    return path.parent


def _get_directory_name(path: Path, index: int) -> str | None:
    parts = path.parts[:-1]
    return parts[index] if -len(parts) <= index < len(parts) else None
