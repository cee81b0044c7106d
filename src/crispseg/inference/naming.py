"""Output names that stay the same across all the runs into one directory."""

import json
import os
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from crispseg.datasets.output import PREDICTIONS_FILE
from crispseg.files import atomic
from crispseg.inference.inputs import InputItem
from crispseg.media import is_video, output_stems
from crispseg.media.discovery import get_stem_key

_REGISTRY_FILE = ".crispseg-names"


class OutputName(NamedTuple):
    stem: str
    """Of the item's own files."""
    display_name: str
    """The item's path in `objects.csv`."""


def assign_names(
    items: Sequence[InputItem],
    output_directory: Path | None,
    is_stem_taken: Callable[[str, Path], bool] | None = None,
) -> list[OutputName]:
    """Return the name that an earlier run gave each item, or one that no other item has."""
    registry = _read_registry(output_directory) if output_directory else {}
    paths = list(dict.fromkeys(item.path for item in items))
    images, videos = ([x for x in paths if is_video(x) == flag] for flag in (False, True))
    # An image's LabelMe file must not take the name of predictions.json.
    _, *image_stems = output_stems([Path(PREDICTIONS_FILE), *images])
    stems = dict(zip(images + videos, image_stems + output_stems(videos), strict=True))
    files = {key: key.rpartition("#")[0] for key in registry}
    taken = {(is_video(Path(files[key])), get_stem_key(x.stem)) for key, x in registry.items()}
    displayed_files = {name.display_name: files[key] for key, name in registry.items()}
    suffix_counts: Counter[str] = Counter()
    names = []
    for item in items:
        key = _get_item_key(item, output_directory or Path())
        if key in registry:
            names.append(registry[key])
            continue
        base = stem = stems[item.path] + ("" if item.page is None else f"_page{item.page:04}")
        while (is_video(item.path), get_stem_key(stem)) in taken or (
            is_stem_taken and is_stem_taken(stem, item.path)
        ):
            suffix_counts[base] += 1
            stem = f"{base}_{suffix_counts[base] + 1}"
        taken.add((is_video(item.path), get_stem_key(stem)))
        # From another working directory, the same relative path is another file.
        file = key.rpartition("#")[0]
        is_unique = displayed_files.get(str(item.path), file) == file
        names.append(OutputName(stem, str(item.path if is_unique else item.path.absolute())))
    return names


def save_names(
    items: Sequence[InputItem], names: Sequence[OutputName], output_directory: Path
) -> None:
    registry = _read_registry(output_directory)
    for item, name in zip(items, names, strict=True):
        if os.path.isfile(item.path):  # noqa: PTH113
            registry[_get_item_key(item, output_directory)] = name
    with atomic(output_directory / _REGISTRY_FILE) as temporary_path:
        # Paths are stored escaped, because they need not be valid Unicode.
        temporary_path.write_text(json.dumps(registry), "ascii")


def _read_registry(output_directory: Path) -> dict[str, OutputName]:
    with suppress(OSError, ValueError, TypeError, AttributeError):
        entries = json.loads((output_directory / _REGISTRY_FILE).read_bytes())
        return {key: OutputName(*name) for key, name in entries.items()}
    return {}


def _get_item_key(item: InputItem, output_directory: Path) -> str:
    """The path is relative, so that images and results can be moved together."""
    path, root = item.path.parent.resolve() / item.path.name, output_directory.resolve()
    name = os.path.relpath(path, root) if path.drive == root.drive else path
    return f"{Path(name).as_posix()}#{'' if item.page is None else item.page}"
