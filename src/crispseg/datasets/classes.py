"""One list of classes for all the label files of a dataset, matched by name."""

import itertools
import re
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from crispseg.datasets.findings import Findings
from crispseg.datasets.parsing import read_lines
from crispseg.datasets.shapes import Id
from crispseg.errors import CrispsegError

DEFAULT_CLASS = "object"
NOT_CLASSES = ("__ignore__", "_background_")
"""LabelMe's names for pixels that belong to no object."""


@dataclass
class Category:
    name: str
    declared: bool
    """Whether a list of classes has it, which then sets the order."""
    id: Id | None = None
    details: dict[str, Any] = field(default_factory=dict)
    dropped: bool = False


class Classes:
    """Gives each name a provisional label while files are read, and the final order after."""

    def __init__(self, log: Findings) -> None:
        self.categories: list[Category] = []
        self._labels: dict[str, int] = {}
        self._log = log

    def label(self, name: str, file: Path, *, declared: bool = False) -> int:
        tidy = unicodedata.normalize("NFC", " ".join(name.split()))
        if not tidy:
            raise CrispsegError("the class name is empty; give the object a class")
        if tidy != unicodedata.normalize("NFC", name):
            self._log.repair("stray white space was removed from a class name", file, repr(name))
        if tidy not in self._labels:
            self._labels[tidy] = len(self.categories)
            self.categories.append(Category(tidy, declared))
        return self._labels[tidy]

    def declare(self, name: str, file: Path, id: Id | None = None, details: Any = None) -> int:
        """Enter a class from a list. The first list to name it sets its place and its id."""
        label = self.label(name, file, declared=True)
        category = self.categories[label]
        if category.id is None:
            category.id, category.details = id, details or {}
        elif id is not None and str(id) != str(category.id):
            self._log.repair("a class has more than one id; it was matched by name", file, name)
        return label

    def declare_from(self, file: Path) -> None:
        """Take the order of classes from a text file of one name a line, if there is one."""
        if file.is_file():
            with self._log.about(file):
                for name in read_lines(file):
                    if name not in NOT_CLASSES:
                        self.declare(name, file)

    def final(self) -> tuple[list[Category], dict[int, int]]:
        """Return the classes, each with an id of its own, and the final label of each label."""
        every = self.categories
        order = sorted(
            (label for label, category in enumerate(every) if not category.dropped),
            key=lambda n: (0, n, "") if every[n].declared else (1, 0, _natural(every[n].name)),
        )
        stated = {str(category.id) for category in every}
        free = (id for id in itertools.count(1) if str(id) not in stated)
        taken = set()
        for label in order:
            if every[label].id is None or str(every[label].id) in taken:
                every[label].id = next(free)
            taken.add(str(every[label].id))
        return [every[label] for label in order], {old: new for new, old in enumerate(order)}


def _natural(name: str) -> str:
    """A sort key that puts `part 2` before `part 10`."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(12), name)
