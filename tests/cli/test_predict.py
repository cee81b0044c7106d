import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO

import crispseg.inference
from crispseg.cli import main
from crispseg.datasets import read_dataset
from crispseg.inference import Job
from tests.samples import COFFEE


@pytest.fixture(autouse=True)
def workplace(model, tmp_path, monkeypatch):
    """An empty working folder but for `photos/a.jpg`, and the model loaded only once."""
    monkeypatch.setattr(crispseg.inference, "load", lambda *_, **__: model)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos").mkdir()
    shutil.copy(COFFEE, "photos/a.jpg")


def run(*arguments):
    """Return the exit status: 0, 1, or the error's line."""
    with pytest.raises(SystemExit) as stop:
        main(["predict", *arguments])
    return stop.value.code or 0


def names(folder):
    return sorted(path.name for path in folder.glob("[!.]*"))


def test_predictions_open_in_pycocotools_with_cocos_ids(model, tmp_path, capsys):
    assert run("photos") == 0
    assert "1 cup" in capsys.readouterr().out
    coco, found = COCO("runs/predict/predictions.json"), model.predict(COFFEE)
    rows = coco.dataset["annotations"]
    assert coco.cats[47]["name"] == "cup"
    assert [coco.cats[row["category_id"]]["name"] for row in rows] == found.names.tolist()
    assert [row["segmentation"] for row in rows] == [mask.to_rle() for mask in found.masks]
    assert np.array(Image.open("runs/predict/overlays/a.jpg")).shape == (400, 600, 3)
    assert run("photos", "--no-overlay") == 0
    assert names(tmp_path / "runs") == ["predict", "predict-2"]
    assert not (tmp_path / "runs/predict-2/overlays").exists()


def test_cutouts_and_the_table_agree_and_stale_cutouts_go(tmp_path):
    assert run("photos", "--conf", "0.05", "--format", "cutouts", "--out", "o") == 0
    assert len(names(tmp_path / "o/cutouts/a")) > 1
    assert run("photos", "--classes", "cup, dog", "--format", "cutouts,csv", "--out", "o") == 0
    assert names(tmp_path / "o/cutouts/a") == ["1_cup.png"]
    (row,) = csv.DictReader((tmp_path / "o/objects.csv").read_text("utf-8-sig").splitlines())
    alpha = np.array(Image.open("o/cutouts/a/1_cup.png"))[..., 3]
    assert (row["class"], int(row["area_px"])) == ("cup", np.count_nonzero(alpha))


@pytest.mark.parametrize("format", ["yolo", "labelme", "png"])
def test_each_label_format_is_written(format, tmp_path):
    options = ("--classes", "cup", "--no-overlay", "--out", "photos")
    assert run("photos", "--format", format, *options) == 0
    (written,) = read_dataset("photos", format).samples
    (expected,) = read_dataset("photos/predictions.json").samples
    assert [x.mask() for x in written.objects] == [x.mask() for x in expected.objects]


def test_bad_files_are_named_and_the_rest_saved(tmp_path, capsys):
    (tmp_path / "photos/empty.png").touch()
    (tmp_path / "photos/cut.jpg").write_bytes(COFFEE.read_bytes()[:9000])
    Image.open(COFFEE).save("photos/a.png")
    assert run("gone.jpg", "photos", "--out", "o") == 1
    lines = capsys.readouterr().err.splitlines()
    assert [line.split(":")[1] for line in lines] == [
        f" cannot read {name}" for name in ("gone.jpg", "photos/cut.jpg", "photos/empty.png")
    ]
    assert names(tmp_path / "o/overlays") == ["a_jpg.jpg", "a_png.jpg"]
    saved = (tmp_path / "o/predictions.json").read_text()
    assert len(json.loads(saved)["images"]) == 2
    assert run("gone.jpg", "--out", "o") == 1
    assert (tmp_path / "o/predictions.json").read_text() == saved


def test_a_second_run_skips_its_own_pictures_and_spares_the_users(tmp_path):
    for _ in range(2):
        assert run("photos", "--out", "photos", "--format", "cutouts") == 0
    assert names(tmp_path / "photos/overlays") == ["a.jpg"]
    (tmp_path / "photos/predictions.json").write_text("corrected by hand")
    assert "was kept" in run("photos/a.jpg", "--out", "photos")
    assert (tmp_path / "photos/predictions.json").read_text() == "corrected by hand"


def test_our_pictures_are_never_taken_for_photos(tmp_path):
    for _ in range(2):
        assert run(".", "--format", "cutouts,png") == 0
    assert run("photos", "--format", "yolo,cutouts", "--out", "photos") == 0
    assert Job(".").photos == [Path("photos/a.jpg")]
    assert [sample.path for sample in read_dataset(".", "yolo").samples] == [Path("photos/a.jpg")]


def test_a_corrected_label_is_kept_and_the_other_photos_are_saved(tmp_path, capsys):
    shutil.copy(COFFEE, "photos/predictions.jpg")
    assert run("photos", "--format", "labelme", "--out", "o") == 0
    (tmp_path / "o/a.json").write_text("corrected")
    assert run("photos", "--format", "labelme", "--out", "o") == 0
    assert "Skipped 1 already annotated" in capsys.readouterr().out
    assert (tmp_path / "o/a.json").read_text() == "corrected"
    assert len(read_dataset("o/predictions.json").samples) == 2


def test_a_photo_too_long_for_jpeg_gets_an_overlay(tmp_path):
    Image.new("RGB", (66_000, 4)).save("long.png")
    assert run("long.png", "--out", "o") == 0
    assert names(tmp_path / "o/overlays") == ["long.png"]


def test_a_terminated_run_saves_its_results(tmp_path):
    for number in range(60):
        shutil.copy(COFFEE, f"photos/{number}.jpg")
    command = [sys.executable, "-u", "-m", "crispseg", "predict", "photos", "--device", "cpu"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        process.stdout.readline()
        process.terminate()
        assert "Saved" in process.stdout.read()
    assert process.returncode == 130
    assert 1 <= len(read_dataset("runs/predict").samples) < 61


def test_stopping_early_keeps_the_results_so_far(model, tmp_path):
    shutil.copy(COFFEE, "photos/b.jpg")
    results = Job("photos", "o", "csv").run(model)
    next(results)
    with pytest.raises(KeyboardInterrupt):
        results.throw(KeyboardInterrupt())
    assert len(json.loads((tmp_path / "o/predictions.json").read_text())["images"]) == 1
    assert "cup" in (tmp_path / "o/objects.csv").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["photos", "--format", "xml"], "choose from coco"),
        (["photos", "--classes", "mug"], "no class 'mug'"),
        (["photos", "--out", "photos/a.jpg"], "cannot write"),
        (["nothing"], "no images in nothing"),
    ],
)
def test_mistakes_give_one_line(arguments, message, tmp_path):
    (tmp_path / "nothing").mkdir()
    status = run(*arguments)
    assert message in status
    assert "\n" not in status


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "crispseg", "predict", "--help"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "--classes" in done.stdout
    assert not any(f" {name}\n" in done.stderr for name in ("numpy", "torch", "openvino"))
