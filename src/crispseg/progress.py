"""Progress and messages, on standard error."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def track[Item](
    items: Iterable[Item], description: str, total: int | None = None
) -> Iterator[Item]:
    """Yield `items` under a progress bar, which is drawn only on a terminal."""
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    quiet = not console.is_terminal
    # Results printed to the same terminal go above the bar; piped ones must stay in the pipe.
    above = sys.stdout.isatty()
    with Progress(
        *columns, console=console, transient=True, disable=quiet, redirect_stdout=above
    ) as bar:
        yield from bar.track(items, total=total, description=description)


@contextmanager
def step(description: str) -> Iterator[None]:
    """Announce a slow step, with a spinner on a terminal."""
    console.print(description)
    with console.status(""):
        yield
