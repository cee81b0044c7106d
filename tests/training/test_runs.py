"""Whole runs: what they leave behind, and what survives when they are stopped."""

import csv
import errno
import json
import math
import os
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from msgspec import structs
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from crispseg.cli import main
from crispseg.datasets import read_dataset
from crispseg.errors import CrispsegError
from crispseg.model_folder import open_folder
from crispseg.models.networks import read_network
from crispseg.training import crf_fit, launch, trainer
from crispseg.training.data import Data
from crispseg.training.launch import run
from crispseg.training.learner import Learner
from crispseg.training.losses import LOSSES
from crispseg.training.run_folder import RunFolder, read_checkpoint
from crispseg.training.validation import pipeline_of, validate
from tests.training.scenes import TINY, write_dataset

QUICK = TINY | {"arch": "condinst", "backbone": "test_resnet", "pretrained": False}
MOBILENET = {"backbone": "mobilenet", "pretrained": True, "frozen_stages": 3}


def train(data, out, resume=False, init=None, **knobs):
    return run(data, QUICK | knobs, out=out, resume=resume, init=init, device="cpu")


def assert_same_state(first, second):
    states = (read_checkpoint(folder)["learner"] for folder in (first, second))
    torch.testing.assert_close(
        *({k: v.get("state", v) for k, v in state.items()} for state in states), rtol=0, atol=0
    )


def at_step(monkeypatch, number, action):
    step = Learner.step

    def hooked(self, batches, index, rate):
        if index == number:
            action()
        return step(self, batches, index, rate)

    monkeypatch.setattr(Learner, "step", hooked)


@pytest.fixture(scope="module")
def two_epochs(few_photos, tmp_path_factory):
    return train(few_photos, tmp_path_factory.mktemp("run"), epochs=2).folder


def test_a_run_leaves_its_settings_logs_and_report(two_epochs):
    settings = tomllib.loads((two_epochs / "settings.toml").read_text("utf-8"))
    assert (settings["epochs"], settings["channels"], settings["head_depth"]) == (2, 32, 3)
    rows = list(csv.DictReader((two_epochs / "log.csv").read_text().splitlines()))
    assert [(row["step"], row["epoch"]) for row in rows] == [("3", "1"), ("6", "2")]
    events = EventAccumulator(str(two_epochs)).Reload().Scalars("loss/mask")
    assert [x.value for x in events] == pytest.approx([float(row["loss/mask"]) for row in rows])
    assert "Validation AP" in (two_epochs / "report.html").read_text("utf-8")


@pytest.mark.parametrize(
    "knobs",
    [
        {},
        MOBILENET | {"arch": "crisp"},
        {"arch": "maskrcnn", "optimizer": "sgd", "device_batch": 1},
    ],
)
def test_one_epoch_and_a_resumed_one_equal_two(few_photos, two_epochs, tmp_path, knobs):
    whole = train(few_photos, tmp_path / "whole", epochs=2, **knobs).folder if knobs else two_epochs
    train(few_photos, tmp_path / "parts", epochs=1, **knobs)
    run(few_photos, {"epochs": 2}, out=tmp_path / "parts", resume=True, device="cpu")
    assert_same_state(whole, tmp_path / "parts")


def test_ctrl_c_finishes_the_step_and_loses_nothing(few_photos, two_epochs, tmp_path, monkeypatch):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        at_step(patch, 3, lambda: signal.raise_signal(signal.SIGINT))
        train(few_photos, tmp_path, epochs=2)
    assert read_checkpoint(tmp_path)["step"] == 4
    train(few_photos, tmp_path, resume=True, workers=1)
    assert_same_state(two_epochs, tmp_path)


