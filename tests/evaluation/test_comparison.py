import json
import pickle
import tracemalloc

import numpy as np
import pytest

from crispseg.errors import CrispsegError
from crispseg.evaluation import Predicted, Predictions, compare, evaluate, score, spool
from tests.evaluation.scenes import WhiteFinder, coco, generated, photo_set, square, write

NAMES = {id: f"{id}.png" for id in range(40)}


@pytest.fixture
def finds(tmp_path):
    """Score a file that finds the one object in each of some photos."""
    labels = write(tmp_path / "data/labels.json", coco([square(id) for id in NAMES], NAMES))

    def run(ids, p=0.5, **options):
        found = write(tmp_path / "found.json", [square(id, score=p) for id in ids])
        return evaluate(found, labels, **options)

    return run


def reversed_copy(scores):
    record = scores.record
    made = Predictions(record.classes, list(record.predicted)[::-1])
    return score(made, record.classes, record.samples[::-1], "val")


def test_pairing_shows_a_gain_that_separate_intervals_hide(finds):
    more, fewer = finds(range(26)), finds(range(20))
    assert more.interval()[0] < fewer.interval()[1]
    found = compare(more, fewer).mask
    assert (found.first, found.second) == (more.mask.ap, fewer.mask.ap)
    assert 0 < found.low < found.difference == more.mask.ap - fewer.mask.ap < found.high
    back = compare(fewer, more).mask
    assert (back.low, back.high) == pytest.approx((-found.high, -found.low))
    assert (found.verdict, back.verdict) == ("better", "worse")


def test_the_photos_that_changed_are_named_in_any_order_of_scoring(finds):
    result = compare(finds([0, 1, 2]), reversed_copy(finds([2, 7])))
    assert [(c.index, c.first, c.second) for c in result.mask.gained] == [(0, 100, 0), (1, 100, 0)]
    assert [c.path[-5:] for c in result.mask.lost] == ["7.png"]
    assert "no clear difference" in str(result)
    assert json.loads(json.dumps(result.to_dict()))["boundary"]["lost"][0]["index"] == 7


def test_an_evaluation_does_not_differ_from_itself(tmp_path):
    scores = evaluate(*generated(tmp_path, 3))
    for found in compare(scores, reversed_copy(scores), resamples=50).measures.values():
        assert (found.difference, found.low, found.high, found.gained + found.lost) == (0, 0, 0, ())


def test_a_model_is_compared_with_a_file_which_is_read_first(tmp_path):
    model, data = WhiteFinder(), photo_set(tmp_path / "data")
    with pytest.raises(CrispsegError, match="gone"):
        compare(model, tmp_path / "gone.json", data)
    assert model.confs == []
    boxes = [square(score=0.9, segmentation=None, bbox=[10, 10, 20, 20])]
    result = compare(model, write(tmp_path / "found.json", boxes), data)
    assert (result.box.difference, result.mask) == (pytest.approx(49.5, abs=0.01), None)
    assert "Second: The predictions have no masks." in result.notes


def test_only_classes_that_both_know_are_compared(tmp_path):
    both = {1: "cat", 2: "dog"}
    data = write(tmp_path / "data/labels.json", coco([square(), square(1, 2)], categories=both))
    wide, cat, dog = (
        write(tmp_path / f"{index}.json", coco([square(score=1)], categories=known))
        for index, known in enumerate([both, {1: "cat"}, {1: "dog"}])
    )
    result = compare(wide, cat, data)
    assert (result.first.mask.ap, result.mask.first, result.mask.low) == (50, 100, 0)
    assert "not compared: dog" in str(result)
    with pytest.raises(CrispsegError, match="no labeled class in common"):
        compare(cat, dog, data)


def test_unequal_cut_offs_are_pointed_out(finds):
    assert "same conf" in str(compare(finds([1], 0.05), finds([1], 0.6)))
    assert "same conf" not in str(compare(finds([1]), finds([])))


def test_what_cannot_be_compared_is_refused(finds, tmp_path):
    other = evaluate(WhiteFinder(), photo_set(tmp_path / "other"))
    for second, message in [
        (other, "different images"),
        (finds([], kinds=["mask"]), "no measure"),
        (WhiteFinder(), "give the data"),
    ]:
        with pytest.raises(CrispsegError, match=message):
            compare(finds([], kinds=["box"]), second)


def test_masks_wait_on_disk_and_scores_can_still_be_pickled(finds, monkeypatch):
    monkeypatch.setattr(spool, "IN_MEMORY", 1000)
    scores = finds(range(5))
    copy = pickle.loads(pickle.dumps(scores))
    assert copy == scores
    assert copy.record.predicted[4].counts == [square()["segmentation"]["counts"]]
    tracemalloc.start()
    one = np.ones(1)
    kept = spool.Spool(Predicted(one, one, one, [f"{n:100000}"], one) for n in range(100))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2e6
    assert int(kept[42].counts[0]) == 42
