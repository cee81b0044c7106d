"""`predict` and `refine` into directories that already hold annotations or results."""

import csv
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tifffile
import yaml
from pycocotools.coco import COCO

import crispseg.inference
from crispseg.datasets import check_dataset, read_dataset, write_dataset
from crispseg.inference import Job, RefineJob
from tests.clips import write_clip
from tests.datasets.builders import SIZE, SQUARE, coco_file, labelme_file, pairs, put, yolo_row
from tests.stubs import Blobs, BoxFiller, blob_model, command

ANNOTATION_FORMATS = ["labelme", "yolo", "png"]


@pytest.fixture(autouse=True)
def pipeline(tmp_path, monkeypatch):
    blobs = Blobs()
    monkeypatch.setattr(crispseg.inference, "load", lambda *_, **__: blob_model(blobs))
    monkeypatch.setattr(crispseg.inference, "load_refiner", lambda *_, **__: BoxFiller())
    monkeypatch.chdir(tmp_path)
    return blobs


def run_command(line):
    return command(*line.split())


def write_image(path, channel=0, width=6):
    """Write an image in which `Blobs` finds one object, whose class index is `channel`."""
    image = np.zeros((*SIZE, 3), np.uint8)
    image[10:15, 20 : 20 + width, channel] = 255
    return put(Path(path), image)


def write_labelme(path, *shapes):
    write_image(path)
    shapes = shapes or [{"label": "scratch", "points": pairs(SQUARE)}]
    put(Path(path).with_suffix(".json"), labelme_file(shapes, Path(path).name))


def read_names(path):
    dataset = read_dataset(path)
    return {
        sample.path.stem: [dataset.classes[x.label] for x in sample.objects]
        if sample.is_labeled
        else None
        for sample in dataset.samples
    }


def read_files(directory):
    paths = Path(directory).rglob("*.*")
    return {path: path.read_bytes() for path in paths if ".crispseg" not in str(path)}


def read_table(path):
    return list(csv.DictReader(Path(path).read_text("utf-8-sig").splitlines()))


def interrupt_after(count, results):
    for _ in range(count):
        next(results)
    results.close()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("classes.txt", "scratch\nBlue"),
        ("classes.txt", "\ufeffscratch\r\nBlue\r\n\r\n"),
        ("labels/classes.txt", "scratch\nBlue\n"),
        ("data.yaml", "train: images\nnc: 2\nnames: [scratch, Blue]  # mine\n"),
        ("parts.yml", "\ufeffnames:\r\n  0: scratch\r\n  1: Blue # mine\r\ntrain: images\r\n"),
        ("data.yaml", "names:\n- scratch\n- 'Blue'\n# mine\nnc: 2"),
    ],
)
def test_yolo_predictions_use_and_extend_the_existing_class_list(name, text):
    write_image("data/images/old.png")
    put(Path("data/labels/old.txt"), yolo_row(SQUARE))
    class_list = put(Path("data", name), text)
    write_image("data/images/known.png", channel=2)
    write_image("data/images/new.png")
    write_image("outside.png", channel=1)
    assert run_command("predict data outside.png --format yolo --out data") == 0
    assert read_names("data") == {"old": ["scratch"], "known": ["Blue"], "new": ["red"]}
    assert read_dataset("data").classes == ("scratch", "Blue", "red", "=green")
    if "mine" in text:
        assert "# mine" in class_list.read_text()
        assert yaml.safe_load(class_list.read_bytes()).get("nc", 4) == 4
    check_dataset("data").raise_problems()


def test_yolo_predictions_are_refused_where_class_indices_cannot_be_matched(capsys):
    write_image("data/train/images/old.png")
    write_image("data/train/images/new.png")
    put(Path("data/train/labels/old.txt"), yolo_row(SQUARE))
    assert "has no data.yaml" in run_command("predict data --format yolo --out data")
    config = put(Path("data/data.yaml"), "train: train/images\nnames: [scratch]")
    assert run_command("predict data --format yolo --out data/train") == 1
    assert "does not list the class 'red'" in capsys.readouterr().err
    put(config, "train: train/images\nnames: [scratch, red]")
    assert run_command("predict data --format yolo --out data/train") == 0
    assert read_names("data") == {"old": ["scratch"], "new": ["red"]}


@pytest.mark.parametrize("format", ANNOTATION_FORMATS)
@pytest.mark.parametrize("directory", ["source", "source/train"])
def test_predictions_never_replace_converted_ground_truth(format, directory, capsys):
    write_labelme(f"{directory}/a.png")
    write_dataset(read_dataset("source"), format, "data")
    before = read_files("data")
    for source in ("data", "source", read_dataset("data").samples[0].path):
        assert run_command(f"predict {source} --format {format} --out data") == 0
        assert "Skipped 1 already annotated" in capsys.readouterr().out
    assert read_files("data") == before