def test_a_full_disk_keeps_the_last_checkpoint(few_photos, two_epochs, tmp_path, monkeypatch):
    def half_written(path, content):
        with path.open("wb") as file:
            file.write(content[: len(content) // 2])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(CrispsegError, match="No space left"):
        at_step(patch, 4, lambda: patch.setattr(Path, "write_bytes", half_written))
        train(few_photos, tmp_path, epochs=2)
    assert read_checkpoint(tmp_path)["step"] == 3
    read_network(open_folder(tmp_path))
    (left_by_a_kill := tmp_path / ".crispseg-scratch-0.pt").touch()
    train(few_photos, tmp_path, resume=True)
    assert_same_state(two_epochs, tmp_path)
    assert not left_by_a_kill.exists()


def test_a_loss_that_is_not_finite_names_its_photos(few_photos, tmp_path, monkeypatch):
    broken = {"mask": torch.tensor(math.nan)}
    at_step(monkeypatch, 4, lambda: monkeypatch.setitem(LOSSES, "condinst", lambda *_: broken))
    with pytest.raises(CrispsegError, match=r"not finite at step 5, on .*\d\.png"):
        train(few_photos, tmp_path, epochs=2)
    assert read_checkpoint(tmp_path)["step"] == 3


def test_the_best_weights_survive_a_worse_epoch(few_photos, tmp_path, monkeypatch):
    def scoring(ap):
        def fixed(*arguments, **options):
            scores = validate(*arguments, **options)
            vars(scores.mask)["ap"] = ap
            return scores

        monkeypatch.setattr(trainer, "validate", fixed)

    scoring(50)
    train(few_photos, tmp_path, epochs=1)
    best = read_checkpoint(tmp_path)["learner"]["average"]
    scoring(40)
    train(few_photos, tmp_path, resume=True, epochs=2)
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), dict(best))
    assert read_checkpoint(tmp_path)["step"] == 6


def test_validation_stops_at_its_deadline(overfit, few_photos):
    folder, photos = open_folder(overfit("crisp").folder), read_dataset(few_photos).samples
    pipeline = pipeline_of(read_network(folder), folder.settings)
    assert [validate(pipeline, photos, "val", seconds=x).images for x in (0, 999)] == [1, 8]


def test_crisp_trains_on_another_backbone_and_with_no_judge(few_photos, tmp_path, monkeypatch):
    checked_backbones = []
    monkeypatch.setattr(launch, "check_compiled_backbone", checked_backbones.append)
    knobs = {"arch": "crisp", "judge": False}
    train(few_photos, tmp_path, steps=1, **knobs)
    network = read_network(open_folder(tmp_path))
    assert (network.options.backbone, network.judge.classes.weight.any()) == ("test_resnet", False)
    assert checked_backbones == ["test_resnet"]


def test_no_run_overwrites_another_or_a_users_files(few_photos, two_epochs, tmp_path, monkeypatch):
    with pytest.raises(CrispsegError, match="holds an earlier run"):
        train(few_photos, two_epochs, epochs=1)
    with pytest.raises(CrispsegError, match="not an empty folder"):
        train(few_photos, few_photos, epochs=1)
    busy = RunFolder(tmp_path / "busy", resume=False)
    with pytest.raises(CrispsegError, match="another run is training"):
        train(few_photos, busy.path, epochs=1)
    monkeypatch.chdir(tmp_path)
    folders = [train(few_photos, None, steps=1).folder for _ in range(2)]
    assert folders == [Path("runs/train"), Path("runs/train-2")]
    assert train(few_photos, None, resume=True, steps=2).folder == folders[1]


def test_resuming_refuses_other_settings_and_other_photos(two_epochs, few_photos, two_photos):
    with pytest.raises(CrispsegError, match="the run has seed = 0"):
        train(few_photos, two_epochs, resume=True, seed=1)
    with pytest.raises(CrispsegError, match="not those of the run"):
        train(two_photos, two_epochs, resume=True)
    with pytest.raises(CrispsegError, match="no run to resume"):
        train(two_photos, two_photos, resume=True)


def test_a_run_starts_from_an_earlier_models_weights_and_settings(few_photos, two_epochs, tmp_path):
    knobs = {"steps": 1, "learning_rate": 1e-9, "mixed_precision": "bfloat16", "short_side": 64}
    run(few_photos, knobs, out=tmp_path, init=two_epochs, device="cpu")
    before, after = (read_network(open_folder(folder)) for folder in (two_epochs, tmp_path))
    assert (after.options.channels, after.options.long_side) == (32, 109)
    torch.testing.assert_close(after.fcos.state_dict(), before.fcos.state_dict())


