import numpy as np
import pytest

from crispseg.datasets import read_dataset, write_dataset
from crispseg.errors import CrispsegError
from tests.datasets.builders import (
    SIZE,
    SQUARE,
    TRIANGLE,
    coco,
    coco_file,
    count,
    masks_of,
    objects_of,
    oracle,
    pairs,
    photo,
    put,
    rle_of,
    same,
)

ONE = [{"segmentation": [SQUARE]}]


def test_a_ring_of_two_points_is_dropped_and_is_not_a_box(tmp_path):
    stub = [10, 10, 8, 8]
    coco(tmp_path, [{"segmentation": [stub, SQUARE]}, {"segmentation": [stub], "bbox": stub}])
    dataset = read_dataset(tmp_path)
    assert same(masks_of(tmp_path), [oracle(SQUARE)])
    assert count(dataset, "under three points") == count(dataset, "covers no pixel") == 1


@pytest.mark.parametrize("empty", [{"segmentation": []}, {"segmentation": [[]]}, {}])
def test_a_box_with_no_segmentation_has_no_mask(tmp_path, empty):
    [found] = objects_of(coco(tmp_path, [empty | {"bbox": [2, 3, 4, 5]}]))
    assert (found.has_mask, found.box, found.area) == (False, (2, 3, 6, 8), 20)


def test_rle_as_a_string_and_as_a_list_beside_polygons(tmp_path):
    column = np.zeros(SIZE, bool)
    column[5:8, 1] = True
    shapes = [rle_of(oracle(TRIANGLE)), {"size": SIZE, "counts": [25, 3, 572]}, [SQUARE]]
    coco(tmp_path, [{"segmentation": shape} for shape in shapes])
    assert same(masks_of(tmp_path), [oracle(TRIANGLE), column, oracle(SQUARE)])
    assert objects_of(tmp_path)[1].rle() == rle_of(column)


@pytest.mark.parametrize("shape", [SQUARE, pairs(SQUARE)])
def test_a_polygon_that_is_not_wrapped_as_a_ring(tmp_path, shape):
    assert same(masks_of(coco(tmp_path, [{"segmentation": shape}])), [oracle(SQUARE)])


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ({"segmentation": {"size": SIZE, "counts": [25, 3]}}, "sum to 28"),
        ({"segmentation": {"size": SIZE[::-1], "counts": [600]}}, "RLE's size"),
        ({"segmentation": [[1, 2, 3, 4, 5, 6, 7]]}, "7 numbers"),
        ({"segmentation": [SQUARE], "image_id": 9}, "no image has id 9"),
        ({"segmentation": [SQUARE], "category_id": 9}, "no category has id 9"),
        ({"segmentation": [SQUARE], "score": "nan"}, "score"),
        ({"segmentation": [[0, 0, 9, 0, "nan", 9]]}, "finite"),
        ({"bbox": [1, 2, 3]}, "bbox must be"),
        ({}, "neither segmentation nor bbox"),
    ],
)
def test_a_bad_object_is_named_with_its_file(tmp_path, entry, words):
    with pytest.raises(CrispsegError, match=rf"labels\.json: annotation 2: .*{words}"):
        read_dataset(coco(tmp_path, [*ONE, entry]))


def test_crowds_are_kept_and_a_file_of_only_crowds_is_doubted(tmp_path):
    crowd = {"segmentation": [TRIANGLE], "iscrowd": 1.0}
    assert [found.crowd for found in objects_of(coco(tmp_path, [*ONE, crowd]))] == [False, True]
    assert count(read_dataset(tmp_path), "probably meant") == 0
    assert count(read_dataset(coco(tmp_path, [crowd])), "probably meant") == 1


