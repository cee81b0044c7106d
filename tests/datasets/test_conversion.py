import errno
import json
import shutil
import tempfile
import tracemalloc
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import supervision as sv
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from pycocotools.coco import COCO

from crispseg.datasets import WRITERS, read_dataset, write_dataset
from crispseg.errors import CrispsegError
from crispseg.media import read_header, read_image
from tests.datasets.builders import (
    SIZE,
    SQUARE,
    TRIANGLE,
    coco,
    coco_file,
    labelme_file,
    masks_of,
    objects_of,
    one_polygon,
    oracle,
    pairs,
    photo,
    put,
    rle_of,
    same,
)

CLASSES = {3: "no", 8: "고양이: #1"}
every_writer = pytest.mark.parametrize("format", WRITERS)


def round_trip(source, format):
    write_dataset(read_dataset(source), format, source.parent / "there")
    write_dataset(read_dataset(source.parent / "there"), "coco", source.parent / "back")
    return source.parent / "back"


def names_of(path):
    return [read_dataset(path).classes[found.label] for found in objects_of(path)]


@every_writer
@settings(max_examples=25)
@given(
    ids=arrays(
        np.uint8,
        st.tuples(st.integers(1, 12), st.integers(1, 12)),
        elements=st.integers(0, 3),
        fill=st.nothing(),
    )
)
def test_any_separate_masks_come_back_exactly(format, ids):
    values = [value for value in np.unique(ids) if value]
    entries = [{"segmentation": rle_of(ids == v), "category_id": (3, 8)[v % 2]} for v in values]
    with tempfile.TemporaryDirectory() as folder:
        source = coco(Path(folder, "source"), entries, ids.shape, classes=CLASSES).parent
        back = round_trip(source, format)
        assert same(masks_of(back), [ids == value for value in values])
        assert names_of(back) == names_of(source)
        assert read_dataset(back).classes == tuple(CLASSES.values())


points = st.tuples(st.integers(-500, 3500), st.integers(-500, 2500))
rings = st.lists(points, min_size=3, max_size=7).map(lambda ps: [v / 100 for p in ps for v in p])


@pytest.mark.parametrize("format", ["coco", "labelme", "yolo"])
@settings(max_examples=25)
@given(objects=st.lists(st.lists(rings, min_size=1, max_size=2), min_size=1, max_size=3))
def test_any_polygons_come_back_exactly(format, objects):
    expected = [mask for mask in (oracle(*rings) for rings in objects) if mask.any()]
    with tempfile.TemporaryDirectory() as folder:
        source = coco(Path(folder, "source"), [{"segmentation": rings} for rings in objects]).parent
        assert same(masks_of(round_trip(source, format)), expected)


@pytest.fixture
def pets(tmp_path):
    """Two splits that share a file name; a polygon, and an RLE with a hole."""
    holed = oracle(TRIANGLE)
    holed[6:9, 16:19] = False
    entries = [
        {"segmentation": [SQUARE], "category_id": 8},
        {"segmentation": rle_of(holed), "category_id": 3},
    ]
    for split in ("train", "valid"):
        coco(tmp_path / "pets" / split, entries, classes=CLASSES, license=4)
    return tmp_path / "pets"


@every_writer
def test_every_split_is_written_with_its_photos(pets, format):
    before, after = read_dataset(pets), read_dataset(round_trip(pets, format))
    assert list(after.splits) == ["train", "val"]
    for old, new in zip(before.samples, after.samples, strict=True):
        assert new.path.is_relative_to(after.path)
        assert new.path.read_bytes() == old.path.read_bytes()
    assert after.findings == []


def test_pycocotools_opens_our_coco_with_the_original_ids(pets, tmp_path):
    write_dataset(read_dataset(pets), "coco", tmp_path / "out")
    theirs = COCO(tmp_path / "out/annotations/instances_val.json")
    assert {id: category["name"] for id, category in theirs.cats.items()} == CLASSES
    assert same([theirs.annToMask(theirs.anns[id]) for id in (1, 2)], masks_of(pets / "valid"))
    assert (tmp_path / "out/images/val" / theirs.imgs[1]["file_name"]).is_file()
    assert theirs.imgs[1]["license"] == 4


