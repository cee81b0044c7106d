"""HTML views for notebooks."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

from crispseg.errors import CrispsegError
from crispseg.structures import Instances
from crispseg.visualization.html import render_template

_TEMPLATE = "visualization/notebook.html.j2"
_MAX_IMAGE_SIZE, _MAX_ROWS = 900, 20  # These keep a notebook's file small.


def render_table(rows: Sequence[Sequence[str]], notes: Iterable[str]) -> str:
    """Render a table whose first row is its header, and a paragraph for each note."""
    return render_template(_TEMPLATE, rows=rows, notes=notes)


def render_instances(instances: Instances) -> str:
    """Render the overlay, and a table of the first instances."""
    overlay = None
    with suppress(CrispsegError):  # The source image may be unknown or deleted.
        overlay = instances.draw()
        overlay.thumbnail((_MAX_IMAGE_SIZE, _MAX_IMAGE_SIZE))
    head = instances[:_MAX_ROWS]
    columns = zip(head.names, head.scores, head.boxes, head.areas, strict=True)
    rows = [["", "class", "score", "left", "top", "right", "bottom", "area"]] + [
        [str(index), name, f"{score:.2f}", *(f"{edge:.0f}" for edge in box), f"{area:,}"]
        for index, (name, score, box, area) in enumerate(columns)
    ]
    omitted_count = len(instances) - len(head)
    return render_template(
        _TEMPLATE,
        title=repr(instances).strip("<>"),
        overlay=overlay,
        summary=instances.summary(),
        rows=rows if len(head) else [],
        notes=[f"and {omitted_count:,} more"] if omitted_count else [],
    )
