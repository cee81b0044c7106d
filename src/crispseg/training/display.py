"""A run's progress bar, and its deferred Ctrl-C."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn

from crispseg.progress import console


@contextmanager
def progress_bar(shown: bool) -> Iterator[Callable[[float, str], None]]:
    """Yield `show(share, text)`. The bar is drawn only on a terminal."""
    columns = BarColumn(), TaskProgressColumn(), TimeRemainingColumn(), "{task.description}"
    quiet = not (shown and console.is_terminal)
    with Progress(*columns, console=console, transient=True, disable=quiet) as bar:
        task = bar.add_task("", total=1)
        yield lambda share, text: bar.update(task, completed=share, description=text)


@contextmanager
def deferred_interrupts() -> Iterator[threading.Event]:
    """Turn a first Ctrl-C into a request, so that a step is never left half applied."""
    asked = threading.Event()
    on_main = threading.current_thread() is threading.main_thread()
    stops = [s for s in signal.Signals if on_main and s.name in ("SIGINT", "SIGTERM", "SIGHUP")]
    stops = [stop for stop in stops if signal.getsignal(stop) is signal.default_int_handler]

    def request(*_: object) -> None:
        if asked.is_set():
            raise KeyboardInterrupt
        asked.set()

    for stop in stops:
        signal.signal(stop, request)
    try:
        yield asked
    finally:
        for stop in stops:
            signal.signal(stop, signal.default_int_handler)
