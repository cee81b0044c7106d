import os
import subprocess
import sys
from pathlib import Path

import pytest

from crispseg.cli import main
from tests.evaluation.scenes import photo_set


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    photo_set(Path("data"))
    Path("m").mkdir()
    for name in "m/crispseg.json", "m/last.pt", "yolo.pt", "data.zip":
        Path(name).write_text("{}")


@pytest.mark.parametrize(
    ("command", "remedy"),
    [
        ("check m", "m is a model; name labelled photos"),
        ("check data.zip", "not a valid zip file .* download it again"),
        ("check data --out yolo.pt", "name a folder, not a file"),
        ("predict m", "name photos"),
        ("predict data --model m/last.pt", "name its folder, m"),
        ("predict data --model yolo.pt", "which holds a crispseg.json"),
        ("predict data --model data", "name a model's folder"),
    ],
)
def test_a_mistake_is_told_its_remedy(command, remedy):
    with pytest.raises(SystemExit, match=remedy):
        main(command.split())


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_full_disk_behind_standard_output_is_one_line(unbuffered):
    command = [sys.executable, "-m", "crispseg", "check", "data"]
    env = os.environ | {"PYTHONUNBUFFERED": unbuffered}
    with Path("/dev/full").open("w") as full:
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True, env=env)
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1].startswith("error: No space left on device; free")