@pytest.mark.parametrize("ids", [(0, 1), (1, 2), (3, 90), ("a", "b")])
def test_category_ids_are_mapped_and_kept(tmp_path, ids):
    classes = dict(zip(ids, ("dog", "cat"), strict=True))
    dataset = read_dataset(coco(tmp_path, [ONE[0] | {"category_id": ids[1]}], classes=classes))
    assert (dataset.classes, dataset.category_ids) == (("dog", "cat"), ids)
    assert dataset.samples[0].objects[0].label == 1


def roboflow(folder, used, names=("fruit", "apple", "pear")):
    for split, id in used.items():
        top = coco_file([ONE[0] | {"category_id": id}], classes=dict(enumerate(names)))
        for category in top["categories"]:
            category["supercategory"] = names[0] if category["id"] else "none"
        photo(folder / split / "a.jpg")
        put(folder / split / "_annotations.coco.json", top)
    return read_dataset(folder)


def test_roboflows_parent_category_is_decided_once_for_all_splits(tmp_path):
    dataset = roboflow(tmp_path, {"train": 1, "valid": 2})
    assert (dataset.classes, dataset.category_ids) == (("apple", "pear"), (1, 2))
    assert [sample.objects[0].label for sample in dataset.samples] == [0, 1]
    assert roboflow(tmp_path, {"train": 1, "valid": 0}).classes == ("fruit", "apple", "pear")


def test_a_parent_named_like_its_child_leaves_the_childs_id(tmp_path):
    dataset = roboflow(tmp_path, {"train": 1}, names=("apple", "apple"))
    assert (dataset.classes, dataset.category_ids) == (("apple",), (1,))


def test_classes_in_another_order_in_val_are_matched_by_name(tmp_path):
    for split, names in {"train": ("cat", "dog"), "val": ("dog", "owl", "cat")}.items():
        coco(tmp_path / split, ONE, classes=dict(enumerate(names, 1)))
    dataset = read_dataset(tmp_path)
    assert (dataset.classes, dataset.category_ids) == (("cat", "dog", "owl"), (1, 2, 3))
    assert [sample.objects[0].label for sample in dataset.samples] == [0, 1]
    assert dataset.splits["val"].labels_by_id == {1: 1, 2: 2, 3: 0}


def test_areas_and_boxes_are_kept_only_where_they_agree_with_the_mask(tmp_path):
    right = {"segmentation": [TRIANGLE], "area": 95.0, "bbox": [12, 3, 14, 14]}
    wrong = right | {"area": 196, "bbox": [12, 3, 26, 17]}
    dataset = read_dataset(coco(tmp_path, [right, wrong]))
    kept, mended = dataset.samples[0].objects
    assert (kept.area, kept.box) == (95, (12, 3, 26, 17))
    assert (mended.area, mended.box) == (oracle(TRIANGLE).sum(), mended.mask().box)
    assert [finding.where for finding in dataset.findings] == ["annotation 2"] * 2


def test_odd_ids_come_back_and_missing_fields_are_filled(tmp_path):
    dataset = read_dataset(coco(tmp_path, [ONE[0] | {"id": 0}], id="img-7"))
    [sample] = dataset.samples
    [found] = sample.objects
    assert (sample.id, found.id, found.area, found.box) == ("img-7", 0, 25, (3, 3, 8, 8))
    assert not dataset.findings


def test_ids_match_as_text_or_number_and_repeats_are_replaced(tmp_path):
    entry = ONE[0] | {"id": 5, "image_id": "1", "category_id": "1"}
    assert [found.id for found in objects_of(coco(tmp_path, [entry, entry]))] == [5, 6]


def test_a_prediction_keeps_its_own_box_and_its_empty_mask(tmp_path):
    entry = {"segmentation": rle_of(np.zeros(SIZE)), "bbox": [1, 1, 9, 9], "score": 0.25}
    [found] = objects_of(coco(tmp_path, [entry]))
    assert (found.box, found.area, found.score) == ((1, 1, 10, 10), 0, 0.25)


