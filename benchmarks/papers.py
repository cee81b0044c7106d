"""Time the papers' models at the papers' size, beside plain versions with the same weights.

    python -m benchmarks.papers DATA

DATA has one class. Each model is first overfitted to its three fullest training photos, once.
"""

import argparse
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import cv2
import numpy as np
import torch

import crispseg
from benchmarks import reference
from benchmarks.overfit import overfit
from crispseg.inference.crf import Crf
from crispseg.inference.pipelines.condinst import select
from crispseg.inference.pipelines.trained import Frame
from crispseg.inference.pyramid import Pyramid
from crispseg.model_folder import open_folder
from crispseg.models.networks import read_network
from crispseg.structures import Mask
from crispseg.training.starts import read_start

STEPS = {"maskrcnn": 750, "maskrcnn-crf": 60, "refinemask": 150, "condinst": 100}
CONF = 0.5
Pair = tuple[Callable[[], list[Mask]], Callable[[], np.ndarray]]
"""Our way and the plain way to get one photo's masks."""


def whole_maskrcnn(model: crispseg.Model, twin: torch.nn.Module, frame: Frame) -> dict[str, Pair]:
    def theirs() -> np.ndarray:
        (found,) = twin([torch.tensor(pixels).permute(2, 0, 1) / 255])
        return (found["masks"][:, 0] >= 0.5).numpy()

    pixels, twin.roi_heads.score_thresh = frame.photo[0], CONF
    return {"whole": (lambda: list(model.predict(pixels, conf=CONF).masks), theirs)}


def condinst(model: crispseg.Model, network: torch.nn.Module, frame: Frame) -> dict[str, Pair]:
    pipeline = model._pipeline
    scores, boxes, *outputs = pipeline.image(frame.pixels)
    rows, _ = select(scores, boxes, outputs[2], CONF, [0], network.options)
    objects, maps = [x[rows] for x in outputs[:3]], [x.copy() for x in outputs[3:]]
    levels, tensors = reference.convert_to_tensors(maps), [torch.tensor(x) for x in objects]
    features = network.branch(levels)

    def ours(features: np.ndarray) -> list[Mask]:
        return list(pipeline.masks(frame, features, *objects))

    def theirs(features: torch.Tensor) -> np.ndarray:
        return reference.condinst_masks(network, frame, features, *tensors)

    return {
        "from F_mask": (partial(ours, features.contiguous().numpy()), partial(theirs, features)),
        "from P3-P5": (
            lambda: ours(*pipeline.branch(*maps)),
            lambda: theirs(network.branch(levels)),
        ),
    }


def rcnn_head(model: crispseg.Model, network: torch.nn.Module, frame: Frame) -> dict[str, Pair]:
    boxes, _, labels, maps = model._pipeline.detect(frame, CONF, [0])
    maps, theirs = [x.copy() for x in maps], partial(reference.refinemask_masks, network)
    if network.options.arch == "maskrcnn-crf":
        theirs = partial(reference.crf_masks, network, Crf.of(network.options))
    ours = partial(model._pipeline.masks, frame, maps, boxes, labels)
    theirs = partial(
        theirs, frame, reference.convert_to_tensors(maps), *map(torch.tensor, (boxes, labels))
    )
    return {"from P2-P5": (ours, theirs)}


CONTESTS = {"maskrcnn": whole_maskrcnn, "condinst": condinst}


def _seconds(call: Callable) -> float:
    time.sleep(0.2)  # The other runtime's threads spin for a while after their work.
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def _resized(mask: Mask, size: tuple[int, int]) -> Mask:
    return Mask.from_array(cv2.resize(np.array(mask, np.float32), size[::-1]) >= 0.5)


def _closest(masks: list[Mask], others: list[Mask]) -> list[float]:
    return [max(map(mask.iou, others), default=0) for mask in masks]


@torch.inference_mode()
def measure(folder: Path, samples: list, precision: str, repeats: int) -> None:
    model = crispseg.load(folder, device="cpu", precision=precision)
    network = read_network(open_folder(folder))
    if folder.name == "maskrcnn":
        network = reference.torchvision_twin(network)
    results = defaultdict(list)
    for sample in samples:
        # Enlarged once for both: their own rounding would tip an overfitted model's near ties.
        frame = model._pipeline.frame(Pyramid(sample.pixels()))
        frame = Frame.of(Pyramid(frame.pixels[0, : frame.size[0], : frame.size[1]].copy()), 1)
        labelled = [_resized(found.mask(), frame.size) for found in sample.objects]
        contests = CONTESTS.get(folder.name, rcnn_head)(model, network, frame)
        for span, (ours, theirs) in contests.items():
            fast, slow = ours(), [Mask.from_array(mask) for mask in theirs()]
            turns = [(_seconds(ours), _seconds(theirs)) for _ in range(repeats)]
            times = [1000 * median(column) for column in zip(*turns, strict=True)]
            agreement = _closest(fast, slow) + _closest(slow, fast)
            results[span].append((_closest(labelled, fast), agreement, times))
    for span, rows in results.items():
        truth, agreement, times = zip(*rows, strict=True)
        (fast_ms, slow_ms), agreement = np.mean(times, 0), np.concatenate(agreement)
        print(
            f"| {folder.name}, {span} | {precision} | {len(agreement) / 2 / len(samples):.1f} "
            f"| {np.concatenate(truth).mean():.2f} | {agreement.mean():.3f} | {slow_ms:.0f} "
            f"| {fast_ms:.0f} | {slow_ms / fast_ms:.2f} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--cache", type=Path, default=Path.home() / ".cache/crispseg-papers")
    parser.add_argument("--arch", nargs="+", choices=STEPS, default=list(STEPS))
    parser.add_argument("--precision", nargs="*", default=["int8"])
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    photos = crispseg.read_dataset(arguments.data).splits["train"]
    samples = sorted(photos, key=lambda sample: -len(sample.objects))[:3]
    for arch in arguments.arch:
        if not (arguments.cache / arch / "int8.json").exists():
            built_on = arch in ("maskrcnn-crf", "refinemask")
            start = read_start(arguments.cache / "maskrcnn") if built_on else None
            overfit(arch, samples, STEPS[arch], arguments.cache / arch, start)
    print("| model | precision | objects | IoU with labels | with plain | plain ms | ours ms | x |")
    for arch in arguments.arch:
        for precision in arguments.precision:
            measure(arguments.cache / arch, samples, precision, arguments.repeats)


if __name__ == "__main__":
    main()
