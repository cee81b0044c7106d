import pytest

from crispseg.evaluation import evaluate
from crispseg.evaluation.confusion import BACKGROUND, count_confusions
from tests.evaluation.scenes import coco, square, write

CAT, DOG = 0, 1


@pytest.mark.parametrize("kind", ["box", "mask"])
def test_each_object_and_prediction_is_counted_once(tmp_path, kind):
    truth = [square(1, 1), square(1, 1, x=40), square(1, 2, y=35), square(1, 2, 50, 35, iscrowd=1)]
    truth += [square(2, 1), square(2, 2, x=40)]
    found = [
        square(1, 2, score=0.95),  # A dog on a cat that is also found is spurious, not a mix-up.
        square(1, 1, score=0.9),
        square(1, 2, x=40, score=0.8),  # The other cat is taken for a dog, twice.
        square(1, 2, x=41, score=0.8),
        square(1, 2, 50, 35, score=0.8),  # In the crowd.
        square(2, 1, score=0.7),
        square(2, 2, x=40, score=0.7),
        square(1, 1, y=35, score=0.1),  # Under the best threshold.
    ]
    labels = coco(truth, {1: "a.png", 2: "b.png"}, {1: "cat", 2: "dog"})
    scores = evaluate(write(tmp_path / "found.json", found), write(tmp_path / "d/l.json", labels))
    assert count_confusions(scores, kind) == {
        (CAT, CAT): 2,
        (DOG, DOG): 1,
        (CAT, DOG): 1,
        (BACKGROUND, DOG): 2,
        (DOG, BACKGROUND): 1,
    }
