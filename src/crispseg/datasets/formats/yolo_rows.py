"""The rows of a YOLO label file: separators, and the optional score and track id columns."""

import re
from typing import Literal

Rows = dict[int, list[str]]
"""The fields of each row, by line number."""
ExtraColumns = tuple[Literal["score", "track_id"], ...]

_TRACK_ID = re.compile(r"[1-9][0-9]*")


def split_rows(text: str) -> Rows:
    lines = enumerate(text.splitlines(), 1)
    return {number: fields for number, line in lines if (fields := _split_row(line))}


def _split_row(line: str) -> list[str]:
    line = line.partition("#")[0].replace('"', " ").strip()
    if ";" in line:  # Spreadsheets use this separator where the decimal mark is a comma.
        line = line.replace(",", ".").replace(";", " ")
    elif "." in line or not re.match(r"[^\s,]+\s+[^\s,]", line):
        line = line.replace(",", " ")
    return line.split()


def find_extra_columns(rows: Rows) -> ExtraColumns | None:
    """Return the columns after the coordinates, which Ultralytics appends to every row or none.

    None means that each row ends in a bare `1`: a coordinate, or a track id after a score.
    """
    fields = list(rows.values())
    if not fields or min(map(len, fields)) < 6:
        return ()
    ends_in_integer = all(_TRACK_ID.fullmatch(row[-1]) for row in fields)
    if all(len(row) % 2 == 0 for row in fields):
        # Track ids are unique within an image, so a column of repeated ones holds scores.
        is_constant = len(fields) > 1 and all(row[-1] == "1" for row in fields)
        return ("track_id",) if ends_in_integer and not is_constant else ("score",)
    if ends_in_integer and all(len(row) % 2 for row in fields):
        if len({row[-1] for row in fields}) < len(fields):
            return ()
        return None if [row[-1] for row in fields] == ["1"] else ("score", "track_id")
    return ()
