"""Time each command, and its Python call, on small and large inputs. Linux only.

    python benchmarks/sizes.py [--inputs one many huge crowded once]

All inputs are made from the example photo. The labels are `predict`'s own results.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import cyclopts
import numpy as np
from PIL import Image

import crispseg
from crispseg.datasets import check_dataset, write_dataset
from crispseg.media import find_images

EXAMPLE = Path(__file__).parents[1] / "examples" / "coffee.jpg"
MANY_SIZE = 256  # A small network leaves more of the time to what could grow with a job.
# The photos, their (width, height), their copies of the example a side, and predict's options.
INPUTS = {
    "one": (1, (672, 448), 1, {"classes": "cup"}),
    "many": (1000, (672, 448), 1, {"classes": "cup"}),
    "huge": (1, (8484, 5656), 1, {"classes": "cup"}),
    "crowded": (1, (3900, 2600), 13, {"tile": 600}),
}
# A child's peak memory starts at its parent's, so a small process stands between.
LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, check=True)
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e6
print(f"{time.perf_counter() - start:.1f} s, {peak:,.0f} MB")
"""


def command(*arguments: object) -> str:
    """One process's seconds and peak memory."""
    line = [sys.executable, "-m", "crispseg", *map(str, arguments)]
    return subprocess.check_output([sys.executable, "-c", LAUNCHER, *line], text=True).strip()


def call(work: Callable[[], object]) -> str:
    start = time.perf_counter()
    work()
    return f"{time.perf_counter() - start:.2f} s"


def write_photos(folder: Path, count: int, size: tuple[int, int], copies: int) -> None:
    cell = Image.open(EXAMPLE).resize((size[0] // copies, size[1] // copies))
    folder.mkdir(parents=True)
    Image.fromarray(np.tile(cell, (copies, copies, 1))).save(folder / "0.jpg", quality=92)
    for number in range(1, count):
        shutil.copy(folder / "0.jpg", folder / f"{number}.jpg")


def time_input(name: str) -> None:
    *photos, options = INPUTS[name]
    model = crispseg.load(size=MANY_SIZE if name == "many" else None, device="cpu")
    model.refine(EXAMPLE, boxes=model.predict(EXAMPLE).boxes)  # Loading is not the call's time.
    folder, labels = Path(name, "photos"), Path(name, "predictions.json")
    write_photos(folder, *photos)
    flags = [part for key, value in options.items() for part in (f"--{key}", value)]
    predicting = command("predict", folder, "--out", name, "--size", model.size, *flags)
    dataset = crispseg.read_dataset(labels)
    boxes = {x.path: [found.box for found in x.objects] for x in dataset.splits["all"]}
    print(f"{name}: {len(boxes)} photos, {sum(map(len, boxes.values()))} objects")
    tasks = {
        "predict": (predicting, lambda: model.predict(find_images(folder), **options)),
        "refine": (
            command("refine", labels, "--from", "boxes"),
            lambda: [model.refine(path, boxes=own) for path, own in boxes.items()],
        ),
        "eval --predictions": (
            command("eval", labels, "--predictions", labels),
            lambda: crispseg.evaluate(labels, labels),
        ),
        "check": (command("check", labels), lambda: check_dataset(labels)),
        "convert": (
            command("convert", labels, "--to", "yolo", "--out", f"{name}-command"),
            lambda: write_dataset(crispseg.read_dataset(labels), "yolo", f"{name}-call"),
        ),
    }
    for task, (whole, work) in tasks.items():
        print(f"| `{task}` | {whole} | {call(work)} |", flush=True)


def time_once() -> None:
    """What does not grow with a job."""
    write_photos(Path("pair"), 2, *INPUTS["one"][1:3])
    command("predict", "pair", "--out", "pair")
    lines = {
        "`--help`": ["--help"],
        "`train --steps 1`": ["train", "pair/predictions.json", "--steps", 1, "--out", "model"],
        "`export` of that model": ["export", "--model=model", "--format=openvino", "--out=export"],
        "`transform`": ["transform", "pair"],
    }
    for name, line in lines.items():
        print(f"| {name} | {command(*line)} |", flush=True)
    os.environ["CRISPSEG_CACHE"] = "compiled"
    print(f"| the first `predict`, which compiles | {command('predict', EXAMPLE)} |")


def main(
    *,
    inputs: Annotated[tuple[str, ...], cyclopts.Parameter(consume_multiple=True)] = (
        *INPUTS,
        "once",
    ),
) -> None:
    crispseg.load(device="cpu").predict(Image.open(EXAMPLE).resize((8484, 5656)))  # It may compile.
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for name in inputs:
            time_once() if name == "once" else time_input(name)


if __name__ == "__main__":
    cyclopts.run(main)
