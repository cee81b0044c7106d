"""What reading or writing a dataset repaired, doubted or could not resolve."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from msgspec import Struct

from crispseg.errors import CrispsegError, one_line

Level = Literal["problem", "warning", "repair"]


class Finding(Struct, frozen=True, gc=False):
    """One event. `what` is the same for every finding of a kind, so that they can be counted."""

    level: Level
    what: str
    file: Path
    where: str = ""
    """The object, line or photo inside `file`."""

    def __str__(self) -> str:
        return one_line(": ".join(filter(None, (str(self.file), self.where, self.what))))


class Findings(list[Finding]):
    """A log that stops at the first problem if `strict`, and otherwise collects them all."""

    strict = True

    def repair(self, what: str, file: Path, where: str = "") -> None:
        self.append(Finding("repair", what, file, where))

    def warn(self, what: str, file: Path, where: str = "") -> None:
        self.append(Finding("warning", what, file, where))

    def problem(self, what: str, file: Path, where: str = "") -> None:
        finding = Finding("problem", what, file, where)
        if self.strict:
            raise Refusal(str(finding))
        self.append(finding)

    @contextmanager
    def about(self, file: Path, where: str = "") -> Iterator[None]:
        """Turn an error in the block into a problem with `file`, and go on after the block."""
        try:
            yield
        except Refusal:
            raise
        except CrispsegError as error:
            self.problem(str(error), file, where)


class Refusal(CrispsegError):
    """A problem whose message already names its file and object."""


def group(findings: Iterable[Finding]) -> dict[tuple[Level, str], list[Finding]]:
    """Gather findings by kind: problems first, then warnings, then repairs."""
    kinds: dict[tuple[Level, str], list[Finding]] = {}
    for finding in findings:
        kinds.setdefault((finding.level, finding.what), []).append(finding)
    order = ("problem", "warning", "repair")
    return dict(sorted(kinds.items(), key=lambda kind: order.index(kind[0][0])))


def summarise(findings: Iterable[Finding]) -> list[str]:
    """Return one line for each kind of finding, with its count."""
    return [
        one_line(f"{level}: {what} (×{len(found):,})")
        for (level, what), found in group(findings).items()
    ]
