import base64

import numpy as np
import pytest

from crispseg.datasets import read_dataset
from crispseg.errors import CrispsegError
from tests.datasets.builders import (
    SIZE,
    SQUARE,
    TRIANGLE,
    count,
    label_studio_brush,
    label_studio_polygon,
    label_studio_result,
    label_studio_task,
    list_objects,
    masks_of,
    objects_of,
    oracle,
    photo,
    put,
    same,
)


def write_task(directory, results):
    photo(directory / "a.jpg")
    return put(directory / "export.json", [label_studio_task(results)])


@pytest.mark.parametrize(
    "url",
    [
        "/data/upload/3/1a2b3c4d-caf%C3%A9_bed.png",
        "/data/local-files/?d=shoot%5Ccaf%C3%A9%20bed.png",
        "https://bucket.invalid/caf%C3%A9%20bed.png?signature=a/b.jpg",
        "s3://bucket/café bed.png",
    ],
)
def test_image_urls(tmp_path, url):
    expected = photo(tmp_path / "images/café bed.png")
    put(tmp_path / "export.json", [label_studio_task([], url)])
    assert [sample.path for sample in read_dataset(tmp_path).samples] == [expected]


def test_rectangles_ellipses_and_rotation(tmp_path):
    rectangle = {"x": 50, "y": 25, "width": 20, "height": 10, "rectanglelabels": ["cat"]}
    ellipse = {"x": 50, "y": 50, "radiusX": 20, "radiusY": 10, "ellipselabels": ["cat"]}
    keypoint = {"x": 5, "y": 5, "width": 1, "keypointlabels": ["nose"]}
    values = [rectangle, rectangle | {"rotation": 90}, ellipse, keypoint, {"choices": ["day"]}]
    file = write_task(tmp_path, list(map(label_studio_result, values)))
    objects = objects_of(file)
    assert [x.mask().box for x in objects] == [(15, 5, 21, 7), (13, 5, 15, 11), (9, 8, 21, 12)]
    assert [x.has_mask for x in objects] == [False, True, True]
    assert count(read_dataset(file), "skipped") == 2


def test_a_class_in_a_separate_result(tmp_path):
    points = {"points": label_studio_polygon(SQUARE)["value"]["points"]}
    results = [label_studio_result(x, id="r") for x in (points, points | {"labels": ["dog"]})]
    assert list_objects(write_task(tmp_path, results)) == [("dog", 25)]


def test_soft_brushes_bitmasks_and_vectors(tmp_path):
    alpha = oracle(SQUARE) * np.uint8(255)
    png = put(tmp_path / ".bitmask.png", np.dstack([alpha * 0] * 3 + [alpha])).read_bytes()
    url = f"data:image/png;base64,{base64.b64encode(png).decode()}"
    vertices = [{"x": x, "y": y} for x, y in label_studio_polygon(SQUARE)["value"]["points"]]
    results = [
        label_studio_brush(np.maximum(alpha, oracle(TRIANGLE) * np.uint8(100))),
        label_studio_result({"imageDataURL": url, "bitmasklabels": ["cat"]}),
        label_studio_result({"vertices": vertices, "closed": True, "vectorlabels": ["cat"]}),
    ]
    assert same(masks_of(write_task(tmp_path, results)), [oracle(SQUARE)] * 3)


def test_only_submitted_annotations_label_an_image(tmp_path):
    results = [label_studio_polygon(SQUARE)]
    tasks = {
        "negative": {"annotations": [{"result": []}]},
        "skipped": {"annotations": [{"result": results, "was_cancelled": True}]},
        "predicted": {"annotations": [], "predictions": [{"result": results}]},
    }
    for stem, task in tasks.items():
        task["data"] = {"picture": photo(tmp_path / f"{stem}.png").name, "note": "x"}
    dataset = read_dataset(put(tmp_path / "export.json", list(tasks.values())))
    states = {x.stem: (x.is_labeled, x.objects) for x in dataset.samples}
    assert states == {"negative": (True, []), "skipped": (False, []), "predicted": (False, [])}


@pytest.mark.parametrize(("ground_truth", "expected"), [(False, "new"), (True, "old")])
def test_one_of_several_annotations_is_used(tmp_path, ground_truth, expected):
    new, old = ({"result": [label_studio_polygon(SQUARE, name)]} for name in ("new", "old"))
    old |= {"updated_at": "2026-01-01T00:00:00Z", "ground_truth": ground_truth}
    annotations = [new | {"updated_at": "2026-02-01T00:00:00Z"}, old]
    file = put(write_task(tmp_path, []), [label_studio_task([]) | {"annotations": annotations}])
    assert list_objects(file) == [(expected, 25)]


def test_json_min(tmp_path):
    result = label_studio_polygon(SQUARE)
    row = {
        "image": "a.jpg",
        "annotator": 1,
        "annotation_id": 1,
        "tag": [result.pop("value") | result],
    }
    assert list_objects(put(write_task(tmp_path, []), [row])) == [("cat", 25)]


def test_bad_brushes_are_refused(tmp_path):
    rle = label_studio_brush(np.zeros(SIZE, np.uint8))["value"]["rle"]
    for damaged, message in [(rle[:-9], "truncated"), ([255, *rle[1:]], "not 4 for each")]:
        with pytest.raises(CrispsegError, match=rf"a\.jpg region 0: .*{message}"):
            read_dataset(write_task(tmp_path, [label_studio_result({"rle": damaged})]))
