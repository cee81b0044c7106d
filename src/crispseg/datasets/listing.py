"""The files that a user pointed at, and the search for the photos that labels name."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from msgspec import Raw

from crispseg.datasets.findings import Refusal
from crispseg.datasets.image_groups import ImageGroup
from crispseg.datasets.parsing import decode_json, read_bytes
from crispseg.datasets.splits import LEFT_OVER, ORDER, find_file_split, split_of
from crispseg.errors import CrispsegError, one_line
from crispseg.media import is_image, is_searched

# Labels in a folder of such a name have their photos one level up.
_LABEL_FOLDERS = {"annotations", "annotation", "ann", "anns", "labels", "json", "masks"}
_DEPTH_BESIDE_A_FILE = 4  # A lone label file may lie in a home folder.


class Listing:
    """A dataset's folder, or its one label file. The disk is walked at most once."""

    def __init__(self, path: Path) -> None:
        self.is_file = not path.is_dir()
        self.path, self.root = path, path.parent if self.is_file else path
        if self.root.name in ("", "..") and self.root.resolve().name.lower() in _LABEL_FOLDERS:
            self.path, self.root = path.resolve(), self.root.resolve()
        if self.root.name.lower() in _LABEL_FOLDERS:
            self.root = self.root.parent
        self._splits: dict[str, str | None] = {}
        self.broken: dict[Path, str] = {}
        """JSON files that do not parse, and why."""

    @cached_property
    def files(self) -> list[Path]:
        """Every visible file under `root`, in name order."""
        return list(_walk(self.root, _DEPTH_BESIDE_A_FILE if self.is_file else 32))

    @cached_property
    def photos(self) -> list[Path]:
        return [path for path in self.files if is_image(path)]

    def offered(self, *suffixes: str) -> list[Path]:
        """Return the files with those suffixes among the ones that the user pointed at."""
        files = [self.path] if self.is_file else self.files
        named = [path for path in files if path.name.lower().endswith(suffixes)]
        if self.is_file or self.path == self.root:
            return named
        return [path for path in named if path.is_relative_to(self.path)]

    @cached_property
    def json_keys(self) -> dict[Path, set[str]]:
        """Each JSON file's top-level keys, or `[]` for an array.

        The keys of an object's first value are listed as `*.key`, and of an array's as `[].key`.
        """
        keys: dict[Path, set[str]] = {}
        for path in self.offered(".json"):
            try:
                top = decode_json(read_bytes(path), dict[str, Raw] | list[Raw])
                keys[path] = set(top) if isinstance(top, dict) else {"[]"}
                prefix, values = ("*", top.values()) if isinstance(top, dict) else ("[]", top)
                first = next(iter(values), b"")
                if memoryview(first)[:1] == b"{":
                    keys[path] |= {f"{prefix}.{key}" for key in decode_json(first, dict[str, Raw])}
            except CrispsegError as error:
                self.broken[path] = str(error)
        return keys

    def folders(self, file: Path) -> tuple[str, ...]:
        """Return the names of the folders between `root` and one of its files."""
        return file.parent.parts[len(self.root.parts) :]

    def split_of(self, file: Path) -> str | None:
        """Return the split that the folders above `file` name."""
        folder = str(file).rpartition(os.sep)[0]  # Far cheaper than `file.parent`.
        if folder not in self._splits:
            self._splits[folder] = split_of(file.parent, self.root)
        return self._splits[folder]

    def photo_named(self, name: str, label_file: Path, split: str | None) -> Path | None:
        """Find a photo by the path that a label file records, then by its base name."""
        name = name.replace("\\", "/")
        # A path that starts with two slashes would make Windows call another computer.
        if not name.startswith("//"):
            direct = os.path.join(os.path.dirname(label_file), name)  # noqa: PTH118, PTH120
            if os.path.isfile(direct):  # noqa: PTH113
                return Path(direct)
        *folders, base = name.split("/")
        if images := self._by_name.get(_key(base)):
            return self._best(images, folders, label_file, split)
        *folders, base = unquote(name).replace("\\", "/").split("/")
        images = self._by_name.get(_key(base)) or self._by_decoded_name.get(_key(base))
        return self._best(images, folders, label_file, split) if images else None

    def photos_with_stem(self, stem: str) -> ImageGroup:
        """Return the images with that stem; failing that, with it once both are percent-decoded."""
        if images := self._by_stem.get(_key(stem)):
            return images
        key = _key(unquote(stem))
        return self._by_stem.get(key) or self._by_decoded_stem.get(key) or ImageGroup()

    def likeliest(self, photos: list[Path], label_file: Path) -> Path | None:
        """Choose among photos that are named after a label file."""
        images = photos if isinstance(photos, ImageGroup) else ImageGroup(photos)
        return self._best(images, [], label_file, self.split_of(label_file))

    def _best(
        self, images: ImageGroup, folders: list[str], label_file: Path, split: str | None
    ) -> Path | None:
        # Labels kept in one split's folder never take a namesake from another split's.
        if own := self.split_of(label_file):
            images = images.select(True, self._may_be_in_split, own)
        if len(images) > 1:
            home = label_file.parent.parts
            images = images.select_longest_suffix(folders)
            images = images.select(split, self.split_of) or images
            images = images.select_longest_prefix(home).select_longest_suffix(home)
        if len(images) > 1:
            choices = f"{images[0]} or {images[1]}"
            raise CrispsegError(f"the photo could be {choices}; rename or remove one")
        return images[0] if images else None

    def _may_be_in_split(self, path: Path, split: str) -> bool:
        return self.split_of(path) in (split, None)

    @cached_property
    def _by_name(self) -> dict[str, ImageGroup]:
        return _index_images((path.name, path) for path in self.photos)

    @cached_property
    def _by_stem(self) -> dict[str, ImageGroup]:
        return _index_images((path.stem, path) for path in self.photos)

    @cached_property
    def _by_decoded_name(self) -> dict[str, ImageGroup]:
        return _index_images((unquote(path.name), path) for path in self.photos if "%" in path.name)

    @cached_property
    def _by_decoded_stem(self) -> dict[str, ImageGroup]:
        return _index_images((unquote(path.stem), path) for path in self.photos if "%" in path.stem)


