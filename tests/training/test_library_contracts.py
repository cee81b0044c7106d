"""Mixed precision, loader workers and process groups, used as their libraries require."""

import copy
import math
import sys
from datetime import timedelta
from functools import partial
from types import ModuleType

import pytest
import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader

from crispseg.datasets import read_dataset
from crispseg.models.networks import make_network
from crispseg.options import CondInstOptions
from crispseg.training import batches, launch
from crispseg.training.examples import Examples
from crispseg.training.learner import Learner
from crispseg.training.losses import LOSSES
from crispseg.training.schedule import Schedule


@pytest.mark.parametrize("optimizer_index", [0, 1])
def test_a_float16_overflow_skips_every_optimizer(monkeypatch, optimizer_index):
    network = make_network(CondInstOptions(backbone="test_resnet", channels=32), 2)
    schedule = Schedule(mixed_precision="float16")
    learner = Learner(network, schedule, Accelerator(cpu=True), torch.device("cpu"))
    weights = [optimizer.param_groups[0]["params"][0] for optimizer in learner._optimizers]
    weights[optimizer_index].register_hook(lambda gradient: gradient * math.nan)
    monkeypatch.setitem(LOSSES, "condinst", lambda *_: {"sum": sum(x.sum() for x in weights)})
    expected, scale = copy.deepcopy(network.state_dict()), learner._scaler.get_scale()
    learner.step([None], 0, 0.1)
    torch.testing.assert_close(network.state_dict(), expected, rtol=0, atol=0)
    assert learner._scaler.get_scale() < scale


def test_the_ema_decay_warms_up_to_its_setting(monkeypatch):
    network = make_network(CondInstOptions(backbone="test_resnet", channels=32), 2)
    schedule = Schedule(average=0.5, optimizer="sgd")
    learner = Learner(network, schedule, Accelerator(cpu=True), torch.device("cpu"))
    name, weight = [x for x in network.named_parameters() if x[1].requires_grad][-1]
    monkeypatch.setitem(LOSSES, "condinst", lambda *_: {"sum": weight.sum()})
    expected = weight.detach().clone()
    for step in range(12):
        learner.step([None], step, 0.1)
        expected.lerp_(weight.detach(), 1 - min(0.5, step / (step + 9)))
        assert torch.equal(learner.ema_model.get_parameter(name), expected)
    assert not torch.equal(weight, expected)


def test_loader_workers_do_not_run_the_users_script(two_photos, tmp_path, monkeypatch):
    (script := tmp_path / "script.py").write_text("raise SystemExit('the script ran again')")
    main_module = ModuleType("__main__")
    main_module.__file__ = str(script)
    monkeypatch.setitem(sys.modules, "__main__", main_module)
    monkeypatch.setattr(batches, "DataLoader", partial(DataLoader, multiprocessing_context="spawn"))
    examples = Examples(read_dataset(two_photos).samples, CondInstOptions(), Schedule(), 0)
    order = batches.Order(4, Schedule(), 0, 1)
    assert len(next(batches.batches(examples, order, 0, 1, torch.device("cpu"))).names) == 4
    assert sys.modules["__main__"] is main_module


def test_the_process_group_outlasts_the_first_ranks_phases():
    accelerator, _ = launch._processes("cpu")
    assert accelerator.init_handler.to_kwargs()["timeout"] > timedelta(days=7)
