"""Time and peak memory of loading a COCO file the size of train2017, beside pycocotools.

    python benchmarks/loading.py [--folder DIR] [--runs N]

The generated sets take about 1 GB. With `--folder` they are kept there and used again.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from PIL import Image

from crispseg.structures import Mask
from crispseg.structures.rle import read_runs

PHOTOS, OBJECTS = 118_000, 860_000
HEIGHT, WIDTH = 480, 640
SHARES = (0.25, 0.5, 1)

# Each runs in a process of its own, timed after its imports.
LOADERS = {
    "pycocotools": ("from pycocotools.coco import COCO", "data = COCO(path)"),
    "crispseg": ("from crispseg.datasets import read_dataset", "data = read_dataset(path)"),
    "crispseg, and every photo's header": (
        "from crispseg.datasets import read_dataset",
        "data = read_dataset(path).samples",
    ),
}
# Linux's VmHWM, because `ru_maxrss` would start from this process's own peak.
SCRIPT = """
import re, sys, time
path = sys.argv[1]
{}
start = time.perf_counter()
{}
seconds = time.perf_counter() - start
print(seconds, int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024)
"""


def polygon_object(random: np.random.Generator) -> dict[str, Any]:
    """A lumpy ring of 3 to 250 pixels' radius. Larger ones have more vertices, as in COCO."""
    radius = np.exp(random.uniform(np.log(3), np.log(250)))
    count = int(6 + 3.4 * radius**0.5)
    angles = (np.arange(count) + random.random(count)) * 2 * np.pi / count
    reach = radius * random.uniform(0.8, 1, (count, 1)) * (1, random.uniform(0.4, 1))
    points = random.random(2) * (WIDTH, HEIGHT) + reach * np.c_[np.cos(angles), np.sin(angles)]
    points = points.clip(0, (WIDTH, HEIGHT)).round(2)
    x, y = points.T
    corner = points.min(axis=0)
    return {
        "segmentation": [points.ravel().tolist()],
        "area": float(abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2),
        "iscrowd": 0,
        "bbox": np.r_[corner, points.max(axis=0) - corner].round(2).tolist(),
    }


def crowd_object(random: np.random.Generator) -> dict[str, Any]:
    mask = Mask.from_polygons(polygon_object(random)["segmentation"], (HEIGHT, WIDTH))
    left, top, right, bottom = mask.box
    return {
        "segmentation": {"counts": read_runs(mask.to_rle())[0].tolist(), "size": [HEIGHT, WIDTH]},
        "area": mask.area,
        "iscrowd": 1,
        "bbox": [left, top, right - left, bottom - top],
    }


def generate(folder: Path, share: float) -> Path:
    """Write the official layout, with the photos as links to a few real JPEG files."""
    labels = folder / "annotations" / "instances_train2017.json"
    if labels.exists():
        return labels
    random = np.random.default_rng(0)
    photos, polygons = round(share * PHOTOS), round(share * OBJECTS)
    names = [f"{id:012d}.jpg" for id in range(photos)]
    (folder / "train2017").mkdir(parents=True)
    for id, name in enumerate(names):
        if id % 1000:
            os.link(folder / "train2017" / names[id - id % 1000], folder / "train2017" / name)
        else:
            Image.new("RGB", (WIDTH, HEIGHT)).save(folder / "train2017" / name)
    # The shapes repeat, to keep this quick; neither loader notices.
    shapes = [polygon_object(random) for _ in range(20_000)]
    crowds = [crowd_object(random) for _ in range(200)]
    objects = [shapes[n % len(shapes)] for n in range(polygons)]
    objects += [crowds[n % len(crowds)] for n in range(polygons // 85)]
    owners = random.integers(photos, size=len(objects)).tolist()
    address = "http://images.cocodataset.org/train2017/"
    top = {
        "images": [
            {"license": 1, "file_name": name, "coco_url": address + name, "id": id}
            | {"height": HEIGHT, "width": WIDTH, "date_captured": "2013-11-14 11:18:45"}
            for id, name in enumerate(names)
        ],
        "annotations": [
            shape | {"image_id": owner, "category_id": id % 80 + 1, "id": id}
            for id, (shape, owner) in enumerate(zip(objects, owners, strict=True))
        ],
        "categories": [{"id": id, "name": f"class {id}"} for id in range(1, 81)],
    }
    labels.parent.mkdir()
    labels.write_bytes(msgspec.json.encode(top))
    return labels


def measure(loader: str, labels: Path) -> tuple[float, float]:
    command = [sys.executable, "-c", SCRIPT.format(*LOADERS[loader]), str(labels)]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    seconds, megabytes = map(float, output.splitlines()[-1].split())
    return seconds, megabytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path)
    parser.add_argument("--runs", type=int, default=3, help="the median of this many is shown")
    arguments = parser.parse_args()
    print(f"| photos | polygons | file | {' | '.join(LOADERS)} |")
    print("|---" * (3 + len(LOADERS)) + "|")
    with tempfile.TemporaryDirectory() as scratch:
        for share in SHARES:
            labels = generate((arguments.folder or Path(scratch)) / str(share), share)
            runs = [[measure(loader, labels) for loader in LOADERS] for _ in range(arguments.runs)]
            cells = [
                "{:.1f} s, {:,.0f} MB".format(*map(statistics.median, zip(*results, strict=True)))
                for results in zip(*runs, strict=True)
            ]
            size = f"{labels.stat().st_size / 2**20:,.0f} MB"
            print(
                f"| {share * PHOTOS:,.0f} | {share * OBJECTS:,.0f} | {size} | {' | '.join(cells)} |"
            )


if __name__ == "__main__":
    main()
