"""The command line: one module per command.

Each command imports the library inside its function, so that `--help` starts quickly.
"""

import io
import logging
import os
import signal
import sys

from cyclopts import App

from crispseg.cli.check import check
from crispseg.cli.convert import convert
from crispseg.cli.eval import evaluate
from crispseg.cli.export import export
from crispseg.cli.predict import predict
from crispseg.cli.refine import refine
from crispseg.cli.train import train
from crispseg.cli.transform import transform
from crispseg.errors import CrispsegError, explained

app = App(name="crispseg", help="Instance segmentation with crisp masks, fast on a CPU.")
app.command(predict)
app.command(train)
app.command(refine)
app.command(evaluate, name="eval")
app.command(export)
app.command(check)
app.command(convert)
app.command(transform)


def main(arguments: list[str] | None = None) -> None:
    """Run one command, turning a user's mistake into one line and exit status 1."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # Names may not fit the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.getLogger("tifffile").disabled = True  # A damaged TIFF gets our own one-line error.
    # A command that is told to stop saves its results, as it does on Ctrl-C.
    for stop in signal.Signals:
        if stop.name in ("SIGTERM", "SIGHUP") and signal.getsignal(stop) == signal.SIG_DFL:
            signal.signal(stop, signal.default_int_handler)
    try:
        try:
            app(arguments)
        finally:
            _flush()
    except CrispsegError as error:
        sys.exit(f"error: {error}")
    except BrokenPipeError:  # The reader, such as `head`, has gone.
        sys.exit(1)
    except OSError as error:  # Such as a full disk behind standard output.
        if error.errno is None:  # Not the system's, so its traceback is of use.
            raise
        sys.exit(f"error: {f'{error.filename}: ' if error.filename else ''}{explained(error)}")


def _flush() -> None:
    """Fail now, and not again as Python exits, if standard output takes no more."""
    try:
        if sys.stdout:
            sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise
