"""What a run has measured so far: as a CSV file, TensorBoard events and curves."""

import csv
import io
import time
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from crispseg.errors import CrispsegError
from crispseg.evaluation import Curves

Row = dict[str, float]
"""`step`, `epoch`, `seconds` and `rate`, each `loss/NAME`, and if validated each `ap/KIND`."""


def to_csv(rows: list[Row]) -> bytes:
    text = io.StringIO()
    writer = csv.DictWriter(text, list({name: None for row in rows for name in row}))
    writer.writeheader()
    writer.writerows({name: f"{value:.7g}" for name, value in row.items()} for row in rows)
    return text.getvalue().encode()


def curves(rows: list[Row]) -> Curves:
    charts: dict[str, dict[str, list[tuple[float, float]]]] = {}
    for title, prefix in (("Validation AP", "ap/"), ("Loss", "loss/")):
        for row in rows:
            for name in (name for name in row if name.startswith(prefix)):
                series = charts.setdefault(title, {}).setdefault(name.removeprefix(prefix), [])
                series.append((row["step"], row[name]))
    return charts


class Board:
    """Appends TensorBoard events. `SummaryWriter` writes in a thread, which a full disk kills."""

    def __init__(self, folder: Path, first_step: int) -> None:
        self._file = folder / f"events.out.tfevents.{int(time.time())}"
        self._append(Event(file_version="brain.Event:2"))
        # This hides the steps that an interrupted run logged after its last checkpoint.
        self._append(Event(step=first_step + 1, session_log=SessionLog(status=SessionLog.START)))

    def add(self, row: Row) -> None:
        values = [Summary.Value(tag=k, simple_value=v) for k, v in row.items() if k != "step"]
        self._append(Event(step=int(row["step"]), summary=Summary(value=values)))

    def _append(self, event: Event) -> None:
        event.wall_time = time.time()
        try:
            with self._file.open("ab") as file:
                RecordWriter(file).write(event.SerializeToString())
        except OSError as error:
            raise CrispsegError(f"cannot write {self._file}: {error.strerror}") from error
