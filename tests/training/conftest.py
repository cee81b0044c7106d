from functools import cache

import pytest

from crispseg.training.launch import run
from tests.training.scenes import STILL, TINY, write_dataset


@pytest.fixture(scope="session")
def two_photos(tmp_path_factory):
    """A dataset whose validation photos are its training photos."""
    return write_dataset(tmp_path_factory.mktemp("two"), [0, 1], [0, 1])


@pytest.fixture(scope="session")
def few_photos(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("few"), range(5), range(5, 8))


@pytest.fixture(scope="session")
def overfit(two_photos, tmp_path_factory):
    """Gives an architecture's run on the two photos, which is made once."""

    @cache
    def outcome(arch):
        knobs = TINY | STILL | {"arch": arch, "steps": 60, "validate_every": 60, "average": 0}
        knobs |= {"frozen_stages": 4, "learning_rate": 4e-3, "warmup_steps": 3}
        if "mask" in arch:
            knobs |= {"mask_rois": 3, "rois": 32, "proposals": 50}
        if arch == "maskrcnn-crf":
            knobs |= {"crf_holdout": 0, "transform": 0}
        return run(two_photos, knobs, out=tmp_path_factory.mktemp(arch), device="cpu")

    return outcome