@pytest.mark.parametrize(
    ("format", "paths"),
    [
        ("coco", ["images/val", "annotations/instances_val.json"]),
        ("yolo", ["images/val", "labels/val", "data.yaml"]),
        ("labelme", ["val", "val"]),
    ],
)
def test_supervision_opens_what_we_write(pets, tmp_path, format, paths):
    write_dataset(read_dataset(pets), format, tmp_path / "out")
    load = getattr(sv.DetectionDataset, f"from_{format}")
    theirs = load(*(str(tmp_path / "out" / path) for path in paths), force_masks=True)
    [(_, image, detections)] = theirs
    assert image.shape[:2] == SIZE
    assert [theirs.classes[id] for id in detections.class_id] == names_of(pets / "valid")
    for found, ours in zip(detections.mask, masks_of(pets / "valid"), strict=True):
        # It fills a polygon's outline too, which adds a pixel to the right and below.
        assert found[ours].all()
        assert found.sum() <= 1.5 * ours.sum()


@pytest.mark.parametrize(
    ("format", "words"),
    [
        ("coco", []),
        ("labelme", ["COCO ids"]),
        (
            "yolo",
            ["COCO ids", "separate parts", "ignore region", "rectangular mask", "no val split"],
        ),
        ("png", ["COCO ids", "box with no mask", "lost pixels", "wholly covered"]),
    ],
)
def test_what_a_format_cannot_hold_is_said(tmp_path, format, words):
    entries = [
        {"segmentation": [SQUARE, TRIANGLE]},
        {"segmentation": [TRIANGLE]},
        {"segmentation": [SQUARE], "iscrowd": 1},
        {"bbox": [1, 1, 5, 5]},
    ]
    lost = write_dataset(read_dataset(coco(tmp_path / "in", entries)), format, tmp_path / "out")
    assert all(word in what for word, what in zip(words, lost, strict=True))


@pytest.mark.parametrize("format", ["coco", "labelme", "yolo"])
def test_boxes_stay_boxes(tmp_path, format):
    source = coco(tmp_path / "in", [{"bbox": [3, 4.5, 9, 5]}]).parent
    [found] = objects_of(round_trip(source, format))
    assert (found.has_mask, found.box) == (False, pytest.approx((3, 4.5, 12, 9.5), abs=1e-3))


@pytest.mark.parametrize("format", ["coco", "labelme", "png"])
def test_ignore_regions_stay_so(tmp_path, format):
    source = coco(tmp_path / "in", [{"segmentation": [SQUARE], "iscrowd": 1}]).parent
    assert [found.crowd for found in objects_of(round_trip(source, format))] == [True]


def test_yolo_names_train_and_val_as_ultralytics_requires(tmp_path):
    write_dataset(read_dataset(coco(tmp_path / "in", [])), "yolo", tmp_path / "out")
    config = yaml.safe_load((tmp_path / "out/data.yaml").read_text())
    assert config == {"train": "images", "val": "images", "nc": 1, "names": {0: "cat"}}


def test_a_turned_photo_is_written_upright(tmp_path):
    source = coco(tmp_path / "in", [{"segmentation": [TRIANGLE]}]).parent
    put(source / "labels.json", coco_file([{"segmentation": [TRIANGLE]}], "a.png"))
    turned = photo(source / "a.png", orientation=6)
    [sample] = read_dataset(round_trip(source, "yolo")).samples
    assert read_header(sample.path).orientation == 1
    assert np.array_equal(sample.pixels(), read_image(turned))
    assert np.array_equal(sample.objects[0].mask().to_array(), np.rot90(oracle(TRIANGLE), -1))


@every_writer
def test_no_name_escapes_the_folder_or_takes_anothers_place(tmp_path, format):
    names = ["../../a.jpg", "a.jpg", "a.png", "day/a.jpg", "A b.JPG"]
    top = coco_file(
        [{"segmentation": [SQUARE], "image_id": id} for id in range(5)], classes={1: "../../x"}
    )
    top["images"] = [{"id": id, "file_name": name} for id, name in enumerate(names)]
    source = put(tmp_path / "deep/in/x.json", top)
    photos = {photo(source.parent / name).read_bytes() for name in names}
    before = set(tmp_path.rglob("*"))
    out = tmp_path / "deep/out"
    write_dataset(read_dataset(source), format, out)
    assert all(path.is_relative_to(out) for path in set(tmp_path.rglob("*")) - before)
    assert {sample.path.read_bytes() for sample in read_dataset(out).samples} == photos
    assert len(objects_of(out)) == 5


