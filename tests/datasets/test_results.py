import pytest

from crispseg.datasets import read_dataset
from crispseg.datasets.results import with_results
from crispseg.errors import CrispsegError
from crispseg.structures.coco_classes import COCO_CLASSES
from tests.datasets.builders import coco_file, photo, put


def read_result_classes(directory, *results):
    file = put(
        directory / "results.json", [x | {"bbox": [1, 1, 5, 5], "score": 1} for x in results]
    )
    source = read_dataset(directory / "data")
    dataset = with_results(source, next(iter(source.splits)), file)
    return [dataset.classes[x.label] for sample in dataset.samples for x in sample.objects]


@pytest.mark.parametrize(
    ("name", "result", "expected"),
    [
        ("bed.png", {"image_id": "bed", "file_name": "bed.png", "category_id": 2}, "dog"),
        ("bed.png", {"image_id": "bed", "category_id": 0}, "cat"),
        ("007.png", {"image_id": 7, "category_id": 1}, "cat"),
        ("001.png", {"image_id": 1, "file_name": "001.png", "category_id": 2}, "dog"),
        ("001.png", {"image_id": 1, "category_id": 2}, "cat"),
        ("bed.png", {"image_id": 1, "file_name": "bed.png", "category_id": 2}, "cat"),
    ],
)
def test_ultralytics_ids_are_told_from_the_datasets_own(tmp_path, name, result, expected):
    photo(tmp_path / "data" / name)
    put(tmp_path / "data/labels.json", coco_file([], name, classes={2: "cat", 5: "dog"}))
    assert read_result_classes(tmp_path, result) == [expected]


@pytest.mark.parametrize(
    ("directory", "expected"), [("val2017", "stop sign"), ("a", "parking meter")]
)
def test_coco_category_ids_apply_only_to_the_official_set(tmp_path, directory, expected):
    photo(tmp_path / "data" / directory / "0042.jpg")
    put(tmp_path / "data" / directory / "0042.txt", "0 0.5 0.5 0.2 0.2")
    put(tmp_path / "data/classes.txt", "\n".join(COCO_CLASSES.values()))
    assert read_result_classes(tmp_path, {"image_id": 42, "category_id": 13}) == [expected]
    with pytest.raises(CrispsegError, match="image_id '43' is no file's stem"):
        read_result_classes(tmp_path, {"image_id": 43, "category_id": 13})
