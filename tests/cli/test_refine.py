import json

import cv2
import numpy as np
import pytest
from PIL import Image

from crispseg import Mask, read_dataset
from crispseg.cli import main
from crispseg.inference import RefineJob, load_refiner

SIZE = (120, 160)
DISC = Mask.from_array(cv2.circle(np.zeros(SIZE, np.uint8), (70, 60), 40, 1, -1))
OCTAGON = [53, 20, 87, 20, 111, 43, 111, 77, 87, 101, 53, 101, 30, 77, 30, 43]
CROWD = Mask.from_crop(np.ones((9, 9)), 0, 140, SIZE).to_rle()
BOX = [30, 20, 81, 81]


def write_split(folder, name="a.png"):
    folder.mkdir(parents=True)
    colours = np.where(DISC.to_array()[..., None], (220, 60, 50), (40, 90, 130))
    Image.fromarray(colours.astype(np.uint8)).save(folder / name)
    both = {"image_id": 41, "category_id": 7}
    labels = {
        "info": {"description": "COCO 2017"},
        "images": [{"id": 41, "file_name": name, "height": 120, "width": 160, "license": 3}],
        "categories": [{"id": 2, "name": "idle"}, {"id": 7, "name": "disc", "supercategory": "x"}],
        "annotations": [
            both | {"id": 0, "bbox": BOX, "segmentation": []},
            both | {"id": "crowd", "iscrowd": 1, "segmentation": CROWD},
            both | {"id": 90, "segmentation": [OCTAGON]},
        ],
    }
    (folder / "labels.json").write_text(json.dumps(labels))
    return folder


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_split(tmp_path / "data")


