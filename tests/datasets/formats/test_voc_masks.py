import numpy as np
import pytest
from PIL import Image

from crispseg.datasets import read_dataset
from tests.datasets.builders import SIZE, list_objects, photo, put, voc_box, voc_file

OBJECTS = np.zeros(SIZE, np.uint8)
OBJECTS[1:3, 1:4], OBJECTS[3:7, 1:4], OBJECTS[10:14, 5:10] = 1, 2, 3  # The first two touch.
CLASSES = np.uint8([0, 1, 1, 2])[OBJECTS]
OBJECT_COLORS = np.uint8([[0, 0, 0], [128, 0, 0], [0, 128, 0], [128, 128, 0]])
EXPECTED = [("leaf", 6), ("leaf", 12), ("stone", 20)]


def write_export(directory, name="a"):
    photo(directory / f"JPEGImages/{name}.jpg")
    put(directory / "labelmap.txt", "leaf:5,6,7::\nbackground:0,9,0::\nstone:250,50,83::\n")
    class_colors = np.uint8([[0, 9, 0], [5, 6, 7], [250, 50, 83]])
    put(directory / f"SegmentationClass/{name}.png", class_colors[CLASSES])
    return put(directory / f"SegmentationObject/{name}.png", OBJECT_COLORS[OBJECTS])


@pytest.mark.parametrize("named", [".", "SegmentationClass", "SegmentationObject"])
def test_objects_take_the_class_under_them(tmp_path, named):
    write_export(tmp_path)
    assert list_objects(tmp_path / named) == EXPECTED


def test_class_masks_alone_give_components(tmp_path):
    write_export(tmp_path).unlink()
    assert list_objects(tmp_path) == [("leaf", 18), ("stone", 20)]


def test_subsets_and_subdirectories(tmp_path):
    for subset, name in {"Train": "day1/a", "Validation": "day2/a"}.items():
        write_export(tmp_path, name)
        put(tmp_path / f"ImageSets/Segmentation/{subset}.txt", name)
    splits = read_dataset(tmp_path).splits
    assert {name: x.path.parent.name for name, [x] in splits.items()} == {
        "train": "day1",
        "val": "day2",
    }


def test_palette_masks_have_the_classes_and_void_of_pascal_voc(tmp_path):
    photo(tmp_path / "JPEGImages/a.jpg")
    for directory, values in {"SegmentationClass": CLASSES, "SegmentationObject": OBJECTS}.items():
        image = Image.fromarray(np.vstack([values[:-1], np.full((1, 30), 255, np.uint8)]))
        image.putpalette([1, 2, 3] * 256)
        (tmp_path / directory).mkdir()
        image.save(tmp_path / directory / "a.png")
    assert list_objects(tmp_path) == [
        ("aeroplane", 6),
        ("aeroplane", 12),
        ("bicycle", 20),
        (None, 30),
    ]


def test_cvat_lists_only_boxes_in_its_voc_xml(tmp_path):
    write_export(tmp_path)
    put(tmp_path / "Annotations/a.xml", voc_file([voc_box("stone", 21, 11, 30, 20)]))
    assert list_objects(tmp_path) == [*EXPECTED, ("stone", 100)]
