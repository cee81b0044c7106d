import numpy as np
import pytest

from crispseg.datasets import read_dataset
from crispseg.errors import CrispsegError
from tests.datasets.builders import (
    SQUARE,
    TRIANGLE,
    count,
    cvat_file,
    cvat_mask,
    cvat_polygon,
    list_objects,
    masks_of,
    objects_of,
    oracle,
    photo,
    put,
    same,
)


def write_cvat(directory, shapes):
    photo(directory / "images/a.jpg")
    return put(directory / "annotations.xml", cvat_file(shapes))


def test_boxes_ellipses_and_rotation(tmp_path):
    corners = 'label="cat" xtl="10" ytl="8" xbr="20" ybr="12"'
    shapes = [
        f'<box {corners}><attribute name="is_crowd">true</attribute></box>',
        f'<box {corners} rotation="90"/>',
        '<ellipse label="cat" cx="15" cy="10" rx="9" ry="2" rotation="45"/>',
        '<polyline label="cat" points="1,1;5,5"/><tag label="day"/>',
    ]
    file = write_cvat(tmp_path, shapes)
    box, rotated, ellipse = objects_of(file)
    assert (box.box, box.has_mask, box.crowd) == ((10, 8, 20, 12), False, True)
    assert (rotated.mask().box, rotated.is_rectangle) == ((13, 5, 17, 15), True)
    assert ellipse.mask().to_array()[[14, 5], 19].tolist() == [True, False]  # Clockwise.
    assert count(read_dataset(file), "skipped") == 2


def test_a_group_is_one_object_per_class(tmp_path):
    group = 'group_id="3"'
    shapes = [
        cvat_polygon(SQUARE, attributes=group),
        cvat_mask(np.ones((2, 3), bool), 20, 10).replace("<mask", f"<mask {group}"),
        f'<box label="cat" xtl="2" ytl="2" xbr="23" ybr="12" {group}/>',
        cvat_polygon(SQUARE, "dog", group),
    ]
    assert list_objects(write_cvat(tmp_path, shapes)) == [("cat", 31), ("dog", 25)]


def test_a_project_gives_classes_splits_and_negatives(tmp_path):
    names = "".join(f"<label><name>{name}</name></label>" for name in ("dog", "cat"))
    elements = f"<meta><project><labels>{names}</labels></project></meta>"
    for subset, shapes in {"Train": cvat_polygon(SQUARE), "Validation": ""}.items():
        photo(tmp_path / f"images/{subset}/a.jpg")
        elements += f'<image name="a.jpg" subset="{subset}" width="30" height="20">{shapes}</image>'
    dataset = read_dataset(put(tmp_path / "x.xml", f"<annotations>{elements}</annotations>"))
    [negative] = dataset.splits["val"]
    assert dataset.classes == ("dog", "cat")
    assert (negative.path.parent.name, negative.is_labeled, negative.objects) == (
        "Validation",
        True,
        [],
    )


def test_video_tracks_are_regrouped_by_frame(tmp_path):
    shapes = ""
    for frame, ring in enumerate([SQUARE, TRIANGLE, TRIANGLE]):
        photo(tmp_path / f"images/frame_{frame:06d}.PNG")
        shapes += cvat_polygon(ring, "", f'frame="{frame}" outside="{int(frame == 2)}"')
    put(tmp_path / "x.xml", f'<annotations><track label="cat">{shapes}</track></annotations>')
    assert same(masks_of(tmp_path), [oracle(SQUARE), oracle(TRIANGLE)])
    assert read_dataset(tmp_path).unlabeled_count == 0


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ('<mask label="a" rle="0,3" left="0" top="0" width="2" height="2"/>', "must sum to 2×2"),
        ('<mask label="a" rle="0,4" left="0" top="0" width="99999" height="99999"/>', "not fit"),
        ('<polygon label="a" points="1,5,2,5;3,5,4,5;5,5,6,5"/>', "x,y pairs"),
        (f'<polygon label="a" points="{"1,1;" * 1_000_001}"/>', "limit of 1,000,000 vertices"),
    ],
    ids=range(4),
)
def test_bad_shapes_are_refused(tmp_path, shape, message):
    with pytest.raises(CrispsegError, match=rf"annotations\.xml: a\.jpg \w+ 1: .*{message}"):
        read_dataset(write_cvat(tmp_path, [shape]))


def test_two_exports_of_one_image_are_refused(tmp_path):
    put(tmp_path / "copy.xml", write_cvat(tmp_path, []).read_text())
    with pytest.raises(CrispsegError, match="already annotates"):
        read_dataset(tmp_path)
