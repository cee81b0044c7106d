"""What holds for every format."""

import codecs
import cProfile
import pickle
import pstats
import subprocess
import sys
import unicodedata

import pytest

from crispseg.datasets import check_dataset, read_dataset, write_dataset
from crispseg.errors import CrispsegError
from tests.datasets.builders import (
    SQUARE,
    TEXT_FORMATS,
    coco,
    coco_file,
    count,
    labelme_file,
    masks_of,
    one_polygon,
    oracle,
    photo,
    put,
    same,
    voc_file,
)

every_format = pytest.mark.parametrize("format", TEXT_FORMATS)


@every_format
def test_a_sub_pixel_square_equals_pycocotools(tmp_path, format):
    one_polygon(format, tmp_path)
    assert read_dataset(tmp_path).format == format
    assert same(masks_of(tmp_path), [oracle(SQUARE)])


@every_format
@pytest.mark.parametrize("size", [(1080, 1920), (517, 333), (4000, 17), (1, 1)])
def test_masks_sit_on_the_original_pixels(tmp_path, format, size):
    height, width = size
    left, top = width * 2 // 3, height * 2 // 3
    one_polygon(format, tmp_path, [left, top, width, top, width, height, left, height], size=size)
    mask = read_dataset(tmp_path).samples[0].objects[0].mask()
    assert (mask.size, mask.box, mask.crop.all()) == (size, (left, top, width, height), True)


@every_format
def test_files_as_windows_saves_them_among_junk(tmp_path, format):
    one_polygon(format, tmp_path, name="고양이 é")
    for file in [
        p for p in tmp_path.rglob("*") if p.suffix in (".json", ".xml", ".txt", ".yaml", ".geojson")
    ]:
        file.write_bytes(codecs.BOM_UTF8 + (b"\n" + file.read_bytes()).replace(b"\n", b"\r\n\r\n"))
        put(file.with_name(f"._{file.name}"), "\0")
    for junk in (".DS_Store", "._a.jpg", "Thumbs.db", "../__MACOSX/a.json"):
        put(tmp_path / "images" / junk, "\0")
    dataset = read_dataset(tmp_path)
    assert (dataset.classes, dataset.findings) == (("고양이 é",), [])
    assert same(masks_of(tmp_path), [oracle(SQUARE)])


@every_format
def test_the_current_folder_and_pickling(tmp_path, format, monkeypatch):
    one_polygon(format, tmp_path)
    monkeypatch.chdir(tmp_path)
    [sample] = pickle.loads(pickle.dumps(read_dataset("."))).samples
    assert (sample.pixels().shape, sample.objects[0].area) == ((20, 30, 3), 25)


@pytest.mark.parametrize("format", sorted(set(TEXT_FORMATS) - {"coco", "via", "yolo"}))
def test_an_image_without_annotations_is_unlabeled(tmp_path, format):
    one_polygon(format, tmp_path)
    photo(tmp_path / "images/b.jpg")
    dataset = read_dataset(tmp_path)
    assert [(x.stem, x.is_labeled) for x in dataset.samples] == [("a", True), ("b", False)]
    assert (dataset.unlabeled_count, count(dataset, "no annotations yet")) == (1, 1)
    assert [sample.stem for sample in dataset.select_labeled().samples] == ["a"]
    assert [sample.stem for sample in dataset.validation] == ["a"]


def test_negatives_and_unlabeled_images_survive_png_conversion(tmp_path):
    one_polygon("voc", tmp_path / "in")
    put(photo(tmp_path / "in/images/negative.jpg").with_suffix(".xml"), voc_file([]))
    photo(tmp_path / "in/images/unlabeled.jpg")
    write_dataset(read_dataset(tmp_path / "in"), "png", tmp_path / "out")
    dataset = read_dataset(tmp_path / "out")
    states = {x.stem: (x.is_labeled, len(x.objects)) for x in dataset.samples}
    assert states == {"a": (True, 1), "negative": (True, 0), "unlabeled": (False, 0)}
    assert {x.stem for x in dataset.with_validation().samples} == {"a", "negative"}


