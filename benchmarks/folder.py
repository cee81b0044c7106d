"""How much of a folder job's time is spent outside the networks, overlays and writing included.

    python benchmarks/folder.py PHOTOS [--model M] [--every N]

The networks are timed in a pass of their own, since a job's other threads slow them down.
"""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from unittest.mock import patch

import cyclopts

import crispseg
from crispseg.inference import Job
from crispseg.inference.runtimes.openvino import OpenVinoGraph
from crispseg.media import find_images

TURN = 26


def network_seconds(model: crispseg.Model, photos: list[Path]) -> float:
    spans = []

    def timed(method: Callable) -> Callable:
        def run(*arguments: object) -> list:
            start = time.perf_counter()
            outputs = method(*arguments)
            spans.append(time.perf_counter() - start)
            return outputs

        return run

    methods = {name: timed(getattr(OpenVinoGraph, name)) for name in ("__call__", "map")}
    with patch.multiple(OpenVinoGraph, **methods):
        model.predict(photos)
    return sum(spans)


def main(folder: Path, *, model: str | None = None, every: int = 1) -> None:
    loaded, photos = crispseg.load(model, device="cpu"), find_images(folder)[::every]
    loaded.predict(photos[:2])
    inside = whole = 0.0
    for some in (photos[first : first + TURN] for first in range(0, len(photos), TURN)):
        inside += network_seconds(loaded, some)
        with tempfile.TemporaryDirectory() as out:
            start = time.perf_counter()
            list(Job(some, out).run(loaded))
            whole += time.perf_counter() - start
    each = 1000 * whole / len(photos)
    print(
        f"{len(photos)} photos, {each:.0f} ms each, {1 - inside / whole:.1%} outside the networks"
    )


if __name__ == "__main__":
    cyclopts.run(main)
