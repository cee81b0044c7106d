import subprocess
import sys

import pytest

from crispseg import evaluation, read_dataset
from crispseg.errors import CrispsegError
from crispseg.evaluation import Predicted, Predictions, evaluate
from tests.evaluation.scenes import WhiteFinder, coco, photo_set, square, write

TWO = {1: "a.png", 2: "b.png"}
BOX_ONLY = {"segmentation": [], "bbox": [50, 10, 20, 20]}


@pytest.fixture
def score(tmp_path):
    def run(predictions, truth, **options):
        labels = write(tmp_path / "data/val/labels.json", truth)
        return evaluate(write(tmp_path / "predictions.json", predictions), labels, **options)

    return run


def aps(scores):
    return [measure and measure.ap for measure in (scores.box, scores.mask, scores.boundary)]


def test_truth_scores_100_against_itself_with_id_0_string_ids_and_no_area(score):
    polygon = {"segmentation": [[2.6, 2.6, 7.6, 2.6, 7.6, 7.6, 2.6, 7.6]]}
    objects = [square("img-a", 0), square("img-a", 0) | polygon]
    truth = coco(objects, {"img-a": "a.png"}, {0: "cat"})
    assert aps(score(truth, truth)) == [100, 100, 100]
    assert aps(score([entry | {"score": 1} for entry in objects], truth)) == [100, 100, 100]


def test_predictions_inside_a_crowd_are_ignored(score):
    truth = coco([square(), square(x=40, side=40, iscrowd=1)])
    inside = [square(x=x, side=5, score=0.9) for x in (45, 55)]
    scores = score([*inside, square(score=0.5)], truth)
    assert (aps(scores), scores.objects) == ([100, 100, 100], 1)


