"""What `crisp` learns before the training loop. It is short, so it has no checkpoints."""

from collections.abc import Iterator

import torch
from msgspec import structs

from crispseg.inference.pipelines import crisp
from crispseg.model_folder import Trained
from crispseg.models.networks.crisp import Crisp
from crispseg.training.batches import Order, batches
from crispseg.training.data import Data
from crispseg.training.examples import Examples
from crispseg.training.judging import fit_judge
from crispseg.training.pacing import Pacing
from crispseg.training.schedule import Schedule
from crispseg.training.validation import graphs_of
from crispseg.training.warming import warm_up

CACHED_SHARE, JUDGE_SHARE = 0.15, 0.08
"""The most of a timed run that each may take."""


def open_run(
    network: Crisp,
    settings: Trained,
    schedule: Schedule,
    data: Data,
    examples: Examples,
    pacing: Pacing,
) -> Iterator[str]:
    """Start the detector, and fit the judge to its mistakes. Yields what it is doing."""
    device: torch.device = network.judge.classes.weight.device
    if steps := network.options.cached_steps:
        began, allowed = pacing.seconds, CACHED_SHARE * pacing.budget

        def progress(step: int) -> float:
            return max(step / steps, (pacing.seconds - began) / allowed)

        # Another seed, or the steps that follow would repeat these views.
        order = Order(len(data.train), structs.replace(schedule, seed=schedule.seed ^ 2**31), 0, 1)
        for loss in warm_up(network, batches(examples, order, 0, 0, device), schedule, progress):
            yield f"detector, loss {loss:.3f}"
    if network.options.judge:
        yield "judge"
        pipeline = crisp.Crisp(settings, graphs_of(network))
        photos = data.some_training_photos(len(data.train))
        seconds = JUDGE_SHARE * pacing.budget
        fit_judge(network.judge, pipeline, photos, examples.blurs, schedule.seed, seconds)
