"""What the driver needs of a runtime: a network that it can call on arrays."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

Finish = Callable[[NDArray, NDArray, NDArray, float], NDArray[np.bool_]]
"""From `rows`, `grid`, `columns` and a level, to where `rows @ grid @ columns.T` reaches it."""


class Graph(ABC):
    batch: int
    """The most rows in one call."""
    fixed = True
    """Whether a call must have exactly that many."""
    finish: Finish | None = None
    """Enlarges and thresholds a mask on the graph's device, unless that is the CPU."""

    @abstractmethod
    def __call__(self, *inputs: NDArray) -> list[NDArray]:
        """Run once. The outputs hold only until the next call."""

    def look_ahead(self, photos: Sequence[NDArray]) -> None:  # noqa: B027
        """Tell a graph of whole photos its next (1, H, W, 3) inputs, so that it may batch them.

        Such a graph gives the photos' outputs one after another along their first axis.
        """

    def map(self, *inputs: NDArray, shared: tuple[NDArray, ...] = ()) -> list[NDArray]:
        """Run over any number of rows, a batch at a time. The outputs are the caller's own.

        `shared` inputs have no rows, and follow the others in every call.
        """
        count = len(inputs[0])

        def batch_at(start: int) -> tuple[NDArray, ...]:
            columns = [column[start : start + self.batch] for column in inputs]
            if self.fixed and len(columns[0]) < self.batch:  # Fill it with copies of the last row.
                columns = [column.take(range(self.batch), 0, mode="clip") for column in columns]
            return *map(_contiguous, columns), *shared

        results = self.each(map(batch_at, range(0, count, self.batch)))
        batches = [[output.copy() for output in outputs] for outputs in results]
        return [np.concatenate(column)[:count] for column in zip(*batches, strict=True)]

    def each(self, calls: Iterable[Sequence[NDArray]]) -> Iterator[list[NDArray]]:
        """Run once for each, in order. Outputs hold only until the next are drawn."""
        return (self(*inputs) for inputs in calls)


def _contiguous(column: NDArray) -> NDArray:
    """Crops that were made on a device stay there."""
    return np.ascontiguousarray(column) if isinstance(column, np.ndarray) else column
