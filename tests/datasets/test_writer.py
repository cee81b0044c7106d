"""Writers as `predict` uses them: one photo at a time, with the photos left where they are."""

import tracemalloc

import numpy as np
import pytest
from pycocotools.coco import COCO

from crispseg.datasets import WRITERS, Sample, open_writer, read_dataset
from crispseg.errors import CrispsegError
from crispseg.structures import Instances, Mask
from tests.datasets.builders import SIZE, TRIANGLE, masks_of, oracle, photo, put, same

CLASSES = ("cat", "dog")
LABEL_FILES = {
    "coco": "predictions.json",
    "yolo": "labels/a.txt",
    "labelme": "a.json",
    "png": "masks/a.png",
}
every_writer = pytest.mark.parametrize("format", WRITERS)


def prediction(path, score=0.75, stem=None, pixels=None):
    mask = Mask.from_array(oracle(TRIANGLE) if pixels is None else pixels)
    found = Instances([[11, 3, 26, 17]], [score], [1], (mask,), CLASSES, SIZE)
    return Sample.from_instances(found, path, stem or path.stem)


def predict(format, out, *samples):
    with open_writer(format, out, CLASSES, (17, 18)) as writer:
        for sample in samples:
            writer.add(sample)
    return writer


def test_predictions_json_is_a_whole_coco_file_whose_photos_are_found(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    photos = [photo(tmp_path / day / "é.jpg").relative_to(tmp_path) for day in ("one", "two")]
    predict("coco", "runs/out", *(prediction(p, stem=p.parent.name) for p in photos))
    monkeypatch.chdir(tmp_path / "one")
    theirs = COCO(tmp_path / "runs/out/predictions.json")
    entry = theirs.anns[2]
    assert (entry["image_id"], entry["category_id"], entry["score"]) == (2, 18, 0.75)
    assert (entry["bbox"], type(entry["segmentation"]["counts"])) == ([11, 3, 15, 14], str)
    assert np.array_equal(theirs.annToMask(entry), oracle(TRIANGLE))
    dataset = read_dataset(tmp_path / "runs/out")
    assert [s.path.resolve() for s in dataset.samples] == [tmp_path / p for p in photos]
    assert dataset.findings == []
    assert not list((tmp_path / "runs").rglob("*.jpg"))


@every_writer
def test_predictions_beside_their_photos_are_a_dataset(tmp_path, format):
    predict(format, tmp_path, prediction(photo(tmp_path / "a.jpg")))
    dataset = read_dataset(tmp_path)
    assert dataset.classes[dataset.samples[0].objects[0].label] == "dog"
    assert same(masks_of(tmp_path), [oracle(TRIANGLE)])


@every_writer
def test_results_before_an_interruption_are_saved(tmp_path, format):
    with pytest.raises(KeyboardInterrupt), open_writer(format, tmp_path, CLASSES) as writer:
        writer.add(prediction(photo(tmp_path / "a.jpg")))
        raise KeyboardInterrupt
    assert same(masks_of(tmp_path), [oracle(TRIANGLE)])


def test_a_run_that_fails_at_once_keeps_the_earlier_results(tmp_path):
    predict("coco", tmp_path, prediction(photo(tmp_path / "a.jpg")))
    with pytest.raises(KeyboardInterrupt), open_writer("coco", tmp_path, CLASSES):
        raise KeyboardInterrupt
    assert len(masks_of(tmp_path)) == 1


@every_writer
def test_our_own_output_is_replaced_until_the_user_edits_it(tmp_path, format):
    path = photo(tmp_path / "a.jpg")
    predict(format, tmp_path, prediction(path))
    predict(format, tmp_path, prediction(path, pixels=np.ones(SIZE)))
    assert masks_of(tmp_path)[0].all()
    file = tmp_path / LABEL_FILES[format]
    file.write_bytes(edited := file.read_bytes() + b"\n")
    with pytest.raises(CrispsegError, match="so it was kept"):
        predict(format, tmp_path, prediction(path))
    assert file.read_bytes() == edited


@every_writer
def test_a_users_labels_are_never_replaced(tmp_path, format):
    file = put(tmp_path / LABEL_FILES[format], "mine")
    with pytest.raises(CrispsegError, match=file.name):
        predict(format, tmp_path, prediction(photo(tmp_path / "a.jpg")))
    assert file.read_text() == "mine"


def test_a_stem_cannot_leave_the_folder(tmp_path):
    with pytest.raises(CrispsegError, match="outside"):
        predict("labelme", tmp_path / "out", prediction(tmp_path / "a.jpg", stem="../a"))


def test_an_output_folder_that_is_a_file(tmp_path):
    with pytest.raises(CrispsegError, match="cannot write"):
        predict("coco", put(tmp_path / "out", ""))


@pytest.mark.parametrize("format", ["yolo", "labelme", "png"])
def test_an_empty_mask_is_counted_as_lost(tmp_path, format):
    writer = predict(format, tmp_path, prediction(photo(tmp_path / "a.jpg"), pixels=np.zeros(SIZE)))
    assert (sum(writer.lost.values()), masks_of(tmp_path)) == (1, [])


def test_memory_does_not_grow_with_the_photos(tmp_path):
    sample = prediction(tmp_path / "a.jpg", pixels=np.indices(SIZE).sum(axis=0) % 2)
    peaks = []
    for count in (100, 1000):
        tracemalloc.start()
        predict("coco", tmp_path / str(count), *[sample] * count)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 200_000 < (tmp_path / "1000/predictions.json").stat().st_size / 3
