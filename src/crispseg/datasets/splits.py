"""The names of splits, as people spell them in folder and file names."""

import os
import re
from pathlib import Path

UNSPLIT = "all"
"""The one split of a dataset that names none."""
LEFT_OVER = "other"
"""Photos in no named split, beside photos that are in one."""
ORDER = ("train", "val", "test", LEFT_OVER, UNSPLIT)

_SPELLINGS = {
    "train": "train",
    "training": "train",
    "trainval": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "minival": "val",
    "test": "test",
    "testing": "test",
}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W\d_A-Za-z]+")
# Words that describe a dataset's files, not their subject: `train_images` is a whole split name.
_GENERIC_WORD = re.compile(
    r"(image|img|photo|frame|mask|label|annotation|instance|set|dataset|split)s?|data|gt|coco|v"
)


def split_named(name: str) -> str | None:
    """Return the split that a name such as `instances_val2017` or `TrainSet` mentions."""
    named = [_SPELLINGS[word] for word in map(str.lower, _WORD.findall(name)) if word in _SPELLINGS]
    return named[-1] if named else None


def parse_split_name(name: str) -> str | None:
    """Return the split of a name that is only a split's, such as `Validation` or `train2017`."""
    return _SPELLINGS.get(name.lower().rstrip("0123456789_-"))


def split_of(folder: Path, root: Path) -> str | None:
    """Return the split that the directories from `root` down to `folder` name.

    Only whole split names count: a class directory `test_tube` is not a split. `root` itself must
    have no other word, so `test_data/` may hold a whole dataset.
    """
    below = folder.relative_to(root).parts if folder.is_relative_to(root) else folder.parts[-2:]
    for name in (*reversed(below), root.absolute().name):
        if split := parse_split_name(name):
            return split
    for directory in reversed((folder, *folder.parents)[: len(below)]):
        words = _find_specific_words(directory.name)
        if words and all(word in _SPELLINGS for word in words):
            return _SPELLINGS[words[-1]]
        if split := _find_paired_split(directory):
            return split
    return None


def find_file_split(file: Path) -> str | None:
    """Return the split of an annotation file such as `lvis_v1_val.json`, not `test_tube.json`."""
    words = _find_specific_words(file.stem)
    return (_SPELLINGS.get(words[-1]) if words else None) or _find_paired_split(file)


def _find_specific_words(name: str) -> list[str]:
    return [
        word for word in map(str.lower, _WORD.findall(name)) if not _GENERIC_WORD.fullmatch(word)
    ]


def _find_paired_split(path: Path) -> str | None:
    """Return the split in a name such as `pets_val`, if a sibling `pets_train` confirms it."""
    matches = [match for match in _WORD.finditer(path.name) if match[0].lower() in _SPELLINGS]
    if not matches:
        return None
    split = _SPELLINGS[matches[-1][0].lower()]
    prefix, suffix = path.name[: matches[-1].start()], path.name[matches[-1].end() :]
    siblings = [
        f"{prefix}{change_case(word)}{suffix}"
        for word, other_split in _SPELLINGS.items()
        if other_split != split
        for change_case in (str.lower, str.title, str.upper)
    ]
    if split == "val" and not suffix:  # Unlike `test` and `train`, this ends no class name.
        siblings.append("train")
    return split if any(os.path.lexists(path.parent / name) for name in siblings) else None
