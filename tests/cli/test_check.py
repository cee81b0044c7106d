import json

import pytest

from crispseg.cli import main
from tests.datasets.builders import TRIANGLE, coco


def run(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(["check", *map(str, arguments)])
    return stop.value.code


def test_a_sound_dataset(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    coco(tmp_path, [{"segmentation": [TRIANGLE], "area": 1}])
    for _ in range(2):  # The first run's report is no part of the dataset.
        assert run(".") == 0
        out = capsys.readouterr().out
        assert "labels.json: annotation 1" in out
        assert out.endswith("problems: 0, warnings: 0, repairs: 1\n")
    assert (tmp_path / "runs/check/contact-sheet.jpg").is_file()


def test_problems_are_printed_as_json_and_fail_the_command(tmp_path, capsys):
    file = coco(tmp_path / "in", [{"segmentation": [TRIANGLE], "image_id": 5}])
    assert run(file, "--json", "--out", tmp_path / "out").startswith(f"error: {file}: annotation 1")
    report = json.loads(capsys.readouterr().out)
    assert (report["ok"], report["findings"][0]["where"]) == (False, "annotation 1")
    assert "no image has id 5" in (tmp_path / "out/report.txt").read_text()
