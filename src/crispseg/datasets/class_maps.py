"""Class lists that say which class each value or color of a semantic mask stands for."""

import csv
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from crispseg.datasets.label_images import MAX_OBJECTS, LabelImage
from crispseg.datasets.parsing import decode_json, read_bytes, read_lines
from crispseg.errors import CrispsegError

VOID_INDEX = 255
BACKGROUND, VOID = "_background_", "__ignore__"
"""What `ClassMap.get_names` returns for pixels of no class."""

_FILE_NAMES = (
    *("labelmap.txt", "class_names.txt", "classes.txt", "labels.txt", "label_names.txt"),
    *("label_colors.txt", "_classes.csv", "classes.csv", "class_dict.csv"),
    *("classes.json", "id2label.json"),
)
_BACKGROUND_NAMES = ("background", "bg")
_VOID_NAMES = ("void", "ignore", "unlabeled", "unlabelled")
_MAX_LINE_LENGTH = 1000
_RGB = r"(?P<rgb>\d{1,3}[\s,]+\d{1,3}[\s,]+\d{1,3})"
_INDEX = r"(?P<index>\d{1,9})(\.0*)?"
# Tried in order on rows whose cells are joined by tabs. The first to match every row applies.
_ROW_PATTERNS = tuple(
    re.compile(pattern)
    for pattern in (
        rf"(?P<name>[^:]+):\s*{_RGB}?\s*:.*",  # CVAT's `name:r,g,b:parts:actions`.
        rf"{_INDEX}\s+(?P<name>\D.*?)\s+{_RGB}",
        rf"(?P<name>.+?)[\s:]+{_RGB}",
        rf"{_RGB}\s+(?P<name>.+)",
        rf"{_INDEX}\s*[\s:=]\s*(?P<name>[^\t]+)(\t.*)?",
        rf"(?P<name>.+?) *[\t:=] *{_INDEX}(\t.*)?",
    )
)


