import csv

import numpy as np
import pytest

from crispseg.media import open_table
from crispseg.structures import Instances, Mask


def one_object(name):
    mask = Mask.from_crop(np.ones((2, 3)), 1, 2, (10, 20))
    return Instances([[2.04, 1, 5, 3]], [0.87654], [0], [mask], [name], (10, 20))


def rows_for(tmp_path, image, name):
    with open_table(tmp_path / "objects.csv") as add:
        add(image, one_object(name))
    with (tmp_path / "objects.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_a_row_an_object_that_excel_reads_as_utf_8(tmp_path):
    (row,) = rows_for(tmp_path, 'a, "b".jpg', "사과")
    numbers = ["0.8765", "2.0", "1.0", "5.0", "3.0", "6", "0.03"]
    assert list(row.values()) == ['a, "b".jpg', "사과", *numbers]
    assert (tmp_path / "objects.csv").read_bytes().startswith(b"\xef\xbb\xbf")


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "\r=1", "\uff1d1"])
def test_text_is_never_a_formula(tmp_path, text):
    (row,) = rows_for(tmp_path, text, text)
    assert row["image"] == row["class"] == f"'{text}"


def test_an_interrupted_table_leaves_the_old_one(tmp_path):
    path = tmp_path / "objects.csv"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), open_table(path) as add:
        add("a.jpg", one_object("cat"))
        raise KeyboardInterrupt
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