def test_a_damaged_unlabeled_image_does_not_stop_training(tmp_path):
    one_polygon("voc", tmp_path)
    put(tmp_path / "images/empty.jpg", "")
    truncated = photo(tmp_path / "images/truncated.png")
    truncated.write_bytes(truncated.read_bytes()[:200])
    report = check_dataset(tmp_path)
    assert (report.problems, count(report, "without annotations cannot be read")) == ([], 2)


@pytest.mark.parametrize(
    ("image", "stem"), [("é b", "%C3%A9%20b"), ("%C3%A9", "é"), ("%41", "%41")]
)
def test_percent_encoded_names(tmp_path, image, stem):
    expected = photo(tmp_path / f"images/{image}.png")
    photo(tmp_path / "images/A.png")
    put(tmp_path / f"labels/{stem}.xml", voc_file([]))
    put(tmp_path / "x.json", coco_file([], f"{stem}.png"))
    for format in ("voc", "coco"):
        assert read_dataset(tmp_path, format).samples[0].path == expected


@pytest.mark.parametrize(
    ("directories", "splits"),
    [
        (["test_tube", "beaker"], ["all"]),
        (["test_tube", "train_station", "ValidTicket", "pregnancy-test", "test관"], ["all"]),
        (["train/test_tube", "val/toy_train"], ["train", "val"]),
        (["train_images", "TestSet"], ["train", "test"]),
        (["pets_train", "pets_test"], ["train", "test"]),
    ],
)
def test_only_whole_split_names_count(tmp_path, directories, splits):
    for directory in directories:
        one_polygon("labelme", tmp_path / directory)
    assert list(read_dataset(tmp_path).splits) == splits


@pytest.mark.parametrize(("stem", "split"), [("test_tubes", "all"), ("lvis_v0.5_val", "val")])
def test_split_of_an_annotation_file(tmp_path, stem, split):
    assert list(read_dataset(put(tmp_path / f"{stem}.json", coco_file([]))).splits) == [split]


@pytest.mark.parametrize("format", ["voc", "png", "geojson", "cvat", "voc-masks"])
def test_equal_file_names_cost_linear_work(tmp_path, format):
    def count_calls(directory_count):
        root = tmp_path / f"size{directory_count:03d}"
        for index in range(directory_count):
            one_polygon(format, root / f"scene{index}")
        with cProfile.Profile() as profile:
            dataset = read_dataset(root)
        scenes = [{x.path.parts[-3], x.source.relative_to(root).parts[0]} for x in dataset.samples]
        assert list(map(len, scenes)) == [1] * directory_count
        return pstats.Stats(profile).total_calls

    count_calls(2)  # Imports and caches.
    assert count_calls(60) < 6.3 * count_calls(10)


@pytest.mark.parametrize(
    "recorded",
    [
        "..\\images\\한 é.JPG",
        "C:\\Users\\me\\Desktop\\한 é.JPG",
        "/home/someone/한 é.jpg",
        "\\\\server\\share\\한 é.JPG",
        "https://photos.invalid/한 é.JPG",
        unicodedata.normalize("NFD", "한 é.JPG"),
    ],
)
@pytest.mark.parametrize("file", [coco_file, labelme_file])
def test_recorded_paths_from_elsewhere(tmp_path, file, recorded):
    meant = photo(tmp_path / "images/한 é.JPG")
    put(tmp_path / "annotations/x.json", file([], recorded))
    [sample] = read_dataset(tmp_path).samples
    assert sample.path.samefile(meant)


def test_namesakes_are_told_apart_by_folder_or_refused(tmp_path):
    photos = [photo(tmp_path / day / "a.jpg") for day in ("day1", "day2")]
    put(tmp_path / "x.json", coco_file([], "D:/shoot/day2/a.jpg"))
    assert read_dataset(tmp_path).samples[0].path == photos[1]
    with pytest.raises(CrispsegError, match=r"could be .*day1.* or .*day2"):
        read_dataset(put(tmp_path / "x.json", coco_file([], "a.jpg")))


