import pytest

from crispseg.cli import main
from tests.datasets.builders import SQUARE, TRIANGLE, coco, masks_of, oracle, same


def run(data, to, out):
    with pytest.raises(SystemExit) as stop:
        main(["convert", str(data), "--to", to, "--out", str(out)])
    return stop.value.code


def test_it_says_what_was_repaired_and_lost(tmp_path, capsys):
    entries = [{"segmentation": [TRIANGLE], "area": 1}, {"segmentation": [SQUARE], "iscrowd": 1}]
    assert run(coco(tmp_path / "in", entries), "yolo", tmp_path / "out") == 0
    out = capsys.readouterr().out
    assert "repair: an area disagreed" in out
    assert "yolo: an ignore region was left out (×1)" in out
    assert same(masks_of(tmp_path / "out"), [oracle(TRIANGLE)])


def test_an_unknown_format(tmp_path):
    assert "choose from coco, yolo" in run(coco(tmp_path / "in", []), "voc", tmp_path / "out")
