"""What the commands share: kinds of options, and following a job to its end."""

from collections.abc import Generator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from crispseg.errors import CrispsegError

if TYPE_CHECKING:
    from crispseg.inference.batch import Batch

CommaList = Annotated[list[str] | None, Parameter(negative=())]
Flag = Annotated[bool, Parameter(negative=(), show_default=False)]


def split_commas(values: list[str] | None) -> list[str]:
    return [part.strip() for value in values or [] for part in value.split(",") if part.strip()]


def follow(job: Batch, results: Generator[tuple[Path, Any]], each: bool) -> int:
    """Print each failure, and `each` result too. Return the exit status."""
    from crispseg.progress import console

    try:
        with closing(results):
            for path, outcome in results:
                if isinstance(outcome, CrispsegError):
                    console.print(f"error: {outcome}")
                elif each:  # In one write, so that the lines of several processes stay whole.
                    print(f"{path}: {outcome.summary()}\n", end="")
    except KeyboardInterrupt:
        if job.processes.leads:
            advice = f" To continue, repeat the command with --resume --out {job.out}"
            console.print(f"Stopped.{advice if job.out else ''}")
        return 130
    # torchrun ends every process when one fails, and the leader may still be reporting.
    return int(job.processes.leads and job.failed > 0)


def saved_line(job: Batch, overlay: bool) -> str:
    """The last line is the one that is read, so it owns up to failures that scrolled away."""
    failed = f"; {job.failed:,} failed, as named above" if job.failed else ""
    return f"Saved predictions.json{' and overlays' * overlay} in {job.out}{failed}"
