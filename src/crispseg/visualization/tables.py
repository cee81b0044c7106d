"""Plain-text tables, for terminals and text files."""

from collections.abc import Collection, Sequence

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from crispseg.errors import one_line


def format_table(rows: Sequence[Sequence[str]], text_columns: Collection[int] = (0,)) -> list[str]:
    """Return the table's lines. `text_columns` are left-aligned, and the others right-aligned."""
    columns = (
        Column(justify="left" if i in text_columns else "right") for i in range(len(rows[0]))
    )
    table = Table.grid(*columns, padding=(0, 2))
    for row in rows:
        table.add_row(*(Text(one_line(cell)) for cell in row))  # Text is never parsed as markup.
    # An explicit size keeps the terminal's width from wrapping or truncating cells.
    lines = Console(width=2**31, height=1).render_lines(table, pad=False)
    return ["".join(segment.text for segment in line).rstrip() for line in lines]
