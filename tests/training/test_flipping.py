import pytest

from crispseg.datasets import read_dataset
from crispseg.options import Options
from crispseg.training import launch
from crispseg.training.config import Config
from crispseg.training.data import Data
from crispseg.training.examples import Examples
from crispseg.training.flipping import get_flipped_labels
from crispseg.training.schedule import Schedule
from tests.training.scenes import STILL, write_sample


@pytest.mark.parametrize(
    ("classes", "expected"),
    [
        (["left_door", "hood", "right_door"], [2, 1, 0]),
        (["Front Left Light", "front-right-light", "doorLeft", "doorRight"], [1, 0, 3, 2]),
        (["leftlung", "rightlung", "kidney_L", "kidney_R"], [1, 0, 3, 2]),
        (["Niere links", "Niere rechts", "左手", "右手"], [1, 0, 3, 2]),
        (["left_door", "right_mirror", "hood"], [None, None, 2]),
        (["copyright", "cleft", "L", "R", "vitamin_l"], [0, 1, 2, 3, 4]),
    ],
)
def test_classes_that_name_a_side_are_paired(classes, expected):
    assert get_flipped_labels(classes) == expected


def test_a_flip_swaps_the_labels_of_a_pair(tmp_path):
    sample = write_sample(tmp_path / "a.png", 0)
    sample.objects.sort(key=lambda annotation: annotation.box[0])
    sample.objects[0].label, sample.objects[1].label = 0, 1
    schedule = Schedule(**STILL | {"flip": True})
    dataset = Examples([sample], Options(short_side=96), schedule, 0, flipped_labels=[1, 0])
    examples = [dataset[0, seed] for seed in range(8)]
    assert len({x.pixels.tobytes() for x in examples}) == 2
    assert {x.labels[x.boxes[:, 0].argmin()] for x in examples} == {0}


@pytest.mark.parametrize("preset", ["small", "paper"])
def test_flipping_is_off_for_a_side_without_its_opposite(few_photos, preset):
    dataset = read_dataset(few_photos)
    vars(dataset)["classes"] = ("left_door", "hood")
    defaults = launch._fallbacks(
        Config.of({"preset": preset}), Data.of(dataset), None, False, False
    )
    assert defaults["flip"] is False
