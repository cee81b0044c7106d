import pytest

from crispseg.datasets import read_dataset
from crispseg.errors import CrispsegError
from tests.datasets.builders import SQUARE, count, objects_of, oracle, photo, put, yolo_row

ROW = yolo_row(SQUARE)


def yolo(folder, rows, config="train: images/train\nnames: [cat, dog]"):
    photo(folder / "images/train/a.jpg")
    put(folder / "labels/train/a.txt", rows)
    return put(folder / "data.yaml", config)


def test_boxes_and_polygons_are_decided_row_by_row(tmp_path):
    box, polygon = objects_of(yolo(tmp_path, f"1.0 0.5 0.5 0.2 0.5\r\n\r\n{ROW}"))
    assert (box.label, box.has_mask, box.box) == (1, False, pytest.approx((12, 5, 18, 15)))
    assert polygon.label == 0
    assert (polygon.mask().to_array() == oracle(SQUARE)).all()


def test_a_coordinate_just_over_one_is_clipped_and_counted(tmp_path):
    dataset = read_dataset(yolo(tmp_path, "0 0.5 0.5 1.0021 0.5 1.0021 1 0.5 1"))
    assert dataset.samples[0].objects[0].rings[0].max(axis=0).tolist() == [30, 20]
    assert count(dataset, "clipped") == 1


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ("0 12 3 26 5 15 17", "divide pixels"),
        ("2 0.5 0.5 0.1 0.1", "listed class"),
        ("0.5 0.5 0.5 0.1 0.1", "listed class"),
        ("0 0,5 0,5 0,1 0,1", "such as 0.5"),
        ("0 0.1 0.1 0.5 0.1 0.5 0.5 0.1", "7 numbers"),
        ("0 nan 0.5 0.1 0.1", "from 0 to 1"),
    ],
)
def test_a_bad_row_is_named_by_file_and_line(tmp_path, row, words):
    with pytest.raises(CrispsegError, match=rf"a\.txt: line 3: .*{words}"):
        read_dataset(yolo(tmp_path, f"{ROW}\n\n{row}\n"))


def test_scores_at_the_end_of_every_row(tmp_path):
    found = objects_of(yolo(tmp_path, f"{ROW} 0.9\n0 0.5 0.5 0.2 0.5 0.4"))
    assert [(o.score, o.has_mask) for o in found] == [(0.9, True), (0.4, False)]


@pytest.mark.parametrize("names", ["[no, 1.10]", "{1: 1.10, 0: no}", "\n- no\n- '1.10'"])
def test_names_stay_text_as_a_list_or_a_map(tmp_path, names):
    dataset = read_dataset(yolo(tmp_path, ROW, f"train: images/train\nnames: {names}"))
    assert (dataset.classes, dataset.category_ids) == (("no", "1.10"), (0, 1))


@pytest.mark.parametrize(
    "paths",
    [
        "path: /home/someone/else\ntrain: images/train",
        "path: ../datasets/pets\ntrain: [images/train]\ntest:",
        "train: ../images/train",
        "train: C:\\Users\\me\\pets\\images\\train",
        "train: train.txt",
        "train: Images/Train",
        "",
    ],
)
def test_paths_as_tools_write_them(tmp_path, paths):
    put(tmp_path / "train.txt", "data/images/train/a.jpg\n")
    dataset = read_dataset(yolo(tmp_path, ROW, f"{paths}\nnames: [cat]"))
    assert [len(sample.objects) for sample in dataset.splits["train"]] == [1]


def test_roboflows_layout_is_not_confused_with_a_neighbour(tmp_path):
    photo(tmp_path / "train/images/stranger.jpg")
    for split in ("train", "valid"):
        photo(tmp_path / "set" / split / "images/a.jpg")
        put(tmp_path / "set" / split / "labels/a.txt", ROW)
    config = "train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnames: [cat]"
    dataset = read_dataset(put(tmp_path / "set/data.yaml", config))
    assert [s.path.relative_to(tmp_path).parts[:2] for s in dataset.samples] == [
        ("set", "train"),
        ("set", "valid"),
    ]
    assert count(dataset, "were not found") == 1


def test_nothing_in_the_yaml_file_runs(tmp_path):
    trace = tmp_path / "ran"
    config = (
        f"train: images/train\nnames: [cat]\ndownload: |\n  open({str(trace)!r}, 'w')\n"
        f"hook: !!python/object/apply:os.mkdir [{str(trace)!r}]"
    )
    assert len(objects_of(yolo(tmp_path, ROW, config))) == 1
    assert not trace.exists()


def test_unlabelled_photos_are_kept_and_orphan_labels_are_named(tmp_path):
    photo(tmp_path / "images/train/b.JPG")
    put(tmp_path / "labels/train/gone.txt", ROW)
    dataset = read_dataset(yolo(tmp_path, ROW))
    assert [len(sample.objects) for sample in dataset.samples] == [1, 0]
    assert count(dataset, "no label file") == count(dataset, "matches no photo") == 1


