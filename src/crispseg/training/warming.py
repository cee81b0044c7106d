"""`crisp`'s first phase: its detector alone learns, from cached features of the frozen network."""

import copy
from collections import deque
from collections.abc import Callable, Iterator
from itertools import count

import numpy as np
import torch
from torch import Tensor, nn

from crispseg.models.networks.crisp import Crisp
from crispseg.training.batches import Batch, Targets
from crispseg.training.folding import fold_while_training
from crispseg.training.learner import make_optimizers, set_learning_rate
from crispseg.training.losses.quality import quality_losses
from crispseg.training.schedule import Schedule

CACHE_BYTES = 2**29
USES = 6
"""The steps that a batch's features serve, on average."""
FIRST = 8
"""The batches that are cached before any is used twice."""


class FeatureCache:
    """The latest batches' features in half precision, up to a number of bytes."""

    def __init__(self, limit: int) -> None:
        self._entries: deque[tuple[list[Tensor], list[Targets], int]] = deque()
        self._limit, self.bytes = limit, 0

    def add(self, maps: list[Tensor], targets: list[Targets]) -> None:
        maps = [level.half() for level in maps]
        size = sum(level.nbytes for level in maps)
        size += sum(t.ignored.nbytes + sum(mask.crop.nbytes for mask in t.masks) for t in targets)
        self._entries.append((maps, targets, size))
        self.bytes += size
        while self.bytes > self._limit and len(self._entries) > 1:
            self.bytes -= self._entries.popleft()[2]

    def draw(self, random: np.random.Generator) -> tuple[list[Tensor], list[Targets]]:
        """Newer entries come more often, or the first would be used many times as much."""
        maps, targets, _ = self._entries[int(len(self._entries) * random.power(3))]
        return [level.float() for level in maps], targets


def warm_up(
    network: Crisp,
    stream: Iterator[Batch],
    schedule: Schedule,
    progress: Callable[[int], float],
    cache_bytes: int = CACHE_BYTES,
) -> Iterator[float]:
    """Yield each step's loss, until `progress`, a function of the steps made, reaches 1."""
    frozen, detector = copy.deepcopy(network).eval(), network.detector
    fold_while_training(frozen)
    optimizers = make_optimizers(network, schedule, "detector.")
    cache, random = FeatureCache(cache_bytes), np.random.default_rng(schedule.seed)
    for step in count():
        if (share := progress(step)) >= 1:
            return
        if step < FIRST or step % USES == 0:
            batch = next(stream)
            with torch.no_grad():
                maps, targets = list(frozen.features(batch.pixels)[0]), batch.targets
            cache.add(maps, targets)
        else:
            maps, targets = cache.draw(random)
        loss = torch.stack(list(quality_losses(detector(maps), targets)[0].values())).sum()
        loss.backward()
        if nn.utils.clip_grad_norm_(detector.parameters(), schedule.clip_norm).isfinite():
            for optimizer in optimizers:
                set_learning_rate(optimizer, schedule.rate(step, share))
                optimizer.step()
        detector.zero_grad()
        yield loss.item()