def test_ground_truth_in_a_manifest_without_owners_is_protected():
    write_labelme("source/a.png")
    write_dataset(read_dataset("source"), "labelme", "data")
    manifest = Path("data/.crispseg-written")
    manifest.write_text("\n".join(x.split(":")[1] for x in manifest.read_text().split()))
    assert run_command("predict data --format labelme --out data") == 0
    assert run_command("predict source --out results") == 0
    assert "was kept" in run_command("convert results --to labelme --out data")
    assert read_names("data") == {"a": ["scratch"]}


@pytest.mark.parametrize("format", ANNOTATION_FORMATS)
def test_a_partly_annotated_dataset_is_completed_in_place(format, pipeline):
    for split in ("train", "val"):
        write_labelme(f"source/{split}/{split}_old.png")
    write_dataset(read_dataset("source"), format, "data")
    for sample in read_dataset("data").samples:
        write_image(sample.path.with_stem("new"))
    for _ in range(2):
        assert run_command(f"predict data --format {format} --out data") == 0
    assert pipeline.calls == 4
    report = check_dataset("data")
    assert not [x for x in report.findings if x.level == "problem" or "JSON" in x.what]
    for split in report.dataset.splits.values():
        assert sorted(report.dataset.classes[x.objects[0].label] for x in split) == [
            "red",
            "scratch",
        ]


@pytest.mark.parametrize("out", ["data", "data/results"])
def test_predictions_in_another_format_leave_the_dataset_readable(out):
    write_image("data/a.png")
    write_image("data/b.png")
    put(Path("data/labels.json"), coco_file([{"segmentation": [SQUARE]}], "a.png"))
    assert run_command(f"predict data --format labelme,yolo --out {out}") == 0
    assert read_names("data") == {"a": ["cat"]}


def test_another_image_with_an_annotated_stem_gets_its_own_file():
    write_labelme("data/a.png")
    write_image("other/a.png", channel=2)
    assert run_command("predict other --format labelme --out data") == 0
    assert json.loads(Path("data/a_2.json").read_text())["shapes"][0]["label"] == "blue"


def test_runs_into_one_directory_accumulate(pipeline):
    write_image("first/a.png")
    write_image("first/b.png", channel=1)
    write_image("second/a.png", channel=2)
    assert run_command("predict first --format csv,yolo --conf 0.51 --out o") == 0
    first_rows = read_table("o/objects.csv")
    shutil.rmtree("o/.crispseg-job")
    pipeline.classes, pipeline.category_ids = ("x", "y", "dog"), (7, 8, 1)
    assert run_command("predict second --format yolo --out o") == 0
    coco = COCO("o/predictions.json")
    assert {
        coco.imgs[x["image_id"]]["file_name"]: coco.cats[x["category_id"]]["name"]
        for x in coco.anns.values()
    } == {"../first/a.png": "red", "../first/b.png": "=green", "../second/a.png": "dog"}
    assert coco.dataset["info"]["confidence_threshold"] == 0.51
    assert read_table("o/objects.csv")[1:] == first_rows
    names = yaml.safe_load(Path("o/data.yaml").read_text())["names"]
    labels = {x.stem: names[int(x.read_text()[0])] for x in Path("o/labels").iterdir()}
    assert labels == {"a": "red", "b": "=green", "a_2": "dog"}
    write_image("first/a.png", width=2)
    assert run_command(f"predict {Path('first/a.png').absolute()} --out o") == 0
    assert [row["area_px"] for row in read_table("o/objects.csv")] == ["10", "30", "30"]
    assert len(COCO("o/predictions.json").anns) == 3


def test_an_interrupted_run_keeps_complete_results():
    for index in range(5):
        write_image(f"in/{index}.png")
    assert run_command("predict in --format csv --out o") == 0
    assert run_command("refine o --from boxes --format csv --out refined") == 0
    interrupt_after(1, Job("in", "o", "csv").run(blob_model()))
    interrupt_after(1, RefineJob("o", "refined", "csv", start="boxes").run(BoxFiller()))
    for directory in ("o", "refined"):
        assert len(read_names(directory)) == len(read_table(f"{directory}/objects.csv")) == 5
    assert "was kept" in run_command("predict in --out refined")
    interrupt_after(1, RefineJob("o", "partial").run(BoxFiller()))
    assert "--resume" in run_command("check partial")


def test_an_interrupted_video_keeps_its_complete_files(monkeypatch):
    write_clip(Path("a.mp4"))
    assert run_command("predict a.mp4 --format csv --out o") == 0
    expected, detect = read_files("o"), Blobs.__call__
    limit = iter(range(2))

    def detect_twice(*arguments):
        if next(limit, None) is None:
            raise KeyboardInterrupt
        return detect(*arguments)

    monkeypatch.setattr(Blobs, "__call__", detect_twice)
    assert run_command("predict a.mp4 --format csv --out o") == 130
    assert read_files("o") == expected


