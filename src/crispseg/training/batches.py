"""Examples in batches, in an order that depends only on the seed and the step."""

import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import lru_cache
from itertools import count
from types import ModuleType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader

from crispseg.errors import CrispsegError
from crispseg.structures import Mask
from crispseg.structures.windows import OUTSIDE
from crispseg.training.examples import Example, Examples
from crispseg.training.schedule import Schedule


@dataclass(frozen=True)
class Targets:
    """One image's G objects."""

    boxes: Tensor
    labels: Tensor
    masks: list[Mask]
    has_mask: Tensor
    ignored: Tensor
    """(H, W), as padded."""
    size: tuple[int, int]
    """Without the padding."""

    def sampled(self, row: int, stride: int) -> NDArray[np.bool_]:
        """An object's padded mask, read at the pixels `stride`·i + ⌊`stride`/2⌋."""
        mask, (height, width) = self.masks[row], self.ignored.shape
        grid = np.zeros((height // stride, width // stride), bool)
        top, left = (math.ceil((edge - stride // 2) / stride) for edge in (mask.top, mask.left))
        y, x = top * stride + stride // 2 - mask.top, left * stride + stride // 2 - mask.left
        points = mask.crop[y::stride, x::stride]
        grid[top : top + points.shape[0], left : left + points.shape[1]] = points
        return grid

    def unknown(self) -> Tensor:
        """(H, W): where it is not known which pixels belong to objects."""
        unknown = self.ignored.clone()
        for left, top, right, bottom in self.boxes[~self.has_mask].round().int().tolist():
            unknown[top:bottom, left:right] = True
        return unknown


@dataclass(frozen=True)
class Batch:
    pixels: Tensor
    """(N, H, W, 3), padded right and below to a multiple of 32."""
    targets: list[Targets]
    names: list[str]


def stack(examples: list[Example], device: torch.device) -> Batch:
    height, width = (32 * math.ceil(max(e.pixels.shape[i] for e in examples) / 32) for i in (0, 1))
    pixels = np.full((len(examples), height, width, 3), OUTSIDE, np.uint8)
    targets = []
    for canvas, example in zip(pixels, examples, strict=True):
        rows, columns = example.ignored.shape
        canvas[:rows, :columns] = example.pixels
        ignored = np.pad(example.ignored, ((0, height - rows), (0, width - columns)))
        has_mask = np.array([mask.area > 0 for mask in example.masks], bool)
        boxes, labels, flags, region = (
            torch.from_numpy(array).to(device)
            for array in (example.boxes, example.labels, has_mask, ignored)
        )
        targets.append(Targets(boxes, labels, example.masks, flags, region, (rows, columns)))
    return Batch(torch.from_numpy(pixels).to(device), targets, [e.name for e in examples])


class Order:
    """Which photos each process sees at each step. An epoch's first photos fill its last."""

    def __init__(self, photos: int, schedule: Schedule, rank: int, processes: int) -> None:
        share = math.ceil(schedule.batch / processes)
        self.parts = math.ceil(share / schedule.device_batch)
        """The passes, whose gradients add up, that a process makes in a step."""
        self._shape = (processes, self.parts, math.ceil(share / self.parts))
        self.batch = math.prod(self._shape)
        self.steps_an_epoch = math.ceil(photos / self.batch)
        self._photos, self._seed, self._rank = photos, schedule.seed, rank

    def keys(self, first_step: int) -> Iterator[list[tuple[int, int]]]:
        """Each pass's (photo's index, seed) pairs, without end."""
        for step in count(first_step):
            epoch, place = divmod(step, self.steps_an_epoch)
            rows = _shuffled(self._seed, epoch, self._photos, self.steps_an_epoch * self.batch)
            for part in rows.reshape(-1, *self._shape, 2)[place, self._rank].tolist():
                yield [tuple(key) for key in part]


@lru_cache(1)
def _shuffled(seed: int, epoch: int, photos: int, length: int) -> NDArray[np.int64]:
    random = np.random.default_rng([seed, epoch])
    return np.stack(
        [np.resize(random.permutation(photos), length), random.integers(2**62, size=length)], 1
    )


class _Guarded:
    """Hands an unreadable photo's error over whole, where a worker would add a traceback to it."""

    def __init__(self, examples: Examples) -> None:
        self._examples = examples

    def __getitem__(self, key: tuple[int, int]) -> Example | CrispsegError:
        try:
            return self._examples[key]
        except CrispsegError as error:
            return error


@contextmanager
def _hide_main_module() -> Iterator[None]:
    """Keep workers from running the user's script again, as spawn and forkserver otherwise do."""
    main_module, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main_module


def batches(
    examples: Examples, order: Order, first_step: int, workers: int, device: torch.device
) -> Iterator[Batch]:
    guarded: Any = _Guarded(examples)
    loader = DataLoader(
        guarded,
        batch_sampler=order.keys(first_step),
        num_workers=workers,
        collate_fn=list,
        generator=torch.Generator(),  # Its own, or starting would draw from the step's.
    )
    with _hide_main_module() if workers else nullcontext():
        iterator = iter(loader)  # Starts the workers.
    for loaded in iterator:
        for error in (item for item in loaded if isinstance(item, CrispsegError)):
            raise error
        yield stack(loaded, device)
