from crispseg.visualization.tables import format_table


def test_columns_are_aligned_by_display_width():
    rows = [["class", "count", "note"], ["猫", "7", "a"]]
    assert format_table(rows, text_columns=(0, 2)) == ["class  count  note", "猫         7  a"]


def test_cells_are_never_markup_and_never_truncated(monkeypatch):
    for name, value in {"COLUMNS": "20", "FORCE_COLOR": "1", "TERM": "dumb"}.items():
        monkeypatch.setenv(name, value)
    name = "[red]cat[/blue] :dog: " * 20 + "x"
    assert format_table([[name, "1"]]) == [f"{name}  1"]
    assert format_table([["a\nb\x1b[2J"]]) == ["a\\nb\\x1b[2J"]
