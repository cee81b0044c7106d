"""Reading and writing on a second thread, one step from the networks, in constant memory."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from itertools import repeat, takewhile


def in_background[Item, Result](
    work: Callable[[Item], Result], items: Iterable[Item]
) -> Generator[Result]:
    """`map`, with `work` on a thread while the caller's own draws the next item.

    If drawing an item fails or is interrupted, the work in hand is yielded first.
    """
    pending: deque[Future[Result]] = deque()
    source = iter(items)
    with ThreadPoolExecutor(1) as thread:
        while True:
            try:
                pending.append(thread.submit(work, next(source)))
            except BaseException as end:
                yield from (future.result() for future in pending)
                if isinstance(end, StopIteration):
                    return
                raise
            if len(pending) > 1:
                yield pending.popleft().result()


def read_ahead[Item](items: Iterator[Item]) -> Generator[Item]:
    """Yield `items`, none of which is None, each made on a thread while the last is in use."""
    with closing(in_background(lambda _: next(items, None), repeat(None))) as made:
        yield from takewhile(lambda item: item is not None, made)