def test_lvis(tmp_path):
    top = coco_file(ONE, classes={1: "cat", 4: "dog", 9: "owl"}, neg_category_ids=[9])
    top["categories"][2]["frequency"] = "r"
    top["images"][0] |= {"not_exhaustive_category_ids": [1], "file_name": None}
    top["images"][0]["coco_url"] = "http://images.invalid/train2017/a.jpg"
    photo(tmp_path / "val2017/a.jpg")
    meant = photo(tmp_path / "train2017/a.jpg")
    dataset = read_dataset(put(tmp_path / "lvis_v1_val.json", top))
    [sample] = dataset.splits["val"]
    assert (sample.path, sample.negative, sample.not_exhaustive) == (meant, (2,), (0,))
    assert dataset.categories[2] == {"frequency": "r"}


@pytest.mark.parametrize("photos", ["{}2017", "images/{}"])
def test_official_and_cvat_layouts(tmp_path, photos):
    for split in ("train", "val"):
        photo(tmp_path / photos.format(split) / "a.jpg")
        for task in ("instances", "person_keypoints"):
            put(tmp_path / f"annotations/{task}_{split}2017.json", coco_file(ONE))
    for path in (
        tmp_path,
        tmp_path / "annotations",
        tmp_path / "annotations/instances_val2017.json",
    ):
        assert read_dataset(path).splits["val"][0].path == tmp_path / photos.format("val") / "a.jpg"


def test_labels_load_without_their_photos(tmp_path):
    [sample] = read_dataset(put(tmp_path / "labels.json", coco_file(ONE))).samples
    assert sample.objects[0].area == 25
    with pytest.raises(CrispsegError, match=r"a\.jpg"):
        sample.pixels()


RLE_CROWD = {"segmentation": rle_of(oracle(TRIANGLE)), "iscrowd": 1}


def write_crowd_file(directory, entries, category=None, **fields):
    top = coco_file(entries) | fields
    top["categories"][0] |= category or {}
    return put(directory / "labels.json", top)


@pytest.mark.parametrize(
    ("entries", "options", "is_crowd"),
    [
        ([x | {"attributes": {"occluded": False}} for x in (*ONE * 99, RLE_CROWD)], {}, False),
        ([*ONE, RLE_CROWD], {"category": {"supercategory": "common-objects"}}, False),
        ([RLE_CROWD, RLE_CROWD], {}, False),
        ([*ONE * 99, RLE_CROWD], {}, True),
        ([*ONE, RLE_CROWD], {"info": {"description": "COCO 2017 Dataset"}}, True),
        ([*ONE, RLE_CROWD | {"id": 900100000001}], {}, True),
        ([RLE_CROWD | {"iscrowd": 0}, RLE_CROWD], {}, True),
    ],
)
def test_iscrowd_is_interpreted_by_exporter(tmp_path, entries, options, is_crowd):
    dataset = read_dataset(write_crowd_file(tmp_path, entries, **options))
    assert dataset.samples[0].objects[-1].crowd == is_crowd
    assert bool(count(dataset, "read as an object")) != is_crowd


def test_ambiguous_iscrowd_needs_the_option_once(tmp_path):
    file = coco(tmp_path / "in", [*ONE, RLE_CROWD])
    with pytest.raises(CrispsegError, match=r"1 of 2 annotations .* --iscrowd object"):
        read_dataset(file)
    for meaning in ("crowd", "object"):
        write_dataset(read_dataset(file, iscrowd=meaning), "coco", tmp_path / meaning)
        assert objects_of(tmp_path / meaning)[1].crowd == (meaning == "crowd")


def test_lvis_v05_names_resolve_to_2017_files(tmp_path):
    image = photo(tmp_path / "val2017/000000000139.jpg")
    put(tmp_path / "lvis_v0.5_val.json", coco_file(ONE, "COCO_val2014_000000000139.jpg"))
    assert read_dataset(tmp_path).samples[0].path == image