def _compute_voc_color(index: int) -> int:
    """VOC's palette spreads an index's bits over red, green and blue, from the high bit down."""
    return sum((index >> bit & 1) << (23 - 8 * (bit % 3) - bit // 3) for bit in range(8))


VOC_INDICES = {_compute_voc_color(index): index for index in range(256)}
"""The index of each 0xRRGGBB color in the palette of VOC, CVAT and LabelMe."""


@dataclass(frozen=True)
class ClassMap:
    file: Path
    names_by_index: dict[int, str]
    names_by_color: dict[int, str] = field(default_factory=dict)
    is_offset_assumed: bool = False
    """Whether the list has neither indices nor a background entry, and was counted from 1."""

    @classmethod
    def from_names(cls, file: Path, names: list[str]) -> ClassMap:
        """Count from 0 if the list starts with the background, and otherwise from 1."""
        if names[:1] == [VOID] and names[1:2] == [BACKGROUND]:  # LabelMe counts it as -1.
            names = names[1:]
        has_background = bool(names) and _normalize_name(names[0], 0) == BACKGROUND
        indexed = dict(enumerate(names, 0 if has_background else 1))
        return cls(file, indexed, is_offset_assumed=not has_background)

    @cached_property
    def classes(self) -> list[str]:
        """The names in order of index, without background and void."""
        entries = sorted(self.names_by_index.items())
        names = (_normalize_name(name, index) for index, name in entries)
        return [name for name in dict.fromkeys(names) if name not in (BACKGROUND, VOID)]

    def get_names(self, image: LabelImage, values: Iterable[int]) -> dict[int, str]:
        """Return the class name, `BACKGROUND` or `VOID` for each of an image's `values`."""
        colors = {value: image.get_color(value) for value in values}
        known_colors = {0: BACKGROUND, _compute_voc_color(VOID_INDEX): VOID}
        if self.names_by_color and all(
            color in self.names_by_color or color in known_colors for color in colors.values()
        ):
            return {
                value: _normalize_name(
                    self.names_by_color.get(color or 0) or known_colors[color or 0], color
                )
                for value, color in colors.items()
            }
        return {value: self._get_name_by_index(value, image.is_color) for value in colors}

    def _get_name_by_index(self, value: int, is_color: bool) -> str:
        index = value
        if is_color:
            index = VOC_INDICES.get(value, -1)
            if self.names_by_color and value in (0, *self.names_by_color):
                return _normalize_name(self.names_by_color.get(value, BACKGROUND), value)
        if index in self.names_by_index and not (is_color and self.names_by_color):
            return _normalize_name(self.names_by_index[index], index)
        if index in (0, VOID_INDEX) or (index < 0 and not is_color):
            return VOID if index else BACKGROUND
        shown = (
            f"color {value >> 16},{value >> 8 & 255},{value & 255}"
            if is_color
            else f"value {value}"
        )
        raise CrispsegError(
            f"the {shown} has no class in {self.file.name}; add it there or, if each value is one "
            "object, remove that file"
        )


def _normalize_name(name: str, value: int | None) -> str:
    key = name.strip("_ ").lower()
    if key in _BACKGROUND_NAMES or (key in _VOID_NAMES and value == 0):
        return BACKGROUND
    return VOID if key in _VOID_NAMES else name


def find_class_file(directory: Path, root: Path) -> Path | None:
    """Return the nearest class list in `directory` or above it, up to `root`."""
    for candidate in (directory, *directory.parents):
        for name in _FILE_NAMES:
            if (candidate / name).is_file():
                return candidate / name
        if candidate == root or not candidate.is_relative_to(root):
            break
    return None


def read_class_map(file: Path) -> ClassMap:
    if file.suffix == ".json":
        return _parse_json(file)
    lines = [line for line in read_lines(file) if not line.startswith("#")]
    if len(lines) > MAX_OBJECTS or any(len(line) > _MAX_LINE_LENGTH for line in lines):
        raise CrispsegError(
            f"over the limit of {MAX_OBJECTS:,} lines or {_MAX_LINE_LENGTH:,} characters a line"
        )
    rows = _split_cells(lines)
    for pattern in _ROW_PATTERNS:
        matches = [match.groupdict() for row in rows if (match := pattern.fullmatch(row))]
        # Rows before the first match, a title or a header, are expected only in a CSV file.
        header_count = len(rows) - len(matches)
        if header_count and (
            file.suffix != ".csv" or any(map(pattern.fullmatch, rows[:header_count]))
        ):
            continue
        names = [match["name"].strip() for match in matches]
        is_numbered_name = file.suffix != ".csv" and len(set(names)) < len(names)  # `2 euro`
        if matches and not (is_numbered_name and "index" in matches[0]):
            return _build_class_map(file, names, matches)
    if file.suffix == ".csv" or (file.name == "labelmap.txt" and any(":" in row for row in rows)):
        expected = "`index,name` or `name,r,g,b`" if file.suffix == ".csv" else "`name:r,g,b::`"
        raise CrispsegError(f"every row must be {expected}; correct it")
    return ClassMap.from_names(file, [row.replace("\t", ", ") for row in rows])


def _split_cells(lines: list[str]) -> list[str]:
    """Join each row's non-empty cells with tabs, whichever delimiter a spreadsheet used."""
    lines = [line for line in lines if not line.lower().startswith("sep=")]
    delimiter = max(",;\t", key="".join(lines).count)
    rows = (next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)) for line in lines)
    joined = ("\t".join(" ".join(cell.split()) for cell in row if cell.strip()) for row in rows)
    return [row for row in joined if row]


def _build_class_map(file: Path, names: list[str], matches: list[dict[str, str]]) -> ClassMap:
    names_by_color: dict[int, str] = {}
    for name, match in zip(names, matches, strict=True):
        if match.get("rgb"):
            red, green, blue = map(int, re.findall(r"\d+", match["rgb"]))
            if (other := names_by_color.setdefault(red << 16 | green << 8 | blue, name)) != name:
                raise CrispsegError(f"{other} and {name} have one color; give each its own")
    if "index" not in matches[0]:
        indexed = ClassMap.from_names(file, names).names_by_index
        return ClassMap(file, indexed, names_by_color)
    indexed = {}
    for name, match in zip(names, matches, strict=True):
        if (other := indexed.setdefault(int(match["index"]), name)) != name:
            raise CrispsegError(f"{other} and {name} have one index; give each its own")
    return ClassMap(file, indexed, names_by_color)


def _parse_json(file: Path) -> ClassMap:
    entries = decode_json(read_bytes(file), list[str] | dict[str, str | int])
    if isinstance(entries, list):
        return ClassMap.from_names(file, entries)
    pairs = [(str(key), str(value)) for key, value in entries.items()]
    for candidates in (pairs, [pair[::-1] for pair in pairs]):
        if all(re.fullmatch(r"\d{1,9}", index) for index, _ in candidates):
            return ClassMap(file, {int(index): name for index, name in candidates})
    raise CrispsegError("expected a list of names, or a map between indices and names")