def test_the_crf_is_fitted_on_photos_that_were_not_trained_on(
    overfit, few_photos, tmp_path, monkeypatch
):
    initial_model = overfit("maskrcnn-crf").folder
    trained_on, fitted_on, step = set(), set(), Learner.step

    def noting(self, batches, *rest):
        trained_on.update(name for batch in batches for name in batch.names)
        return step(self, batches, *rest)

    def tiles(pipeline, sample, random, real=crf_fit.outline_tiles):
        fitted_on.add(str(sample.path))
        return real(pipeline, sample, random)

    monkeypatch.setattr(Learner, "step", noting)
    monkeypatch.setattr(crf_fit, "outline_tiles", tiles)
    monkeypatch.setattr(crf_fit, "STEPS", 3)
    # The fit needs detections in the held-out image, so the run starts from trained weights.
    knobs = {"steps": 2, "batch": 2, "learning_rate": 1e-5, "crf_holdout": 0.2, "transform": 0}
    run(few_photos, knobs, out=tmp_path, init=initial_model, device="cpu")
    assert (len(trained_on), len(fitted_on), trained_on & fitted_on) == (4, 1, set())
    assert all(Path(name).parent.name == "train" for name in fitted_on)
    assert open_folder(tmp_path).settings.options.crf_omega not in (0, 0.002)


def test_labels_that_cannot_train_masks_are_refused(tmp_path):
    def boxes_alone(sample):
        sample.objects = [structs.replace(found, shape=None) for found in sample.objects]

    with pytest.raises(CrispsegError, match="crispseg refine"):
        train(write_dataset(tmp_path / "boxes", [0], [1], boxes_alone), tmp_path / "a", epochs=1)
    data = write_dataset(tmp_path / "broken", [0, 1], [2])
    (data / "train/1.png").write_bytes(b"")
    with pytest.raises(CrispsegError, match=r"1\.png"):
        train(data, tmp_path / "a", epochs=1)
    assert not (tmp_path / "a").exists()


def test_the_command_takes_any_knob_and_a_file(few_photos, tmp_path, capsys):
    lines = (f"{name} = {json.dumps(value)}" for name, value in QUICK.items())
    (file := tmp_path / "a.toml").write_text("\n".join(lines))
    arguments = ["train", few_photos, "--config", file, "--steps", 1, "--out", tmp_path / "run"]
    with pytest.raises(SystemExit) as stop:
        main([*map(str, arguments), "--mask-channels", "3", "--semantic-loss", "true"])
    assert (stop.value.code, "Saved the model" in capsys.readouterr().out) == (0, True)
    options = open_folder(tmp_path / "run").settings.options
    assert (options.mask_channels, options.semantic_loss, options.channels) == (3, True, 32)


WORKER = """
import sys, torch
from pathlib import Path
from crispseg.training import launch, trainer

data, out, init = map(Path, sys.argv[1:])
finish = trainer.Trainer.run

def keeping_weights(self):
    scores = finish(self)
    torch.save(self.learner.state_dict(), out.parent / f"{torch.distributed.get_rank()}.pt")
    return scores

trainer.Trainer.run = keeping_weights
knobs = {"steps": 3, "crop": 96, "batch": 4, "device_batch": 1, "learning_rate": 1e-4}
launch.run(data, knobs, out=out, init=init, device="cpu")
"""


def test_two_processes_keep_equal_weights_and_score_as_one(overfit, few_photos, tmp_path):
    overfitted = overfit("condinst")
    (script := tmp_path / "worker.py").write_text(WORKER)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=localhost:0", "--local-addr=localhost"]
    arguments = [script, few_photos, tmp_path / "run", overfitted.folder]
    subprocess.run([*torchrun, *local, *arguments], check=True, timeout=240)

    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    for part in ("network", "average"):
        torch.testing.assert_close(first[part], second[part], rtol=0, atol=0)
    start = load_file(overfitted.folder / "model.safetensors")
    assert (first["network"]["fcos.box.weight"] != start["fcos.box.weight"]).any()

    folder = open_folder(tmp_path / "run")
    val = Data.of(read_dataset(few_photos)).val
    alone = validate(pipeline_of(read_network(folder), folder.settings), val, "val")
    logged = max(row.get("ap/mask", 0) for row in read_checkpoint(folder.path)["rows"])
    assert logged == alone.mask.ap > 0
