"""Try the three papers' claims at small scale, and print the tables of docs/methods.md.

    python -m benchmarks.claims DATA RUNS

RUNS/ARCH holds each architecture's run, trained for 20 minutes without blur if it is missing.
The short runs start from those, and are kept in RUNS too, so the script can be stopped and rerun.
"""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from msgspec import structs
from safetensors.torch import save_file
from torchvision.ops import box_area, box_iou

import crispseg
from crispseg.datasets import Dataset
from crispseg.evaluation import Scores, compare
from crispseg.inference.pipelines.trained import TrainedPipeline
from crispseg.inference.pyramid import Pyramid
from crispseg.model_folder import SETTINGS_FILE, TrainedFolder, open_folder, write_json
from crispseg.models.networks import make_network, read_network
from crispseg.training.launch import run
from crispseg.training.validation import pipeline_of, validate

SHORT = {"epochs": 3, "validate_every": 3, "frozen_stages": 4}
CONDINST = [
    {},
    {"coordinates": "absolute"},
    {"coordinates": "none"},
    {"branch_depth": 1},
    {"branch_width": 8},
    {"head_depth": 1},
    {"head_width": 2},
    {"mask_channels": 1},
    {"mask_channels": 16},
    {"upsampling": 1},
    {"upsampling": 4},
]
ANCHORS = [{}, {"anchor_scale": 1.1}, {"coverage": 1.5}, {"anchor_scale": 1.1, "coverage": 1.5}]


def _name(knobs: dict[str, Any]) -> str:
    return ", ".join(f"{name} {value}" for name, value in knobs.items()) or "default"


def trained(data: Dataset, out: Path, knobs: dict[str, Any], init: Path | None = None) -> Path:
    if not (out / "report.html").exists():
        run(data, knobs, out=out, init=init, resume=(out / "last.pt").exists(), device="cpu")
    return out


def pipeline(path: Path, **changes: Any) -> TrainedPipeline:
    folder = open_folder(path)
    options = structs.replace(folder.settings.options, **changes)
    return pipeline_of(read_network(folder), structs.replace(folder.settings, options=options))


def scored(data: Dataset, path: Path, **changes: Any) -> Scores:
    return validate(pipeline(path, **changes), list(data.validation), "val")


def row(name: str, scores: Scores, baseline: Scores) -> str:
    cells = [name]
    changes = None if scores is baseline else compare(scores, baseline).measures
    for kind in ("mask", "boundary"):
        low, high = (changes[kind].low, changes[kind].high) if changes else scores.interval(kind)
        cells.append(
            f"{changes[kind].difference:+.1f} ({low:+.1f} to {high:+.1f})"
            if changes
            else f"{scores.measures[kind].ap:.1f} ({low:.1f} to {high:.1f})"
        )
    return f"| {' | '.join(cells)} |"


def detector_only(source: Path, out: Path) -> Path:
    """A CondInst whose mask branch and controller are new, so that no variant has a head start."""
    folder = open_folder(source)
    torch.manual_seed(0)
    new = make_network(folder.settings.options, len(folder.settings.classes)).state_dict()
    state = read_network(folder).state_dict()
    state |= {k: v for k, v in new.items() if k.startswith(("branch.", "fcos.controller."))}
    write_json(out / SETTINGS_FILE, folder.settings)
    save_file(state, TrainedFolder(out, folder.settings).weights())
    return out


def condinst_rows(data: Dataset, runs: Path) -> Iterator[str]:
    start, baseline = detector_only(runs / "condinst", runs / "detector"), None
    for knobs in CONDINST:
        scores = scored(
            data, trained(data, runs / f"condinst {_name(knobs)}", SHORT | knobs, start)
        )
        baseline = baseline or scores
        yield row(_name(knobs), scores, baseline)


def rcnn_rows(data: Dataset, runs: Path) -> Iterator[str]:
    baseline, without = (
        scored(data, runs / "maskrcnn"),
        scored(data, runs / "maskrcnn-crf", crf_omega=0),
    )
    yield row("maskrcnn", baseline, baseline)
    yield row("refinemask", scored(data, runs / "refinemask"), baseline)
    yield row("maskrcnn-crf, CRF off", without, without)
    yield row("maskrcnn-crf, CRF on", scored(data, runs / "maskrcnn-crf"), without)


def coverage(data: Dataset, path: Path) -> np.ndarray:
    """For each photo: its objects found, and the sum of their proposals' mean |P∩G| / |G|."""
    driver, sums = pipeline(path), []
    for sample in data.validation:
        frame = driver.frame(Pyramid(sample.pixels()))
        proposals = torch.from_numpy(frame.on_photo(driver.propose(frame)[0]))
        truth = torch.tensor([found.box for found in sample.objects]).view(-1, 4)
        ious, areas = box_iou(truth, proposals), box_area(truth)[:, None]
        covered, near = ious / (1 + ious) * (areas + box_area(proposals)) / areas, ious >= 0.5
        means = (covered * near).sum(1) / near.sum(1).clamp(min=1)
        sums.append((near.any(1).sum(), means.sum()))
    return np.array(sums)


def coverage_rows(data: Dataset, runs: Path) -> Iterator[str]:
    count, baseline = len(data.validation), None
    draws = np.vstack(
        [np.arange(count), np.random.default_rng(0).integers(count, size=(1000, count))]
    )
    for knobs in ANCHORS:
        out = trained(data, runs / f"maskrcnn {_name(knobs)}", SHORT | knobs, runs / "maskrcnn")
        found, covered = coverage(data, out)[draws].sum(1).T
        shares = 100 * covered / found
        values, sign = (shares, "") if baseline is None else (shares - baseline, "+")
        baseline = shares if baseline is None else baseline
        low, high = np.percentile(values[1:], (2.5, 97.5))
        yield f"| {_name(knobs)} | {values[0]:{sign}.1f} ({low:{sign}.1f} to {high:{sign}.1f}) |"


def model_rows(data: Dataset, runs: Path) -> Iterator[str]:
    """Each default run as users load it. The models take turns at each photo, to be timed alike."""
    models = {arch: crispseg.load(runs / arch, device="cpu") for arch in ARCHITECTURES}
    scores = {arch: crispseg.evaluate(model, data) for arch, model in models.items()}
    seconds = dict.fromkeys(models, 0.0)
    for sample in data.validation:
        for arch, model in models.items():
            started = time.perf_counter()
            model.predict(sample.path)
            seconds[arch] += time.perf_counter() - started
    for arch, result in scores.items():
        milliseconds = 1000 * seconds[arch] / len(data.validation)
        yield f"{row(arch, result, result)} {result.box.ap:.1f} | {milliseconds:.0f} |"


ARCHITECTURES = ("condinst", "refinemask", "maskrcnn", "maskrcnn-crf")
TABLES = {
    "models": (model_rows, ARCHITECTURES),
    "condinst": (condinst_rows, ("condinst",)),
    "rcnn": (rcnn_rows, ARCHITECTURES[1:]),
    "coverage": (coverage_rows, ("maskrcnn",)),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", type=Path)
    parser.add_argument("--table", nargs="+", choices=TABLES, default=list(TABLES))
    arguments = parser.parse_args()
    data = crispseg.read_dataset(arguments.data).with_validation()
    for name in arguments.table:
        rows, needed = TABLES[name]
        for arch in needed:
            trained(data, arguments.runs / arch, {"arch": arch, "minutes": 20, "transform": 0})
        for line in rows(data, arguments.runs):
            print(line, flush=True)


if __name__ == "__main__":
    main()
