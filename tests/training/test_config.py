import re
import tomllib
from pathlib import Path

import pytest

from crispseg.errors import CrispsegError
from crispseg.options import ARCHITECTURES
from crispseg.training.config import Config, gather_knobs
from crispseg.training.pacing import Pacing
from crispseg.training.schedule import Schedule

RECIPES = sorted(Path(__file__).parents[2].glob("recipes/papers/*.toml"))


@pytest.mark.parametrize("arch", ARCHITECTURES)
@pytest.mark.parametrize("preset", ["small", "paper"])
def test_saved_settings_read_back_the_same(arch, preset):
    config = Config.of({"arch": arch, "preset": preset, "epochs": 3})
    assert Config.of(tomllib.loads(config.to_toml())) == config


def test_a_command_lines_text_becomes_values():
    typed = {"dilations": "1, 2", "two_sided": "False", "stages": "2", "learning_rate": ".01"}
    config = Config.of({"arch": "refinemask", "scales": "1", "weight_decay": "1e-4"} | typed)
    assert (config.options.dilations, config.options.two_sided) == ((1, 2), False)
    assert (config.options.stages, config.schedule.scales) == (2, (1,))
    assert (config.schedule.learning_rate, config.schedule.weight_decay) == (0.01, 1e-4)


def test_arguments_overrule_a_file_that_windows_saved(tmp_path):
    (file := tmp_path / "a.toml").write_bytes(b"\xef\xbb\xbfminutes = 3\r\nmax-objects = 5\r\n")
    assert gather_knobs(file, {"epochs": 2, "seed": None}) == {"epochs": 2, "max_objects": 5}


@pytest.mark.parametrize(
    ("knobs", "message"),
    [
        ({"arch": "yolo"}, "choose from"),
        ({"batchs": 2}, "did you mean batch?"),
        ({"arch": "condinst", "stages": 2}, "a setting of refinemask, not of condinst"),
        ({"arch": "condinst", "coordinates": "polar"}, "choose from relative, absolute, none"),
        ({"batch": 0}, "batch cannot be 0"),
        ({"minutes": float("nan")}, "minutes cannot be"),
        ({"minutes": 1, "epochs": 1}, "give one of"),
        ({"minutes": 0}, "give one of"),
    ],
)
def test_a_wrong_setting_is_explained(knobs, message):
    with pytest.raises(CrispsegError, match=re.escape(message)):
        Config.of(knobs)


@pytest.mark.parametrize(("text", "message"), [("[train]\nbatch=2", "flat"), ("a: 1", "not TOML")])
def test_a_wrong_file_is_explained(tmp_path, text, message):
    (file := tmp_path / "a.toml").write_text(text)
    with pytest.raises(CrispsegError, match=message):
        gather_knobs(file, {})


def rates(recipe, steps_an_epoch, steps):
    schedule = Config.of(gather_knobs(next(r for r in RECIPES if r.stem == recipe), {})).schedule
    pacing = Pacing(schedule, steps_an_epoch, 0)
    return [schedule.rate(step, pacing.progress(step, 0)) for step in steps]


def test_the_recipes_have_the_papers_schedules():
    assert all(Config.of(gather_knobs(file, {})).options.channels == 256 for file in RECIPES)
    steps = (500, 7999, 8000, 10999, 11000)
    assert rates("refinemask-1x", 1000, steps) == pytest.approx([2e-2, 2e-2, 2e-3, 2e-3, 2e-4])
    steps = (59_999, 60_000, 80_000)
    assert rates("condinst-1x", 1, steps) == pytest.approx([1e-2, 1e-3, 1e-4])
    steps = (209_999, 210_000, 249_999, 250_000)
    assert rates("condinst-3x", 1, steps) == pytest.approx([1e-2, 1e-3, 1e-3, 1e-4])


def test_a_timed_run_keeps_time_for_its_end_and_scores_what_it_can_afford(monkeypatch):
    monkeypatch.setattr("time.monotonic", lambda: 45.0)
    pacing = Pacing(Schedule(minutes=1), 10, started=0)
    pacing.validated(photos=10, seconds=5)
    assert (pacing.progress(7, reserve=10), pacing.progress(7, reserve=15)) == (0.9, 1)
    assert (pacing.affordable(5000, 0.1), pacing.affordable(3, 0.1)) == (12, 3)