def test_the_cap_follows_the_data_and_is_printed(score):
    objects = [square(x=5 * (n % 15), y=5 * (n // 15), side=4) for n in range(150)]
    scores = score([entry | {"score": 0.9} for entry in objects], coco(objects))
    assert aps(scores) == [100, 100, 100]
    assert "at most 200 predictions" in str(scores)


def test_a_mistake_in_an_image_with_no_objects_counts(score):
    assert (
        aps(score([square(2, score=0.9), square(1, score=0.5)], coco([square()], TWO))) == [50] * 3
    )


def test_no_predictions_score_0(score):
    assert aps(score([], coco([square()]))) == [0, 0, 0]


def test_an_empty_mask_is_a_mistake(score):
    assert aps(score([square(side=0, score=0.9), square(score=0.5)], coco([square()]))) == [50] * 3


def test_conf_applies_to_a_file_only_when_given(score):
    files = [square(score=0.01)], coco([square()])
    assert (score(*files).mask.ap, score(*files, conf=0.05).mask.ap) == (100, 0)


def test_a_whole_file_is_matched_by_names_not_ids(score):
    truth = coco(
        [square(1, 1), square(2, 2, x=40)], {1: "x/é.png", 2: "y/é.png"}, {1: "cat", 2: "dog"}
    )
    names = {1: "C:\\photos\\y\\e\u0301.png", 2: "x/é.png", 3: "other.png"}
    found = [square(2, 2, score=0.9), square(1, 1, x=40, score=0.9), square(3, 1, score=1)]
    scores = score(coco(found, names, {1: "dog", 2: "cat"}), truth)
    assert scores.mask.per_class == {"cat": 100, "dog": 100}
    assert "Other predicted images, not scored: 1" in str(scores)


def test_only_shared_classes_are_scored_and_the_rest_named(score):
    truth = coco([square(1, 1), square(1, 2, x=40)], categories={1: "tvmonitor", 2: "gnu"})
    found = [square(1, 1, score=0.5), square(1, 2, score=0.9)]
    scores = score(coco(found, categories={1: "tv", 2: "kite"}), truth)
    assert (scores.mask.ap, scores.mask.per_class) == (100, {"tvmonitor": 100})
    assert "gnu" in scores.notes[0]
    assert "data lacks, not scored: 1" in scores.notes[1]


def test_a_coco_model_on_lvis_is_not_blamed_where_nobody_looked(score):
    truth = coco([square(1, 7)], TWO, {7: "car_(automobile)", 8: "acorn"}, neg_category_ids=[])
    found = coco([square(2, score=0.9), square(1, score=0.5)], TWO, {1: "car"})
    scores = score(found, truth)
    assert (scores.rules, scores.max_detections, scores.mask.ap) == ("LVIS", 300, 100)
    truth["images"][1]["neg_category_ids"] = [7]
    assert score(found, truth).mask.ap == 50


def test_boxes_alone_count_only_in_box_ap(score):
    both, box = coco([square(), square() | BOX_ONLY]), square(score=0.9) | BOX_ONLY
    assert aps(score([square(score=0.5)], both)) == [pytest.approx(50.5, abs=0.01), 100, 100]
    assert aps(score([square(x=50, score=0.9), square(score=0.5)], both)) == [100, 100, 100]
    assert aps(score([box], coco([square(x=50)]))) == [100, None, None]
    assert aps(score([square(x=50, score=1)], coco([box]))) == [100, None, None]


def rle(size, counts):
    return [square(score=1, segmentation={"size": size, "counts": counts})]


@pytest.mark.parametrize(
    ("predictions", "message"),
    [
        ([square(9, score=1)], "image 9"),
        ([square(1, 0, score=1)], "category 0"),
        ([square(score=1), square()], "no `score`"),
        ([square(score="nan")], "finite"),
        ([square(score=1, bbox=[1, 2])], "bbox"),
        ([square(score=1, segmentation=None)], "neither"),
        (rle([30, 40], [1200]), "40×30 pixels"),
        (rle([60, 80], [1200]), "sum"),
        (rle([60, 80], "123"), r"a\.png: .*sum"),
        (coco([], {1: "b.png"}), "does not list 1 of the 1 photos"),
        (coco([], {1: "train/a.png"}), "does not list"),
        (coco([], {1: "x/a.png", 2: "y/a.png"}), "cannot tell"),
        (coco([], width=40), "40×60 pixels"),
        (coco([], categories={1: "dog\n"}), r"\(dog\\n\) share no name .*\(cat\)"),
        ({"annotations": []}, "images"),
        ("text", r"predictions\.json"),
    ],
)
def test_predictions_for_other_data_are_refused(score, predictions, message):
    with pytest.raises(CrispsegError, match=message):
        score(predictions, coco([square()]))


def test_nothing_to_score_is_an_error(score):
    with pytest.raises(CrispsegError, match="no labelled objects"):
        score([], coco([square(iscrowd=1)]))


def test_a_model_is_run_at_0_05_and_matched_by_name(tmp_path):
    model = WhiteFinder()
    assert aps(evaluate(model, photo_set(tmp_path))) == [100, 100, 100]
    assert model.confs == [0.05, 0.05]


def test_a_missing_photo_stops_the_run_before_it_starts(tmp_path):
    model = WhiteFinder()
    (photo_set(tmp_path) / "b.png").unlink()
    with pytest.raises(CrispsegError, match=r"b\.png"):
        evaluate(model, tmp_path)
    assert model.confs == []


def test_val_is_scored_unless_another_split_is_named(tmp_path):
    photo_set(tmp_path / "train"), photo_set(tmp_path / "valid")
    chosen = [evaluate(WhiteFinder(), tmp_path, split=s).split for s in (None, "train", "valid")]
    assert chosen == ["val", "train", "val"]
    with pytest.raises(CrispsegError, match="choose from train, val"):
        evaluate(WhiteFinder(), tmp_path, split="test")


@pytest.mark.parametrize(
    ("hits", "mistakes", "best"),
    [
        ([0.9, 0.6], [0.7, 0.2], (0.4, 80)),
        ([0.9, 0.3], [0.3, 0.3, 0.3], (0.6, 200 / 3)),  # No threshold parts equal scores.
        ([0.9, 0.85], [], (0.45, 100)),
        ([0.01], [], (0.01, 200 / 3)),
        ([], [0.5], (None, None)),
        ([], [], (None, None)),
    ],
)
def test_the_best_threshold_pools_classes_and_lies_between_scores(score, hits, mistakes, best):
    truth = coco([square(1, 1), square(1, 2)], categories={1: "cat", 2: "dog", 3: "gnu"})
    found = [square(1, category, score=p) for category, p in enumerate(hits, 1)]
    mask = score(found + [square(1, 3, score=p) for p in mistakes], truth).mask
    assert (mask.best_conf, mask.best_f1) == pytest.approx(best)


def test_gathered_predictions_are_scored_in_the_order_given(tmp_path):
    data, model = read_dataset(photo_set(tmp_path)), WhiteFinder()
    samples = list(data.validation)
    found = [Predicted.from_instances(model.predict(s.pixels(), 0)) for s in samples[::-1]]
    made = Predictions(model.classes, found)
    assert aps(evaluation.score(made, data.classes, samples[::-1], "val")) == [100] * 3
    assert aps(evaluation.score(made, data.classes, samples, "val", ["mask"])) == [None, 0, None]


def test_the_table(score):
    assert str(score([square(x=12, score=0.5)], coco([square()]))).splitlines()[:4] == [
        "            AP   AP50   AP75  small  medium  large",
        "box       70.0  100.0  100.0   70.0       -      -",
        "mask      70.0  100.0  100.0   70.0       -      -",
        "boundary   0.0    0.0    0.0    0.0       -      -",
    ]


def test_torch_is_never_imported():
    code = "import sys, crispseg.evaluation; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