def test_train_and_val_in_one_folder_are_read_once(tmp_path):
    dataset = read_dataset(yolo(tmp_path, ROW, "train: images/train\nval: images/train\nnc: 1"))
    assert (list(dataset.splits), count(dataset, "same photos")) == (["train"], 1)


def test_labels_beside_photos_with_or_without_a_class_list(tmp_path):
    photo(tmp_path / "a.jpg")
    put(tmp_path / "a.txt", "\n".join(yolo_row(SQUARE, label) for label in (10, 2)))
    put(tmp_path / "README.txt", "not labels")
    dataset = read_dataset(tmp_path)
    assert (dataset.classes, dataset.category_ids) == (("2", "10"), (2, 10))
    put(tmp_path / "classes.txt", "\n".join("abcdefghijk"))
    dataset = read_dataset(tmp_path)
    assert [dataset.classes[found.label] for found in dataset.samples[0].objects] == ["k", "c"]


@pytest.mark.parametrize("separator", [",", ", ", "\t", ";"])
def test_separators_give_the_same_object(tmp_path, separator):
    row = ROW.replace(".", ",") if separator == ";" else ROW
    photo(tmp_path / "a.jpg")
    put(tmp_path / "a.txt", (row + " " * 2).replace(" ", separator))
    [annotation] = objects_of(tmp_path)
    assert (annotation.mask().to_array() == oracle(SQUARE)).all()


@pytest.mark.parametrize("row", [ROW, "0 0.5 0.5 0.2 0.5"])
@pytest.mark.parametrize(("score", "expected"), [("", None), ("0.25", 0.25)])
def test_track_ids_are_neither_scores_nor_coordinates(tmp_path, row, score, expected):
    [plain] = objects_of(yolo(tmp_path, row))
    photo(tmp_path / "images/train/b.jpg")
    put(tmp_path / "labels/train/b.txt", f"{row} {score} 1\n{row} {score} 17")
    objects = objects_of(yolo(tmp_path, f"{row} {score} 1"))
    assert [(x.shape, x.box, x.score) for x in objects] == [(plain.shape, plain.box, expected)] * 3


def test_a_polygon_may_end_at_the_bottom_edge(tmp_path):
    [annotation] = objects_of(yolo(tmp_path, "0 0 0 1 0 1 1 0 1"))
    assert (annotation.area, annotation.score) == (600, None)


@pytest.mark.parametrize("config", ["names: [cat]", "train: images/train\nnames: [cat]"])
def test_mostly_missing_label_files_need_the_option(tmp_path, config):
    for name in "bc":
        photo(tmp_path / f"images/train/{name}.jpg")
    file = yolo(tmp_path, ROW, config)
    with pytest.raises(CrispsegError, match=r"2 of 3 images .* --missing-labels unlabeled"):
        read_dataset(file)
    for meaning, unlabeled_count in {"negative": 0, "unlabeled": 2}.items():
        dataset = read_dataset(file, missing_labels=meaning)
        assert (len(dataset.samples), dataset.unlabeled_count) == (3, unlabeled_count)


def test_a_test_split_without_label_files_is_unlabeled(tmp_path):
    for name in "bc":
        photo(tmp_path / f"images/test/{name}.jpg")
    dataset = read_dataset(yolo(tmp_path, ROW, "train: images/train\ntest: images/test\nnc: 1"))
    assert dataset.splits["test"].unlabeled_count == 2


@pytest.mark.parametrize("val", ["images/val", "../valid/images", "holdout/images", "/a/b/images"])
def test_a_missing_val_path_is_not_replaced(tmp_path, val):
    with pytest.raises(CrispsegError, match=f"val: {val}: .*not found"):
        read_dataset(yolo(tmp_path, ROW, f"train: images/train\nval: {val}\nnc: 1"))


def test_an_existing_path_key_wins(tmp_path):
    yolo(tmp_path / "expected", ROW)
    config = "path: ../expected\ntrain: images/train\nnc: 1\n"
    [sample] = read_dataset(yolo(tmp_path / "other", ROW, config)).samples
    assert sample.path.resolve().is_relative_to(tmp_path / "expected")
    photo(tmp_path / "other/images/val/a.jpg")
    with pytest.raises(CrispsegError, match="val: images/val"):
        read_dataset(yolo(tmp_path / "other", ROW, f"{config}val: images/val"))


def test_a_percent_encoded_label_file_matches_its_image(tmp_path):
    photo(tmp_path / "images/train/b c.jpg")
    put(tmp_path / "labels/train/b%20c.txt", ROW)
    assert len(objects_of(yolo(tmp_path, ROW))) == 2
