"""What a run records about its images and its threshold, and what resuming checks."""

import shutil

import cv2
import pytest

import crispseg
from crispseg import CrispsegError
from crispseg.datasets import open_writer, read_dataset
from crispseg.evaluation.selection import find_training_images
from crispseg.inference.loading import assemble
from crispseg.inference.runtimes import Runtime
from crispseg.model_folder import get_bundled_training_images, open_folder
from crispseg.training.config import gather_knobs
from crispseg.training.data import Data
from crispseg.training.launch import run
from crispseg.training.starts import read_start
from crispseg.training_images import TrainingImages
from tests.test_stored import FORMAT_1
from tests.training.scenes import CLASSES, write_dataset, write_sample

SETTINGS = {"steps": 1, "batch": 2, "crop": 96, "learning_rate": 1e-5}


def load_uncompiled(directory):
    return assemble(open_folder(directory), Runtime("cpu", "float32", pytorch=True))


@pytest.fixture(scope="module", autouse=True)
def skip_backbone_check():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("crispseg.training.launch.check_compiled_backbone", lambda _: None)
        yield


@pytest.fixture(scope="module")
def valid_only(tmp_path_factory):
    """A dataset whose only split is `valid`, with a fine-tuning run on it."""
    root = tmp_path_factory.mktemp("valid_only")
    with open_writer("labelme", root / "data/valid", CLASSES) as writer:
        for seed in range(10):
            writer.add(write_sample(root / f"data/valid/{seed}.png", seed))
    write_sample(root / "data/valid/unlabeled.png", 10)
    return root / "data", run(
        root / "data", SETTINGS, out=root / "run", init=FORMAT_1, device="cpu"
    )


def test_evaluation_scores_only_what_training_held_out(valid_only):
    data, outcome = valid_only
    assert (outcome.scores.images, outcome.scores.excluded_images) == (2, {"unlabeled": 1})
    scores = crispseg.evaluate(load_uncompiled(outcome.folder), data, split="val")
    assert (scores.images, scores.excluded_images) == (2, {"unlabeled": 1, "training": 8})
    assert scores.mask.ap == pytest.approx(outcome.scores.mask.ap, abs=1)


def test_the_model_and_its_report_share_one_threshold_fitted_on_val(valid_only):
    _, outcome = valid_only
    conf = open_folder(outcome.folder).settings.conf
    assert conf == outcome.scores.mask.best_conf
    assert f"default threshold is {conf:.3f}" in repr(outcome.scores)
    report = (outcome.folder / "report.html").read_text("utf-8")
    assert f"and confidence threshold {conf:.3f}" in report
    assert "data:image" not in report


def test_training_images_are_inherited_through_init_and_resume(valid_only, tmp_path):
    data, outcome = valid_only
    other, output = write_dataset(tmp_path / "data", [20, 21], [*range(10)]), tmp_path / "run"
    run(other, SETTINGS, out=output, init=outcome.folder, device="cpu")
    scores = run(other, {"steps": 2}, out=output, init=outcome.folder, resume=True).scores
    assert (scores.images, scores.excluded_images) == (2, {"training": 8})
    record = open_folder(output).settings.training_images
    samples = [*read_dataset(data).samples, *read_dataset(other).splits["train"]]
    assert len(find_training_images(samples, record)) == 10


def test_crisp_inherits_the_bundled_weights_coco_ids(overfit):
    record = open_folder(overfit("crisp").folder).settings.training_images
    assert record.get_coco_ids() == get_bundled_training_images().get_coco_ids() != set()


def test_resuming_refuses_replaced_pixels_and_another_init(valid_only, tmp_path):
    data, outcome = valid_only
    with pytest.raises(CrispsegError, match="drop --init"):
        run(data, {}, out=outcome.folder, init=outcome.folder, resume=True, device="cpu")
    image = str(shutil.copytree(data, tmp_path / "data") / "valid/3.png")
    cv2.imwrite(image, 255 - cv2.imread(image))
    with pytest.raises(CrispsegError, match="not those of the run"):
        run(tmp_path / "data", {}, out=outcome.folder, resume=True, device="cpu")


def test_validation_excludes_duplicates_of_train_unless_nothing_is_left(tmp_path, two_photos):
    overlapping = write_dataset(tmp_path, [0, 1], [1, 2])
    partly, wholly = (
        Data.of(read_dataset(path)).exclude_seen_images(TrainingImages())
        for path in (overlapping, two_photos)
    )
    assert ([x.path.name for x in partly.val], partly.excluded_images) == (
        ["2.png"],
        {"duplicate": 1},
    )
    assert (len(wholly.val), "too high" in wholly.describe_exclusions()[0]) == (2, True)


def test_a_model_stores_its_bands_and_is_scored_on_them(tmp_path):
    data = write_dataset(tmp_path / "data", [0, 1], [2, 3])
    for file in data.glob("*/*.png"):  # Stored as BGR, so only the selection gives RGB.
        cv2.imwrite(str(file), cv2.imread(str(file))[..., ::-1])
    settings = gather_knobs(None, SETTINGS | {"channels": "3,2,1"})
    outcome = run(data, settings, out=tmp_path / "run", init=FORMAT_1, device="cpu")
    model = load_uncompiled(outcome.folder)
    assert (model.channels, read_start(outcome.folder).image_channels) == ((3, 2, 1),) * 2
    scores = crispseg.evaluate(model, data)
    assert scores.mask.ap == pytest.approx(outcome.scores.mask.ap, abs=1)
    assert scores.mask.ap > crispseg.evaluate(model.with_channels(None), data).mask.ap
    with pytest.raises(CrispsegError, match="the run has image_channels"):
        run(data, {"image_channels": (1, 2, 3)}, out=outcome.folder, resume=True)


def test_stored_settings_of_both_formats_give_their_records(tmp_path):
    assert not open_folder(FORMAT_1).settings.training_images.is_complete
    settings = open_folder(FORMAT_1.with_name("format-2")).settings
    samples = [write_sample(tmp_path / f"{seed}.png", seed) for seed in range(3)]
    assert find_training_images(samples, settings.training_images) == {0, 1}
    assert (settings.training_images.get_coco_ids(), settings.image_channels) == ({790}, (1, 2, 3))


def test_a_format_1_checkpoint_keeps_its_split(valid_only):
    data = Data.of(read_dataset(valid_only[0]), is_format_1_split=True)
    assert len(data.train) + len(data.val) == 11
