import csv
import json

import numpy as np
import pytest

from crispseg.datasets import read_dataset
from crispseg.errors import CrispsegError
from tests.datasets.builders import (
    SIZE,
    SQUARE,
    TRIANGLE,
    count,
    masks_of,
    oracle,
    photo,
    put,
    same,
    via_file,
    via_region,
)

REGIONS = [via_region(SQUARE), via_region(TRIANGLE)]


def via(folder, top):
    photo(folder / "a.jpg")
    return put(folder / "via.json", top)


@pytest.mark.parametrize(
    "top",
    [
        via_file(dict(enumerate(REGIONS))),
        via_file(REGIONS),
        {"_via_settings": {}, "_via_img_metadata": via_file(REGIONS)},
    ],
)
def test_each_version(tmp_path, top):
    assert same(masks_of(via(tmp_path, top)), [oracle(SQUARE), oracle(TRIANGLE)])
    assert read_dataset(tmp_path).classes == ("object",)


@pytest.mark.parametrize("delimiter", ",;\t")
def test_csv_with_javascripts_undefined(tmp_path, delimiter):
    photo(tmp_path / "a.jpg")
    photo(tmp_path / "b.jpg")
    with (tmp_path / "via.csv").open("w", newline="") as stream:
        shape = json.dumps(REGIONS[0]["shape_attributes"])
        csv.writer(stream, delimiter=delimiter).writerows(
            [
                ["#Filename ", "region_shape_attributes", "region_attributes"],
                ["a.jpg", shape, '{"name":"cat","type":undefined}'],
                ["b.jpg", "{}", "{}"],
            ]
        )
    dataset = read_dataset(tmp_path)
    assert (dataset.classes, len(dataset.samples)) == (("cat",), 2)
    assert same(masks_of(tmp_path), [oracle(SQUARE)])


def test_shapes_by_type(tmp_path):
    shapes = [
        {"name": "rect", "x": 2.6, "y": 2.6, "width": 5, "height": 5},
        {"name": "circle", "cx": 15, "cy": 10, "r": 6},
        {"name": "ellipse", "cx": 15, "cy": 10, "rx": 9, "ry": 3, "theta": np.pi / 4},
        {"name": "point", "cx": 1, "cy": 1},
        {"name": "polyline", "all_points_x": [1, 9, 4], "all_points_y": [1, 2, 9]},
    ]
    via(tmp_path, via_file([{"shape_attributes": shape} for shape in shapes]))
    square, circle, tilted = masks_of(tmp_path)
    y, x = np.indices(SIZE) + 0.5 - np.reshape([10, 15], (2, 1, 1))
    assert (square == oracle(SQUARE)).all()
    for mask, distance in [
        (circle, np.hypot(x, y) / 6),
        (tilted, np.hypot((x + y) / 9, (y - x) / 3) / 2**0.5),
    ]:
        assert mask[distance < 0.93].all()
        assert not mask[distance > 1.07].any()
    assert count(read_dataset(tmp_path), "point or a line") == 2


def test_the_class_attribute_is_chosen_or_asked_for(tmp_path):
    ticked = {"cat": True, "dog": False}
    via(tmp_path, via_file([via_region(SQUARE, blurry="no", Label=ticked)]))
    assert read_dataset(tmp_path).classes == ("cat",)
    with pytest.raises(CrispsegError, match="animal, blurry could be the class"):
        read_dataset(via(tmp_path, via_file([via_region(SQUARE, blurry="no", animal="cat")])))
    with pytest.raises(CrispsegError, match=r"a\.jpg region 2: .*one animal"):
        read_dataset(via(tmp_path, via_file([via_region(SQUARE, animal="cat"), REGIONS[1]])))


def test_shapes_that_fit_only_the_unrotated_photo_are_turned(tmp_path):
    via(tmp_path, via_file(REGIONS[1:]))
    photo(tmp_path / "a.jpg", orientation=6)
    assert same(masks_of(tmp_path), [np.rot90(oracle(TRIANGLE), -1)])


def test_rows_above_the_csv_header_are_skipped(tmp_path):
    photo(tmp_path / "a.jpg")
    header = "filename;region_shape_attributes;region_attributes"
    put(tmp_path / "via.csv", f"sep=;\nMy regions;;\n{header}\na.jpg;{{}};{{}}\n")
    assert [sample.stem for sample in read_dataset(tmp_path).samples] == ["a"]
