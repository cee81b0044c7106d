"""The processes that `torchrun` starts on one job. A process alone imports no PyTorch."""

import atexit
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

from crispseg.errors import CrispsegError

Item = TypeVar("Item")

PROCESS_GROUP_TIMEOUT = timedelta(days=21)
"""In effect none: processes wait while another predicts a long video or runs a phase alone."""


@dataclass(frozen=True)
class Processes:
    """This process's place. Every process must make the same calls, in the same order."""

    rank: int = 0
    count: int = 1

    @property
    def leads(self) -> bool:
        """Whether this is the one that merges and reports the results."""
        return self.rank == 0

    def share(self, items: Sequence[Item]) -> Sequence[Item]:
        return items[self.rank :: self.count]

    def gather(self, value: Item) -> list[Item]:
        """Wait for the others, and return everyone's value in order of rank."""
        if self.count == 1:
            return [value]
        from torch import distributed

        values: list[Any] = [None] * self.count
        try:
            distributed.all_gather_object(values, value)
        except RuntimeError as error:
            raise CrispsegError("another process of this job has stopped; see why there") from error
        return values

    def by_leader(self, step: Callable[[], Item]) -> Item:
        """Run `step` in the leader alone, and give everyone its result or its refusal."""
        outcome: Any = None
        try:
            outcome = step() if self.leads else None
        except CrispsegError as error:
            outcome = error
        if isinstance(outcome := self.gather(outcome)[0], CrispsegError):
            raise outcome
        return outcome


ALONE = Processes()


@cache
def join_processes() -> Processes:
    """Join the process group if `torchrun` started this process, and select its rank's GPU."""
    # Clusters set WORLD_SIZE for programs that are no part of a group, so it is not enough.
    if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ["WORLD_SIZE"] == "1":
        return ALONE
    import torch
    from torch import distributed

    distributed.init_process_group("gloo", timeout=PROCESS_GROUP_TIMEOUT)
    atexit.register(distributed.destroy_process_group)
    if gpus := torch.cuda.device_count():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
    return Processes(distributed.get_rank(), distributed.get_world_size())
