import numpy as np
import pytest

from crispseg.errors import CrispsegError
from crispseg.evaluation import Predictions, bootstrap, evaluate, score
from crispseg.evaluation.bootstrap import draw_weights, resampled_ap
from tests.evaluation.scenes import coco, generated, square, write


def plain_ap(scores, counts):
    """Really draw the images, and score them again."""
    record, drawn = scores.record, np.repeat(np.arange(scores.images), counts)
    made = Predictions(record.classes, [record.predicted[index] for index in drawn])
    again = score(made, record.classes, [record.samples[index] for index in drawn], "val")
    return [measure.ap for measure in again.measures.values()]


@pytest.mark.parametrize(("classes", "cells"), [(1, 2**23), (3, 1000), (80, 2**23)])
def test_weights_give_what_scoring_the_drawn_images_gives(tmp_path, monkeypatch, classes, cells):
    monkeypatch.setattr(bootstrap, "MAX_CELLS", cells)
    scores = evaluate(*generated(tmp_path, classes))
    outcomes = scores.record.outcomes
    assert (
        ~outcomes["mask"].true_positives & ~outcomes["mask"].false_positives
    ).any()  # Crowds are in play.
    weights = draw_weights(scores.images, 300, seed=1)
    assert (weights.sum(axis=0) == scores.images).all()
    weights[:, 0] = 1
    fast = np.array([resampled_ap(outcomes[kind], weights) for kind in scores.measures])
    for column in 0, 1, 2, 150, 299:
        assert fast[:, column] == pytest.approx(plain_ap(scores, weights[:, column]), abs=1e-8)


def test_an_interval_is_seeded_and_as_wide_as_theory_says(tmp_path):
    # Half of 100 objects are found, so AP is a binomial share: 50 ± 9.8.
    names = {id: f"{id}.png" for id in range(100)}
    labels = write(tmp_path / "data/labels.json", coco([square(id) for id in names], names))
    found = write(tmp_path / "found.json", [square(id, score=0.5) for id in range(50)])
    scores = evaluate(found, labels)
    assert scores.interval() == pytest.approx((40.7, 60.3), abs=1.2)
    assert scores.interval("box", resamples=50) == scores.interval("box", resamples=50)
    assert scores.interval("box", resamples=50) != scores.interval("box", resamples=50, seed=1)


def test_rare_classes_do_not_lift_the_interval_off_the_ap(tmp_path):
    # Each class has a mistake above its hit, in another photo, which a third of resamples lack.
    names = {id: f"{id}.png" for id in range(200)}
    ids = range(0, 200, 2)
    truth = coco([square(id, id) for id in ids], names, {id: str(id) for id in ids})
    found = [square(id + n, id, score=0.5 + n / 10) for id in ids for n in (0, 1)]
    scores = evaluate(write(tmp_path / "found.json", found), write(tmp_path / "d/l.json", truth))
    low, high = scores.interval(resamples=100)
    assert low < scores.mask.ap == 50 < high


def test_resamples_with_no_object_are_left_out(tmp_path):
    labels = write(tmp_path / "data/labels.json", coco([square()], {1: "a.png", 2: "b.png"}))
    scores = evaluate(write(tmp_path / "found.json", [square(score=1)]), labels, kinds=["mask"])
    assert scores.interval() == (100, 100)
    for options in {"kind": "box"}, {"resamples": 0}, {"seed": -1}:
        with pytest.raises(CrispsegError, match=r"choose from: mask|whole number"):
            scores.interval(**options)