def _index_images(named_paths: Iterable[tuple[str, Path]]) -> dict[str, ImageGroup]:
    index: defaultdict[str, ImageGroup] = defaultdict(ImageGroup)
    for name, path in named_paths:
        index[_key(name)].append(path)
    return index


def _walk(root: Path, depth: int) -> Iterator[Path]:
    """Yield regular files, following links to folders but entering each folder once."""
    seen = set()
    stack = [(root, depth)]
    while stack:
        folder, left = stack.pop()
        if left < 0 or (real := folder.resolve()) in seen:
            continue
        seen.add(real)
        try:
            with os.scandir(folder) as entries:
                visible = sorted((e for e in entries if e.name[0] != "."), key=lambda e: e.name)
            yield from (folder / entry.name for entry in visible if entry.is_file())
            inner = [e.name for e in visible if e.is_dir() and is_searched(folder / e.name)]
        except OSError as error:
            if depth == _DEPTH_BESIDE_A_FILE:
                continue  # Only photos are sought, and each one not found is reported.
            raise CrispsegError(f"cannot list {folder}: {error.strerror}") from error
        stack.extend((folder / name, left - 1) for name in reversed(inner))


def _key(name: str) -> str:
    """Labels made on Windows or macOS may spell a name in another case or Unicode form."""
    return unicodedata.normalize("NFC", name).casefold()


def one_file_a_split(files: list[Path], listing: Listing) -> dict[str | None, Path]:
    """Give each label file its split, train first, or refuse to guess which files are meant."""
    by_folder = {listing.split_of(file) or find_file_split(file): file for file in files}
    by_name = {find_file_split(file) or listing.split_of(file): file for file in files}
    for splits in (by_folder, by_name):
        # A file of no split beside those of some is often all of them together.
        unnamed = None in splits and splits[None].stem != f"instances_{LEFT_OVER}"
        if len(splits) == len(files) and not (unnamed and len(files) > 1):
            return {split: splits[split] for split in (*ORDER, None) if split in splits}
    raise several_files(files, listing)


def several_files(files: list[Path], listing: Listing) -> Refusal:
    names = ", ".join(str(file) for file in files[:12]) + (", ..." if len(files) > 12 else "")
    return Refusal(one_line(f"{listing.path} holds several label files; name one of: {names}"))
