"""A CSV table of objects, for spreadsheets."""

import csv
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from crispseg.files import atomic
from crispseg.structures import Instances

COLUMNS = ("image", "class", "score", "left", "top", "right", "bottom", "area_px", "area_share")

Row = Sequence[str | float]

_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")  # Excel takes the full-width forms too.


@contextmanager
def open_table(path: Path) -> Iterator[Callable[[str, Instances], None]]:
    """Yield `add(image_name, found)`, which writes a row an object and holds nothing back.

    The file appears at `path` when the block succeeds.
    """
    with open_rows(path) as add_rows:
        yield lambda image_name, found: add_rows(table_rows(image_name, found))


@contextmanager
def open_rows(
    path: Path, columns: Sequence[str] = COLUMNS
) -> Iterator[Callable[[Iterable[Row]], None]]:
    """As `open_table`, for rows that are already made."""
    with (
        atomic(path) as scratch,
        # Excel takes a file for UTF-8 only if it starts with a byte-order mark.
        scratch.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file,
    ):
        # Quoted, so that no locale's separator can split text into a cell that starts a formula.
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(columns)
        yield writer.writerows


def read_rows(path: Path) -> Iterator[Row]:
    """Yield the header, then each row, of an unmodified table that `open_rows` wrote."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        for name, class_name, *numbers in (reader := csv.reader(file)):
            is_header = reader.line_num == 1
            yield [name, class_name, *(x if is_header or not x else json.loads(x) for x in numbers)]


def format_image_name(image_name: str) -> str:
    """Return the text that the `image` column holds for `image_name`."""
    return escape_formula(image_name).encode(errors="backslashreplace").decode()


def table_rows(image_name: str, found: Instances) -> list[Row]:
    """The values of `COLUMNS` for each object."""
    pixels = found.size[0] * found.size[1]
    rows: list[Row] = []
    for label, score, box, mask in zip(
        found.labels, found.scores.tolist(), found.boxes.tolist(), found.masks, strict=True
    ):
        texts = escape_formula(image_name), escape_formula(found.classes[label])
        edges = (round(edge, 1) for edge in box)
        share = float(f"{mask.area / pixels:.4g}")
        rows.append((*texts, round(score, 4), *edges, mask.area, share))
    return rows


def escape_formula(text: str) -> str:
    """Put an apostrophe before what a spreadsheet would run as a formula."""
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text
