"""Measure the masks that `refine` makes, and its memory.

    python benchmarks/refine.py DATA [boxes] [masks] [edges] [memory] [outline]

DATA holds the folders coco-val, berkeley and balloon. SAM 2.1 tiny runs for `edges` alone, and its
masks are kept in ~/.cache/crispseg-refine. Run `memory` by itself: it reads the process's peak.
"""

import argparse
import json
import resource
import time
import tracemalloc
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from refine_scenes import LARGE, Scene, benchmark_composites, labelled, squeezed

from crispseg import Instances, Mask
from crispseg.evaluation.boundary import boundary_iou
from crispseg.inference import load_refiner

CACHE = Path.home() / ".cache" / "crispseg-refine"
Refine = Callable[..., Instances]


def thin_band(mask: Mask, width: int = 2) -> Mask:
    square = np.ones((2 * width + 1,) * 2, np.uint8)
    inner = cv2.erode(mask.crop.view(np.uint8), square, borderValue=0) if mask.area else mask.crop
    return Mask(mask.crop ^ inner.view(bool), mask.top, mask.left, mask.size)


def report(name: str, found: Iterable[Mask], truth: list[Mask]) -> None:
    scores = [
        (mask.iou(true), boundary_iou(mask, true), thin_band(mask).iou(thin_band(true)))
        for mask, true in zip(found, truth, strict=True)
    ]
    print(
        "| {} | {} | {:.3f} | {:.3f} | {:.3f} |".format(name, len(truth), *np.mean(scores, 0)),
        flush=True,
    )


def truth_of(scenes: list[Scene]) -> list[Mask]:
    return [mask for scene in scenes for mask in scene.masks]


def from_boxes(refine: Refine, scenes: list[Scene]) -> Iterator[Mask]:
    return (mask for scene in scenes for mask in refine(scene.pixels, boxes=scene.boxes).masks)


def from_grid(refine: Refine, name: str, scenes: list[Scene], side: int | None) -> None:
    given = [[squeezed(x, side) if side else x for x in scene.masks] for scene in scenes]
    pairs = zip(scenes, given, strict=True)
    refined = [mask for scene, masks in pairs for mask in refine(scene.pixels, masks=masks).masks]
    before = [mask for masks in given for mask in masks]
    name += f", {side}×{side} grid" if side else ", exact masks"
    report(f"{name}, as given", before, truth_of(scenes))
    kept = sum(first == second for first, second in zip(before, refined, strict=True))
    report(f"{name}, refined ({kept} unchanged)", refined, truth_of(scenes))


def sam_masks(name: str, scenes: list[Scene]) -> list[Mask]:
    file = CACHE / f"sam-{name}.json"
    if not file.exists():
        from refine_sam import Sam

        sam = Sam()
        rles = [mask.to_rle() for x in scenes for mask in sam(x.pixels.copy(), x.boxes)]
        CACHE.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(rles))
    return [Mask.from_rle(rle) for rle in json.loads(file.read_text())]


def boxes(refine: Refine, data: Path) -> None:
    for name in ("berkeley", "coco-val"):
        scenes = list(labelled(data / name))
        report(f"{name}, from boxes", from_boxes(refine, scenes), truth_of(scenes))


def masks(refine: Refine, data: Path) -> None:
    scenes = list(labelled(data / "berkeley"))
    for side in (14, 28, None):
        from_grid(refine, "berkeley", scenes, side)


def edges(refine: Refine, data: Path) -> None:
    """Beside SAM, on every second mask of berkeley and on twelve composites."""
    sets = {"berkeley": labelled(data / "berkeley", 2), "composites": benchmark_composites(data)}
    for name, made in sets.items():
        scenes = list(made)
        report(f"{name}, from boxes", from_boxes(refine, scenes), truth_of(scenes))
        report(f"{name}, SAM 2.1 tiny", sam_masks(name, scenes), truth_of(scenes))
    for side in (28, None):
        from_grid(refine, "composites", scenes, side)


def memory(refine: Refine, data: Path) -> None:
    """300 boxes of 30 to 2,000 px in a 12-megapixel photo, and then their masks."""
    pixels, random = next(benchmark_composites(data)).pixels, np.random.default_rng(0)
    sides = np.geomspace(30, 2000, 300)[:, None] * random.uniform(0.6, 1, (300, 2))
    corners = random.random((300, 2)) * (LARGE[::-1] - sides)
    given: dict = {"boxes": np.hstack([corners, corners + sides])}
    for kind in ("boxes", "masks"):
        start = time.process_time()
        given = {"masks": refine(pixels, **given).masks}
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(f"300 {kind}: {time.process_time() - start:.1f} processor s; peak {peak:.0f} MB")


def outline(refine: Refine, _: Path) -> None:
    """One disc, whose outline doubles and whose area grows fourfold at each step."""
    for side in (1000, 2000, 4000, 8000):
        pixels = np.full((side, side, 3), 60, np.uint8)
        cv2.circle(pixels, (side // 2, side // 2), round(0.45 * side), (220, 120, 60), -1)
        pixels.flags.writeable = False
        run = partial(refine, pixels, boxes=side * np.array([0.05, 0.05, 0.95, 0.95]))
        tracemalloc.start()
        area = run().masks[0].crop.size
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        start = time.process_time()
        run()
        print(
            f"disc in {side} px: {1000 * (time.process_time() - start):.0f} processor ms; "
            f"arrays peak at {peak / 2**20:.0f} MB, for a mask of {area / 2**20:.0f} MB"
        )


def main() -> None:
    parts = {part.__name__: part for part in (boxes, masks, edges, memory, outline)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--crf", action="store_true")
    arguments = parser.parse_args()
    refine = partial(load_refiner(device="cpu").refine, crf=arguments.crf)
    print("| masks | objects | IoU | Boundary IoU | with a 2 px band |")
    for name in arguments.parts:
        parts[name](refine, arguments.data)


if __name__ == "__main__":
    main()