@pytest.mark.parametrize(
    "name", ["labels", "overlays/a.jpg", "cutouts", "masks/a.json", "a.json", "data.yaml"]
)
def test_resuming_writes_deleted_outputs_again(name):
    write_image("in/a.png")
    line = "predict in --format yolo,png,labelme,cutouts,csv --out o --resume"
    assert run_command(line) == 0
    expected, path = read_files("o"), Path("o", name)
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    assert run_command(line) == 0
    assert read_files("o") == expected


def test_refine_keeps_masks_and_refines_rectangles():
    rectangle = {"shape_type": "rectangle", "points": [[10, 10], [14, 14]]}
    write_labelme("data/a.png", {"points": pairs(SQUARE)}, rectangle)
    for options, expected_areas in {"": [25, 12], "--from masks": [20, 12]}.items():
        assert run_command(f"refine data {options} --format csv --out o") == 0
        assert [x.area for x in read_dataset("o").samples[0].objects] == expected_areas
        assert [int(row["area_px"]) for row in read_table("o/objects.csv")] == expected_areas


@pytest.mark.parametrize("format", ["coco", *ANNOTATION_FORMATS])
def test_splits_and_unlabeled_images_survive_refine_and_convert(format):
    for split in ("train", "val"):
        write_labelme(f"data/{split}/{split}_labeled.png")
        write_image(f"data/{split}/{split}_unlabeled.png")
    write_image("data/train/negative.png")
    put(Path("data/train/negative.json"), labelme_file([], "negative.png"))
    assert run_command(f"refine data --format {format} --out refined") == 0
    assert run_command(f"convert refined/predictions.json --to {format} --out converted") == 0

    def read_states(path):
        splits = read_dataset(path).splits.items()
        return {x.path.stem: (name, x.is_labeled) for name, split in splits for x in split}

    for path in ("refined/predictions.json", f"refined/{format}", "converted"):
        assert read_states(path) == read_states("data")
    assert len(COCO("refined/predictions.json").imgs) == 3


def test_predict_records_splits_and_refine_passes_on_the_threshold():
    for split in ("train", "val"):
        write_labelme(f"data/{split}/{split}.png")
    assert run_command("predict data --conf 0.25 --out o") == 0
    assert run_command("refine data --predictions o/predictions.json --out refined") == 0
    for directory in ("o", "refined"):
        assert list(read_dataset(directory).splits) == ["train", "val"]
        assert COCO(f"{directory}/predictions.json").dataset["info"]["confidence_threshold"] == 0.25


def test_refining_a_zip_copies_its_images():
    write_labelme("data/a.png")
    shutil.make_archive("data", "zip", "data")
    assert run_command("refine data.zip --out o") == 0
    assert read_dataset("o").samples[0].path == Path("o/images/a.png")


def test_each_page_of_a_stack_gets_results():
    pages = np.zeros((6, *SIZE), np.uint8)
    for page in range(6):
        pages[page, :2, : page + 1] = 255
    tifffile.imwrite("stack.tif", pages, imagej=True, metadata={"axes": "ZYX"})
    assert run_command("predict stack.tif --classes red --format csv --out o") == 0
    rows = read_table("o/objects.csv")
    assert [(x["page"], x["area_px"]) for x in rows] == [(f"{n}", f"{2 * n + 2}") for n in range(6)]
    assert Path("o/overlays/stack_page0005.jpg").exists()
    assert run_command("convert o --to labelme --out pages") == 0
    assert np.count_nonzero(read_dataset("pages").samples[-1].pixels()[..., 0]) == 12


def test_channels_are_selected_and_the_default_is_reported(capsys):
    bands = np.zeros((*SIZE, 5), np.uint8)
    bands[:4, :4, 4] = 255
    tifffile.imwrite("bands.tif", bands, photometric="minisblack", planarconfig="contig")
    assert run_command("predict bands.tif") == 0
    assert "channels 1,2,3 of 5" in capsys.readouterr().err
    assert run_command("predict bands.tif --channels 1,2,5") == 0
    assert "1 blue" in capsys.readouterr().out


def test_reaching_the_detection_limit_is_reported(monkeypatch, capsys):
    detect = Blobs.__call__
    monkeypatch.setattr(
        Blobs, "__call__", lambda *args: replace(detect(*args), reached_detection_limit=True)
    )
    write_image("a.png")
    assert run_command("predict a.png") == 0
    assert "detection limit in 1 of the images" in capsys.readouterr().err
