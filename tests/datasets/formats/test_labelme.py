import base64

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from crispseg.datasets import read_dataset, write_dataset
from crispseg.errors import CrispsegError
from crispseg.media import read_image
from tests.datasets.builders import (
    SIZE,
    SQUARE,
    TRIANGLE,
    count,
    labelme_file,
    masks_of,
    oracle,
    pairs,
    photo,
    put,
    same,
)


def labelme(folder, shapes, **fields):
    photo(folder / "a.jpg")
    return put(folder / "a.json", labelme_file(shapes, **fields))


def encoded(path):
    data = base64.b64encode(path.read_bytes()).decode()
    path.unlink()
    return data


@pytest.mark.parametrize(
    ("group", "second_label", "objects"), [(0, "cat", 1), (None, "cat", 2), (3, "dog", 2)]
)
def test_one_label_and_one_group_make_one_object(tmp_path, group, second_label, objects):
    first = {"points": pairs(SQUARE), "group_id": group}
    found = masks_of(
        labelme(tmp_path, [first, first | {"points": pairs(TRIANGLE), "label": second_label}])
    )
    assert len(found) == objects
    assert (np.any(found, axis=0) == oracle(SQUARE, TRIANGLE)).all()


@pytest.mark.parametrize(
    "corners",
    [
        [2.6, 2.6, 7.6, 7.6],
        [7.6, 2.6, 2.6, 7.6],
        [7.6, 7.6, 2.6, 2.6],
        [2.6, 2.6, 7.6, 7.6, 2.6, 7.6, 7.6, 2.6],
    ],
)
def test_rectangle_corners_in_any_order(tmp_path, corners):
    labelme(tmp_path, [{"shape_type": "rectangle", "points": pairs(corners)}])
    assert same(masks_of(tmp_path), [oracle(SQUARE)])


@pytest.mark.parametrize(
    ("kind", "points", "radii"),
    [("circle", [15, 10, 19.8, 16.4], (8, 8)), ("ellipse", [25, 5, 5, 15], (10, 5))],
)
def test_round_shapes(tmp_path, kind, points, radii):
    [mask] = masks_of(labelme(tmp_path, [{"shape_type": kind, "points": pairs(points)}]))
    y, x = np.indices(SIZE) + 0.5
    distance = np.hypot((x - 15) / radii[0], (y - 10) / radii[1])
    assert mask[distance < 0.96].all()
    assert not mask[distance > 1.04].any()


def test_a_mask_shape_sits_at_its_corner_and_joins_its_group(tmp_path):
    crop = np.array([[1, 0, 1], [1, 1, 0]], np.uint8)
    pixels = {"shape_type": "mask", "points": [[20.7, 4.2], [22.7, 5.2]], "group_id": 1}
    pixels["mask"] = encoded(put(tmp_path / "crop.png", crop))
    expected = oracle(SQUARE)
    expected[4:6, 20:23] = crop
    labelme(tmp_path, [pixels, {"points": pairs(SQUARE), "group_id": 1}])
    assert same(masks_of(tmp_path), [expected])


def test_what_is_not_an_object_is_counted(tmp_path):
    shapes = [{"shape_type": k, "points": pairs(TRIANGLE)} for k in ("point", "line", "linestrip")]
    dataset = read_dataset(labelme(tmp_path, shapes))
    assert (dataset.classes, dataset.samples[0].objects) == ((), [])
    assert count(dataset, "point or a line") == 3


def test_an_unknown_shape_is_named(tmp_path):
    with pytest.raises(CrispsegError, match=r"a\.json: shapes\[0\]: a 'cuboid'"):
        read_dataset(labelme(tmp_path, [{"shape_type": "cuboid", "points": pairs(SQUARE)}]))


@pytest.mark.parametrize("file_is_there", [True, False])
def test_the_embedded_image_wins(tmp_path, file_is_there):
    inner = photo(tmp_path / "inner.png", (12, 14))
    pixels = read_image(inner)
    labelme(tmp_path, [{"points": pairs(SQUARE)}], size=(12, 14), imageData=encoded(inner))
    if not file_is_there:
        (tmp_path / "a.jpg").unlink()
    dataset = read_dataset(tmp_path)
    [sample] = dataset.samples
    assert np.array_equal(sample.pixels(), pixels)
    assert sample.to_instances(dataset.classes).draw().size == (14, 12)


def test_files_renamed_in_pairs_keep_their_own_photos(tmp_path):
    for stem, recorded in [("a", "b.jpg"), ("b", "old.jpg")]:
        photo(tmp_path / f"{stem}.jpg")
        put(tmp_path / f"{stem}.json", labelme_file([], recorded))
    dataset = read_dataset(tmp_path)
    assert [(s.source.stem, s.path.stem) for s in dataset.samples] == [("a", "a"), ("b", "b")]
    assert count(dataset, "stale") == 2


def test_a_damaged_file_among_good_ones_stops_the_read(tmp_path):
    labelme(tmp_path, [])
    put(tmp_path / "b.json", '{"shapes": [')
    with pytest.raises(CrispsegError, match=r"b\.json: not valid"):
        read_dataset(tmp_path)


def test_background_erases_only_earlier_shapes(tmp_path):
    hole = [4, 4, 6, 4, 6, 6, 4, 6]
    shapes = [{"points": pairs(SQUARE)}, {"label": "_background_", "points": pairs(hole)}]
    labelme(tmp_path, [*shapes, {"points": pairs(hole)}])
    assert same(masks_of(tmp_path), [oracle(SQUARE) & ~oracle(hole), oracle(hole)])


@pytest.mark.parametrize("format", ["labelme", "coco"])
def test_ignore_shapes_stay_void_regions(tmp_path, format):
    shapes = [{"points": pairs(SQUARE)}, {"label": "__ignore__", "points": pairs(TRIANGLE)}]
    write_dataset(read_dataset(labelme(tmp_path / "in", shapes)), format, tmp_path / "out")
    dataset = read_dataset(tmp_path / "out")
    assert dataset.classes == ("cat",)
    assert [(x.crowd, x.is_void) for x in dataset.samples[0].objects] == [(0, 0), (1, 1)]
    assert same(masks_of(tmp_path / "out"), [oracle(SQUARE), oracle(TRIANGLE)])


triangles = st.lists(st.integers(-3, 33), min_size=6, max_size=6)


@settings(max_examples=30)
@given(shapes=st.lists(st.tuples(st.sampled_from(["cat", "_background_"]), triangles), max_size=5))
def test_a_group_with_holes_equals_painting_in_order(tmp_path_factory, shapes):
    expected = np.zeros(SIZE, bool)
    for name, ring in shapes:
        expected[oracle(ring)] = name == "cat"
    entries = [
        {"label": name, "points": pairs(ring), "group_id": 1, "shape_type": " Polygon"}
        for name, ring in shapes
    ]
    masks = masks_of(labelme(tmp_path_factory.mktemp("holes"), entries))
    assert same(masks, [expected] if expected.any() else [])
