"""Time scoring against pycocotools and faster-coco-eval, on generated data shaped like COCO's.

    python benchmarks/scoring.py [--images 5000] [--predictions 30] [--compare]

Each time runs from the two JSON files on disk to the final AP. With --compare, it times an
interval, a comparison and a report on finished evaluations instead.
"""

import argparse
import contextlib
import gc
import io
import json
import tempfile
import time
from pathlib import Path

import faster_coco_eval
import hotcoco
import numpy as np
import pycocotools.coco
import pycocotools.cocoeval

from crispseg.evaluation import compare, evaluate, write_report
from crispseg.structures.rle import rasterise

SIZE = (480, 640)
CLASSES = 80


def blob(rng):
    """Return a wavy ring from 8 to 300 pixels across."""
    radius = np.exp(rng.uniform(np.log(4), np.log(150)))
    angles = np.linspace(0, 2 * np.pi, 24, endpoint=False)
    waves = 1 + 0.25 * np.sin(rng.integers(2, 6) * angles + rng.uniform(0, 6))
    ring = np.stack((np.cos(angles), np.sin(angles)), axis=1) * waves[:, None] * radius
    return (ring * rng.uniform(0.6, 1, 2) + rng.uniform(0.05, 0.95, 2) * SIZE[::-1]).clip(
        0, SIZE[::-1]
    )


def generate(images, predictions, seed=0):
    """Return a COCO file and results for it: near misses, duplicates and strays."""
    rng = np.random.default_rng(seed)
    objects, results = [], []
    for image in range(1, images + 1):
        present = rng.integers(1, CLASSES + 1, 3)
        truths = [(int(rng.choice(present)), blob(rng).round(2)) for _ in range(rng.poisson(7.3))]
        for category, ring in truths:
            rle = rasterise([ring], SIZE)
            crowd = int(rng.random() < 0.012)
            objects.append(
                {
                    "id": len(objects) + 1,
                    "image_id": image,
                    "category_id": category,
                    "segmentation": rle if crowd else [ring.ravel().tolist()],
                    "bbox": hotcoco.mask.to_bbox(rle).tolist(),
                    "area": int(hotcoco.mask.area(rle)),
                    "iscrowd": crowd,
                }
            )
        for index in range(predictions):
            if index < 2 * len(truths):
                category, ring = truths[index % len(truths)]
                error = rng.uniform(0.01, 0.1) * (1 + index // len(truths))
                ring = ring + rng.normal(0, error, ring.shape) * np.ptp(ring, axis=0) / 2
                score = rng.uniform(0.3, 1) * (1 - 4 * error)
            else:
                category = int(rng.choice([*present, *rng.integers(1, CLASSES + 1, 3)]))
                ring, score = blob(rng), rng.uniform(0.05, 0.5)
            result = {"image_id": image, "category_id": category, "score": round(score, 3)}
            results.append(result | {"segmentation": rasterise([ring], SIZE)})
    frame = {"height": SIZE[0], "width": SIZE[1]}
    return {
        "info": {},
        "images": [{"id": id, "file_name": f"{id}.jpg", **frame} for id in range(1, images + 1)],
        "categories": [{"id": id, "name": f"class {id}"} for id in range(1, CLASSES + 1)],
        "annotations": objects,
    }, results


PEERS = {
    "pycocotools": (pycocotools.coco.COCO, pycocotools.cocoeval.COCOeval),
    "faster-coco-eval": (faster_coco_eval.COCO, faster_coco_eval.COCOeval_faster),
    "hotcoco": (hotcoco.COCO, hotcoco.COCOeval),
}


def peer_figures(peer, truth, results, kind, **options):
    """Return a peer's AP, AP50, AP75 and AP by size, from 0 to 100."""
    dataset, evaluator = PEERS[peer]
    with contextlib.redirect_stdout(io.StringIO()):
        labels = dataset(str(truth))
        iou_type = {"box": "bbox", "mask": "segm"}.get(kind, kind)
        scorer = evaluator(labels, labels.loadRes(str(results)), iou_type, **options)
        scorer.evaluate()
        scorer.accumulate()
        scorer.summarize()
    return [100 * figure for figure in scorer.stats[:6]]


def time_comparison(truth, results, folder):
    """Compare the results with their surer part. There are no photos, so nothing is drawn."""
    first, second = evaluate(results, truth), evaluate(results, truth, conf=0.3)
    print("| task | CPU seconds |\n|---|---|")
    for task, run in {
        "interval of mask AP": first.interval,
        "comparison of three measures": lambda: compare(first, second),
        "report": lambda: write_report(first, folder),
    }.items():
        start = time.process_time()
        run()
        print(f"| {task} | {time.process_time() - start:.2f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=5000)
    parser.add_argument("--predictions", type=int, default=30, help="in each image")
    parser.add_argument("--compare", action="store_true", help="time intervals and the report")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        truth, results = Path(folder, "truth.json"), Path(folder, "results.json")
        for path, content in zip(
            (truth, results), generate(options.images, options.predictions), strict=True
        ):
            path.write_text(json.dumps(content))
        if options.compare:
            time_comparison(truth, results, folder)
            return
        print("| measure | scorer | AP | seconds | times crispseg's |\n|---|---|---|---|---|")
        for kind, peers in ("mask", PEERS), ("boundary", ["faster-coco-eval"]):
            for scorer in "crispseg", *peers:
                gc.collect()
                start = time.perf_counter()
                if scorer == "crispseg":
                    ap = getattr(evaluate(results, truth, kinds=[kind]), kind).ap
                    ours = time.perf_counter() - start
                else:
                    ap = peer_figures(scorer, truth, results, kind)[0]
                seconds = time.perf_counter() - start
                print(
                    f"| {kind} | {scorer} | {ap:.6f} | {seconds:.1f} | {seconds / ours:.1f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