def test_a_missing_photo_is_not_quietly_replaced_by_another_splits(tmp_path):
    coco(tmp_path / "one/train", [])
    put(tmp_path / "one/val/labels.json", coco_file([]))
    assert not read_dataset(tmp_path / "one").splits["val"][0].path.exists()
    photo(tmp_path / "two/train/a.jpg")
    assert count(read_dataset(put(tmp_path / "two/val.json", coco_file([]))), "another split") == 1


@pytest.mark.parametrize("name", ["val", "valid", "Validation", "val2017", "pets_val"])
def test_split_names(tmp_path, name):
    coco(tmp_path / "train", [])
    coco(tmp_path / name, [])
    dataset = read_dataset(tmp_path)
    assert list(dataset.splits) == ["train", "val"]
    assert dataset.validation[0].path.parent.name == name


def test_the_datasets_own_name_is_no_split(tmp_path):
    assert list(read_dataset(coco(tmp_path / "my-test-data", []).parent).splits) == ["all"]


def test_a_missing_val_split_is_seeded_and_recorded(tmp_path):
    for number in range(20):
        photo(tmp_path / f"{number}.png")
        put(tmp_path / f"{number}.json", labelme_file([], f"{number}.png"))
    first, again, other = (read_dataset(tmp_path).with_validation(seed) for seed in (0, 0, 1))
    held = [[sample.path for sample in d.splits["val"]] for d in (first, again, other)]
    assert held[0] == held[1] != held[2]
    assert (len(held[0]), len({sample.path for sample in first.samples})) == (4, 20)
    assert [f.file for f in first.findings if "seed 0" in f.what] == held[0]


@pytest.mark.parametrize("names", [("a", "b"), ("train", "train_fixed"), ("all", "train")])
def test_several_label_files_are_listed(tmp_path, names):
    for name in names:
        put(tmp_path / f"{name}.json", coco_file([]))
    with pytest.raises(CrispsegError, match=rf"several .*{names[0]}\.json.*{names[1]}\.json"):
        read_dataset(tmp_path, strict=False)


def test_two_formats_are_listed_and_one_can_be_chosen(tmp_path):
    one_polygon("labelme", tmp_path)
    one_polygon("yolo", tmp_path)
    with pytest.raises(CrispsegError, match=r"yolo \(.*data\.yaml\), labelme \(.*a\.json\)"):
        read_dataset(tmp_path)
    assert read_dataset(tmp_path, "labelme").format == "labelme"


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "does not exist"),
        (b"", "is empty"),
        (b'{\n"images": [],\n}', "on line 3"),
        (b"[]", "bare list"),
        (b'{"annotations": []}', "lacks COCO's"),
        (b'{"a": 1}', "no labels found"),
        (b'{"images": [], "categories": []}', "no photos"),
        ('{"shapes": []}'.encode("utf-16"), "UTF-8"),
        ('{"shapes": [], "imagePath": "é"}'.encode("latin-1"), "UTF-8"),
    ],
)
def test_what_is_not_a_dataset(tmp_path, content, words):
    if content is not None:
        (tmp_path / "x.json").write_bytes(content)
    with pytest.raises(CrispsegError, match=rf"x\.json.*{words}"):
        read_dataset(tmp_path / "x.json")


def test_torch_is_not_imported():
    code = "import sys, crispseg.datasets; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_photos_outside_val_and_test_are_the_ones_to_train_on(tmp_path):
    for folder in ("val", "test", "batch"):
        one_polygon("labelme", tmp_path / folder)
    splits = read_dataset(tmp_path).with_validation().splits
    assert {name: split[0].path.parts[-3] for name, split in splits.items()} == {
        "train": "batch",
        "val": "val",
        "test": "test",
    }


def test_captions_beside_photos_are_not_yolo_labels(tmp_path):
    coco(tmp_path, [])
    put(tmp_path / "a.txt", "2 cats on a sofa")
    assert read_dataset(tmp_path).format == "coco"