def refine(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(["refine", *map(str, arguments), "--device", "cpu"])
    return stop.value.code


def saved(folder):
    return json.loads((folder / "predictions.json").read_text())


def is_the_disc(annotation):
    return Mask.from_rle(annotation["segmentation"]).iou(DISC) > 0.96


def test_masks_change_and_all_else_passes_through(data, tmp_path, capsys):
    before = (data / "labels.json").read_bytes()
    assert refine(data) == 0
    result = saved(tmp_path / "runs/refine")
    boxed, crowd, drawn = result["annotations"]
    assert [x["id"] for x in result["annotations"]] == [0, "crowd", 90]
    assert {(x["image_id"], x["category_id"], x["score"]) for x in (boxed, drawn)} == {(41, 7, 1)}
    assert result["categories"] == json.loads(before)["categories"]
    assert result["images"][0]["license"] == 3
    assert is_the_disc(boxed) and boxed["bbox"] == BOX
    assert Mask.from_rle(drawn["segmentation"]) == Mask.from_polygons([OCTAGON], SIZE)
    assert (crowd["iscrowd"], crowd["segmentation"]) == (1, CROWD)
    assert (tmp_path / "runs/refine/overlays/a.jpg").exists()
    assert (data / "labels.json").read_bytes() == before
    assert "masks, passed through (--from masks refines them): 1" in capsys.readouterr().out


def test_from_chooses_the_prompt(data, tmp_path, capsys):
    refine(data, "--from", "boxes", "--out", "boxes", "--no-overlay")
    assert "refined from a box: 2" in capsys.readouterr().out
    refine(data, "--from", "masks", "--out", "masks", "--no-overlay")
    assert "with a box alone, passed through: 1" in capsys.readouterr().out
    assert saved(tmp_path / "masks")["annotations"][0]["segmentation"] == []


def test_a_results_list_and_then_our_own_file(data, tmp_path):
    both = {"image_id": 41, "category_id": 7}
    results = [
        both | {"score": 0.5, "bbox": BOX},
        both | {"score": 0.25, "bbox": [29.5, 19, 83, 83], "segmentation": [OCTAGON], "id": 1},
        both | {"score": 0.125, "bbox": [500, 0, 9, 9]},
    ]
    (tmp_path / "results.json").write_text(json.dumps(results))
    assert refine(data, "--predictions", "results.json", "--out", "first") == 0
    assert refine(data, "--predictions", "first/predictions.json", "--out", "second") == 0
    for run in ("first", "second"):
        found = saved(tmp_path / run)["annotations"]
        assert [(x["id"], x["score"]) for x in found] == [(2, 0.5), (1, 0.25), (3, 0.125)]
        assert [x["bbox"] for x in found] == [x["bbox"] for x in results]
        assert is_the_disc(found[0]) and is_the_disc(found[1])


def test_formats_are_whole_datasets_that_keep_splits_and_ids(tmp_path, capsys):
    for split in ("train", "val"):
        write_split(tmp_path / "data" / split, f"{split}.png")
    out = tmp_path / "data/refined"
    assert refine(tmp_path / "data", "--format", "coco,yolo,csv", "--out", out) == 0
    assert "a repeated image id was replaced (×1)" in capsys.readouterr().err
    assert [image["id"] for image in saved(out)["images"]] == [41, 42]
    assert len({x["id"] for x in saved(out)["annotations"]}) == 6
    for split in read_dataset(out / "coco").splits.values():
        assert [(x.id, x.score) for x in split[0].objects] == [
            (0, None),
            ("crowd", None),
            (90, None),
        ]
    yolo = read_dataset(out / "yolo")
    assert list(yolo.splits) == ["train", "val"]
    assert yolo.samples[0].objects[0].mask().iou(DISC) > 0.96
    assert len((out / "objects.csv").read_text().splitlines()) == 5
    assert len(read_dataset(tmp_path / "data").samples) == 2  # The results are not labels.


def test_an_unreadable_photo_is_named_and_its_objects_are_kept(tmp_path, capsys):
    for split in ("train", "val"):
        write_split(tmp_path / "data" / split)
    (tmp_path / "data/train/a.png").write_bytes(b"")
    assert refine(tmp_path / "data", "--out", tmp_path / "out") == 1
    assert "a.png" in capsys.readouterr().err
    found = saved(tmp_path / "out")["annotations"]
    assert len(found) == 6 and found[0]["segmentation"] == [] and is_the_disc(found[3])


def test_a_stopped_run_saves_its_predictions_but_no_half_dataset(tmp_path):
    for split in ("train", "val"):
        write_split(tmp_path / "data" / split)
    run = RefineJob(tmp_path / "data", tmp_path / "out", "coco").run(load_refiner(device="cpu"))
    next(run)
    run.close()
    assert len(saved(tmp_path / "out")["images"]) == 1
    assert not (tmp_path / "out/coco/annotations").exists()


@pytest.mark.parametrize(
    ("arguments", "text", "advice"),
    [
        (["--out", "data"], "", "choose another --out"),
        (["--out", "mine"], "{}", "not an earlier run's untouched output"),
        (["--format", "tiff"], "", "choose from coco"),
        (["--split", "val"], "", "choose from all"),
        (["--predictions", "gone.json"], "", "gone.json"),
        (["--predictions", "mine/predictions.json"], "[", "predictions.json"),
        (["--predictions", "mine/predictions.json", "--out", "mine"], "[]", "another --out"),
        (
            ["--predictions", "mine/predictions.json"],
            '[{"image_id": 5, "category_id": 7, "bbox": [1, 1, 5, 5]}]',
            "no image has id 5",
        ),
        (
            ["--predictions", "mine/predictions.json", "--from", "masks"],
            '[{"image_id": 41, "category_id": 7, "bbox": [1, 1, 5, 5]}]',
            "drop --from masks",
        ),
    ],
)
def test_mistakes_say_what_to_do(data, tmp_path, arguments, text, advice):
    (mine := tmp_path / "mine/predictions.json").parent.mkdir()
    mine.write_text(text)
    assert advice in refine(data, *arguments)
    assert mine.read_text() == text
    assert not (tmp_path / "runs").exists()
