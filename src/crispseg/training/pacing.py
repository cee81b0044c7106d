"""How far along a run is, and when it should validate, whether it is counted in steps or time."""

import math
import time
from collections import deque
from statistics import fmean

from crispseg.training.schedule import Schedule

VALIDATION_SHARE = 0.1
"""Of a timed run, the most that one validation may take. A larger split is scored in part."""
REPORT_SECONDS = 4
MOST_VALIDATIONS = 8
STEPS_PER_VALIDATION = 16
"""A timed run trains for at least this many times as long as a validation takes, between two."""


class Pacing:
    def __init__(self, schedule: Schedule, steps_an_epoch: int, started: float) -> None:
        """`started` is when the run would have begun, by `time.monotonic`, had it never stopped."""
        self._schedule, self._steps_an_epoch, self._started = schedule, steps_an_epoch, started
        self.budget = 60 * schedule.minutes or math.inf
        self.timed = schedule.minutes > 0
        self.photo_seconds = 0.0
        """What predicting one photo takes; 0 until that is measured."""
        self._validated, self._timings = self.seconds, deque[float](maxlen=6)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def timed_a_photo(self, seconds: float) -> None:
        self._timings.append(seconds)
        self.photo_seconds = fmean(self._timings)

    def affordable(self, photos: int, share: float) -> int:
        """How many of `photos` can be predicted in a share of the budget; at least one."""
        return max(int(min(photos, share * self.budget / max(self.photo_seconds, 1e-9))), 1)

    def progress(self, step: int, reserve: float) -> float:
        """From 0 to 1. A timed run keeps `reserve` seconds for what follows the last step."""
        if self._schedule.steps:
            return step / self._schedule.steps
        if self._schedule.epochs:
            # In whole epochs, so that the first is the same however many follow it.
            return step // self._steps_an_epoch / self._schedule.epochs
        return self.seconds / max(self.budget - reserve, 1e-9)

    def validation_due(self, step: int, photos: int, progress: float) -> bool:
        if not self.timed:
            return step % (self._steps_an_epoch * self._schedule.validate_every) == 0
        gap = max(
            STEPS_PER_VALIDATION * photos * self.photo_seconds, self.budget / MOST_VALIDATIONS
        )
        # One just before the end would only repeat the last.
        worthwhile = self.photo_seconds > 0 and (1 - progress) * self.budget > gap / 2
        return worthwhile and self.seconds - self._validated >= gap

    def validated(self, photos: int, seconds: float) -> None:
        self.photo_seconds, self._validated = seconds / photos, self.seconds
