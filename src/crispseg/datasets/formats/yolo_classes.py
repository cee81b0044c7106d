"""YOLO class lists, in a YAML or a text file: reading them, and appending a class in place."""

import json
import re
import shutil
import unicodedata
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock

from crispseg.datasets.output import LOCK_FILE, PREDICTION, OutputFolder
from crispseg.datasets.parsing import TOO_DEEP, read_lines, read_text
from crispseg.errors import CrispsegError, one_line
from crispseg.files import atomic

CONFIG_FILE = "data.yaml"
CLASS_LISTS = ("classes.txt", "obj.names", "classes.names")
CONFIG_SUFFIXES = (".yaml", ".yml")
MAX_CLASSES = 100_000
MAX_NESTING = 100


def load_config(file: Path) -> dict[str, Any]:
    return _parse_config(read_text(file))


def _parse_config(text: str) -> dict[str, Any]:
    depth = 0
    try:
        for event in yaml.parse(text, yaml.BaseLoader):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_NESTING:
                raise CrispsegError(TOO_DEEP)
        # Every value stays text: a class called `no` or `1.10` keeps its name, and no tag runs.
        config = yaml.load(text, yaml.BaseLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        line = f" on line {mark.line + 1}" if mark else ""
        cause = f" ({problem})" if (problem := getattr(error, "problem", None)) else ""
        raise CrispsegError(f"not valid YAML{line}{cause}; correct it") from error
    return config if isinstance(config, dict) else {}


def is_config(file: Path, is_named: bool = False) -> bool:
    """Whether a YAML file lists classes. An invalid one counts if `is_named` or called `data*`."""
    try:
        return bool({"names", "nc"} & load_config(file).keys())
    except CrispsegError:
        return is_named or file.stem.lower().startswith("data")


def get_config_names(config: dict[str, Any]) -> dict[int, str]:
    names, count = config.get("names"), config.get("nc")
    if not names and isinstance(count, str) and parse_index(count) is not None:
        names = [str(index) for index in range(int(float(count)))]
    if isinstance(names, list):
        names = {str(index): name for index, name in enumerate(names)}
    if isinstance(names, dict):
        indexed = {parse_index(key): name for key, name in names.items() if isinstance(name, str)}
        if None not in indexed and len(indexed) == len(names):
            return {index: indexed[index] for index in sorted(n for n in indexed if n is not None)}
    raise CrispsegError("`names` must be a list of names, or a map from class number to name")


def parse_index(text: str) -> int | None:
    try:
        number = float(text)
    except ValueError:
        return None
    return int(number) if 0 <= number < MAX_CLASSES and number.is_integer() else None


def read_class_names(file: Path) -> dict[int, str]:
    """Return the name of each class index, from a YAML file or a file of one name a line."""
    if file.suffix.lower() in CONFIG_SUFFIXES:
        return get_config_names(load_config(file))
    return dict(enumerate(read_lines(file)))


def find_class_lists(directory: Path) -> list[Path]:
    """Return the class lists directly in `directory`."""
    configs = sorted(
        file for suffix in CONFIG_SUFFIXES for file in directory.glob(f"[!.]*{suffix}")
    )
    lists = [directory / name for name in CLASS_LISTS if (directory / name).is_file()]
    return [*filter(is_config, configs), *lists]


class ClassList:
    """The classes that existing label files refer to. An index, once listed, never changes.

    The first of `files` is authoritative, and those that agree with it are kept in step.
    """

    def __init__(self, files: list[Path], output_directory: Path) -> None:
        self._files, self._output_directory = files, output_directory
        self._load()

    def get_index(self, name: str) -> int:
        """Return the index of the class called `name`, appending it if it is new."""
        if (index := self._find(name)) is not None:
            return index
        with FileLock(self._output_directory / LOCK_FILE):
            self._load()  # Another process may have appended classes.
            if (index := self._find(name)) is None:
                index = max(self._names, default=-1) + 1
                files = [file for file in self._files if _read_names(file) == self._names]
                texts = [self._extend_text(file, index, name) for file in files]
                for file, text in zip(files, texts, strict=True):
                    self._replace(file, text)
                self._load()
        return index

    def _load(self) -> None:
        self._names = _read_names(self._files[0])
        indices = {_normalize_name(name): index for index, name in reversed(self._names.items())}
        self._indices = {name.casefold(): index for name, index in indices.items()} | indices

    def _find(self, name: str) -> int | None:
        name = _normalize_name(name)
        return self._indices.get(name, self._indices.get(name.casefold()))

    def _extend_text(self, file: Path, index: int, name: str) -> str:
        """Return the file's text with one more class, and its comments and layout unchanged."""
        text = file.read_bytes().decode()
        newline = "\r\n" if "\r\n" in text else "\n"
        name, extended = _normalize_name(name), None
        is_inside = file.parent.resolve().is_relative_to(self._output_directory.resolve())
        if is_inside and file.suffix.lower() in CONFIG_SUFFIXES:
            extended = _extend_config(text, self._names, index, name, newline)
        elif is_inside:
            extended = f"{text.rstrip()}{newline * bool(self._names)}{name}{newline}"
        if extended is None:
            raise CrispsegError(
                one_line(f"{file} does not list the class {name!r}; add it, or pass --classes")
            )
        return extended

    def _replace(self, file: Path, text: str) -> None:
        output = OutputFolder(self._output_directory, PREDICTION)
        if output.get_owner(file) == PREDICTION:
            output.write(file.resolve().relative_to(output.path.resolve()).as_posix(), text)
            return
        with atomic(file.resolve(), durable=True) as temporary_path:
            temporary_path.write_bytes(text.encode())
            shutil.copymode(file, temporary_path)


def _read_names(file: Path) -> dict[int, str]:
    try:
        return read_class_names(file)
    except CrispsegError as error:
        raise CrispsegError(one_line(f"{file}: {error}")) from error


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", " ".join(name.split()))


def _extend_config(
    text: str, names: dict[int, str], index: int, name: str, newline: str
) -> str | None:
    """Insert a class after the last of `names`, and update `nc`. None if the layout is unusual."""
    root = yaml.compose(text, yaml.BaseLoader)
    nodes = {key.value: value for key, value in (root.value if root else ())}
    node = nodes.get("names")
    if not isinstance(node, yaml.CollectionNode) or not node.value:
        return None
    is_map = isinstance(node, yaml.MappingNode)
    end = (node.value[-1][1] if is_map else node.value[-1]).end_mark.index
    entry = f"{index}: " * is_map + json.dumps(name, ensure_ascii=False)
    if node.flow_style:
        edits = [(end, end, f", {entry}")]
    else:
        line_start = text.rfind("\n", 0, end) + 1
        indent = re.split(r"[^ ]", text[line_start:end], maxsplit=1)[0]
        end += len(re.split(r"[\r\n]", text[end:], maxsplit=1)[0])  # Past a trailing comment.
        edits = [(end, end, f"{newline}{indent}{'- ' * (not is_map)}{entry}")]
    if count := nodes.get("nc"):
        edits.append((count.start_mark.index, count.end_mark.index, str(len(names) + 1)))
    for start, stop, replacement in sorted(edits, reverse=True):
        text = text[:start] + replacement + text[stop:]
    try:
        return text if get_config_names(_parse_config(text)) == names | {index: name} else None
    except CrispsegError:
        return None
