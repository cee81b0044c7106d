"""Time `refine` from boxes beside SAM 2.1 tiny, in transformers and with its encoder on OpenVINO.

    python benchmarks/refine_speed.py DATASET

Each time is from a decoded photo and all its true boxes to masks at the photo's size. The three
take turns on each photo, so that a slow spell on the machine slows all alike.
"""

import argparse
import time
from pathlib import Path

import numpy as np
from refine_sam import Sam
from refine_scenes import labelled

from crispseg.inference import load_refiner


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--photos", type=int, default=8, help="how many, evenly spaced")
    arguments = parser.parse_args()
    scenes = list(labelled(arguments.data))
    scenes = scenes[:: max(len(scenes) // arguments.photos, 1)][: arguments.photos]
    refiner = load_refiner(device="cpu")
    contenders = {
        "crispseg": lambda pixels, boxes: refiner.refine(pixels, boxes=boxes),
        "SAM 2.1 tiny, transformers": Sam(),
        "SAM 2.1 tiny, encoder on OpenVINO": Sam(openvino=True),
    }
    rows = []
    for scene in [scenes[0], *scenes]:  # The first turn warms each up, and is not counted.
        rows.append([])
        for run in contenders.values():
            pixels = scene.pixels.copy()
            time.sleep(0.2)  # The last one's threads spin for a while.
            start = np.array([time.perf_counter(), time.process_time()])
            run(pixels, scene.boxes)
            rows[-1].append([time.perf_counter(), time.process_time()] - start)
    means = 1000 * np.mean(rows[1:], 0)
    print(f"{len(scenes)} photos, {np.mean([len(x.boxes) for x in scenes]):.1f} boxes a photo")
    print("| model | ms a photo | times crispseg's | processor ms |")
    for name, (wall, processor) in zip(contenders, means, strict=True):
        print(f"| {name} | {wall:.0f} | {wall / means[0, 0]:.1f} | {processor:.0f} |")


if __name__ == "__main__":
    main()
