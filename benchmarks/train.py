"""Run `crispseg train` with default settings for some seeds, timing and scoring each model.

    python benchmarks/train.py DATA OUT --minutes 5 --seeds 0 1 2

`taskset -c 0` before it, with OMP_NUM_THREADS=1, gives it one core.
"""

import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from typing import Annotated

import cyclopts

import crispseg


def main(
    data: Path,
    out: Path,
    *,
    minutes: float,
    seeds: Annotated[tuple[int, ...], cyclopts.Parameter(consume_multiple=True)] = (0, 1, 2),
    score_on: Path | None = None,
) -> None:
    aps = []
    for seed in seeds:
        folder, began = out / f"seed-{seed}", time.monotonic()
        command = ["train", data, "--minutes", minutes, "--seed", seed, "--out", folder]
        subprocess.run([sys.executable, "-m", "crispseg", *map(str, command)], check=True)
        seconds = time.monotonic() - began
        scores = crispseg.evaluate(crispseg.load(folder), score_on or data)
        figures = ", ".join(f"{kind} AP {x.ap:.1f}" for kind, x in scores.measures.items())
        low, high = scores.interval("mask")
        print(f"seed {seed}: {seconds:.0f} s, {figures}; mask {low:.0f} to {high:.0f}", flush=True)
        aps.append(scores.mask.ap)
    print(f"median mask AP {median(aps):.1f}")


if __name__ == "__main__":
    cyclopts.run(main)