def test_a_missing_photo_or_the_sources_own_folder_stops_it_before_any_writing(tmp_path):
    dataset = read_dataset(coco(tmp_path / "in", []))
    with pytest.raises(CrispsegError, match="holds the dataset itself"):
        write_dataset(dataset, "yolo", tmp_path / "in")
    (tmp_path / "in/a.jpg").unlink()
    with pytest.raises(CrispsegError, match=r"a\.jpg"):
        write_dataset(dataset, "yolo", tmp_path / "out")
    assert [path.name for path in tmp_path.rglob("*.*")] == ["labels.json"]


def test_another_datasets_files_are_neither_replaced_nor_mixed_in(pets, tmp_path):
    for _ in range(2):
        assert write_dataset(read_dataset(pets), "coco", tmp_path / "out") == {}
    for source in (pets / "valid", coco(tmp_path / "other", [])):
        with pytest.raises(CrispsegError, match="choose another --out"):
            write_dataset(read_dataset(source), "coco", tmp_path / "out")
    assert len(objects_of(tmp_path / "out")) == 4


@every_writer
def test_converting_again_removes_what_the_source_no_longer_has(pets, tmp_path, format):
    write_dataset(read_dataset(pets), format, tmp_path / "out")
    shutil.rmtree(pets / "valid")
    write_dataset(read_dataset(pets), format, tmp_path / "out")
    assert len(read_dataset(tmp_path / "out").samples) == 1


@every_writer
@pytest.mark.parametrize("function", ["copyfile", "move"])
@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space")])
def test_an_interrupted_conversion_is_never_read(pets, tmp_path, format, function, error):
    effects = [mock.DEFAULT, error]
    with (
        mock.patch.object(shutil, function, wraps=getattr(shutil, function), side_effect=effects),
        pytest.raises((KeyboardInterrupt, CrispsegError)),
    ):
        write_dataset(read_dataset(pets), format, tmp_path / "out")
    for path in (tmp_path / "out", *(tmp_path / "out").glob("[!.]*")):
        with pytest.raises(CrispsegError, match=r"is incomplete|no labels found"):
            read_dataset(path)
    write_dataset(read_dataset(pets), format, tmp_path / "out")
    assert len(objects_of(tmp_path / "out")) == 4


@every_writer
@pytest.mark.parametrize("name", ["copy", "images/deep/copy"])
def test_output_inside_the_input_is_not_read_with_it(tmp_path, format, name):
    one_polygon(format, tmp_path)
    for _ in range(2):
        write_dataset(read_dataset(tmp_path), format, tmp_path / name)
    assert len(objects_of(tmp_path)) == len(objects_of(tmp_path / name)) == 1
    with pytest.raises(CrispsegError, match="is part of"):
        write_dataset(read_dataset(tmp_path), format, tmp_path / "images")


def test_300_objects_in_12_megapixels_need_no_array_for_each(tmp_path):
    corners = [(x, y) for x in range(0, 4000, 200) for y in range(0, 3000, 200)]
    shapes = [{"points": pairs([x, y, x + 150, y, x, y + 150])} for x, y in corners]
    put(tmp_path / "in/a.jpg", np.zeros((3000, 4000), np.uint8))
    put(tmp_path / "in/a.json", labelme_file(shapes, size=(3000, 4000)))
    tracemalloc.start()
    back = round_trip(tmp_path / "in", "png")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 15 * 12_000_000
    assert len(json.loads(next(back.rglob("*.json")).read_text())["annotations"]) == 300


@every_writer
def test_photos_of_no_split_beside_a_split_come_back(tmp_path, format):
    for folder in ("val", "batch"):
        one_polygon("labelme", tmp_path / "in" / folder)
    assert list(read_dataset(round_trip(tmp_path / "in", format)).splits) == ["val", "other"]


def test_a_conversion_that_fails_leaves_no_label_file_that_looks_whole(pets, tmp_path):
    put(pets / "valid/a.jpg", "")
    with pytest.raises(CrispsegError, match="is empty"):
        write_dataset(read_dataset(pets), "coco", tmp_path / "out")
    assert not list((tmp_path / "out").rglob("*.json"))
