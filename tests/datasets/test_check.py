import numpy as np
import pytest
from PIL import Image

from crispseg.datasets import check_dataset
from crispseg.datasets.lookalikes import lookalikes, thumbnail
from crispseg.errors import CrispsegError
from tests.datasets.builders import (
    SQUARE,
    TRIANGLE,
    coco,
    coco_file,
    count,
    labelme_file,
    pairs,
    photo,
    put,
)

ONE = {"segmentation": [TRIANGLE]}


def test_counts_and_sizes(tmp_path):
    big = {"segmentation": [[0, 0, 100, 0, 100, 100, 0, 100]], "category_id": 2}
    entries = [ONE, big, {"bbox": [0, 0, 40, 40]}, {"segmentation": [SQUARE], "iscrowd": 1}]
    coco(tmp_path / "train", entries, (120, 160), classes={1: "cat", 2: "dog"})
    coco(tmp_path / "val", [])
    facts = check_dataset(tmp_path).to_dict()
    columns = ("photos", "empty", "objects", "box_only", "ignored", "small", "medium", "large")
    assert [[split[column] for column in columns] for split in facts["splits"].values()] == [
        [1, 0, 4, 1, 1, 1, 1, 1],
        [1, 1, 0, 0, 0, 0, 0, 0],
    ]
    assert facts["classes"][1] == {"name": "dog", "id": 2, "objects": {"train": 1, "val": 0}}
    assert (facts["ok"], facts["findings"], facts["held_out"]) == (True, [], None)


def test_every_problem_is_listed_once_and_the_rest_is_kept(tmp_path):
    top = coco_file([ONE, ONE | {"category_id": 9}, {"segmentation": [[1, 2, 3]]}])
    names = ("cut.jpg", "gone.jpg", "small.jpg")
    top["images"] += [top["images"][0] | {"id": name, "file_name": name} for name in names]
    photo(tmp_path / "a.jpg")
    photo(tmp_path / "small.jpg", (5, 5))
    cut = photo(tmp_path / "cut.jpg")
    cut.write_bytes(cut.read_bytes()[:-200])
    report = check_dataset(put(tmp_path / "labels.json", top))
    assert sorted(f.where for f in report.problems) == ["annotation 2", "annotation 3", *names]
    assert [len(sample.objects) for sample in report.readable] == [1]
    with pytest.raises(CrispsegError, match="first of 5 problems"):
        report.raise_problems()


def scene(seed):
    coarse = np.random.default_rng(seed).integers(256, size=(6, 8, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((320, 240), Image.Resampling.BICUBIC)


def test_a_photo_in_two_splits_is_found_even_resized_and_renamed(tmp_path):
    images = {"train/a": scene(0), "train/b": scene(1), "val/a": scene(2)}
    images["val/copy"] = scene(1).resize((160, 120))
    for name, image in images.items():
        put(
            tmp_path / f"{name}.json",
            labelme_file([], f"{name.split('/')[1]}.jpg", image.size[::-1]),
        )
        image.save(tmp_path / f"{name}.jpg")
    [leak] = [f for f in check_dataset(tmp_path).findings if "in both train and val" in f.what]
    assert (leak.file.name, leak.where[-5:]) == ("copy.jpg", "b.jpg")


def test_lookalikes_equal_a_comparison_of_every_pair():
    first = np.stack([thumbnail(np.asarray(scene(seed))) for seed in range(20)])
    random = np.random.default_rng(0)
    noise = random.integers(-1, 2, (300, 256)) * random.choice([0, 1, 9], (300, 1))
    second = (first[random.integers(20, size=300)] + noise).clip(0, 255).astype(np.uint8)
    plain = [
        (i, j)
        for j, b in enumerate(second)
        for i, a in enumerate(first)
        if np.abs(a.astype(int) - b).max() <= 4 and np.corrcoef(a, b)[0, 1] >= 0.999
    ]
    assert 100 < len(plain) < 300
    assert list(lookalikes(first, second)) == plain


@pytest.mark.parametrize(
    ("entries", "words"),
    [
        ([ONE, ONE], "labelled twice"),
        ([{"bbox": [1, 1, 5, 5]}], "no object has a mask"),
        ([{"segmentation": [SQUARE]}], "every mask is a rectangle"),
        ([], "no photo has an object"),
    ],
)
def test_doubtful_objects(tmp_path, entries, words):
    report = check_dataset(coco(tmp_path, entries))
    assert (count(report, words), len(report.findings), report.problems) == (1, 1, [])


def test_doubtful_classes_and_unlisted_photos(tmp_path):
    coco(tmp_path / "train", [ONE])
    coco(tmp_path / "val", [ONE], classes={1: "Cat"})
    photo(tmp_path / "test/b.jpg")
    report = check_dataset(tmp_path)
    assert [count(report, w) for w in ("not in train", "only in case", "do not list")] == [1, 1, 1]


def test_a_name_cannot_drive_the_terminal(tmp_path):
    text = check_dataset(coco(tmp_path, [ONE], classes={1: "\x1b[2J[red]cat"})).text()
    assert "\\x1b[2J[red]cat" in text


def test_the_sheet_shows_each_label_where_it_lies(tmp_path):
    put(tmp_path / "in/a.png", np.zeros((100, 200), np.uint8))
    corner = pairs([150, 50, 200, 50, 200, 100, 150, 100])
    put(tmp_path / "in/a.json", labelme_file([{"points": corner}], "a.png", (100, 200)))
    _, sheet = check_dataset(tmp_path / "in").save(tmp_path / "out")
    photo_area = np.asarray(Image.open(sheet))[26:426, 6:806].max(axis=2)
    assert photo_area[210:390, 610:790].mean() > 60
    assert photo_area[10:390, 10:500].mean() < 5
