"""Time a whole `predict(path)` beside Ultralytics' YOLO26-seg and torchvision's Mask R-CNN.

    pip install ultralytics
    python benchmarks/predict.py IMAGES [--model M] [--every N] [--baselines TEXT]

The baselines have random weights, so each is forced to decode as many masks for an image as
crispseg returns. Each runs in its own process, since Ultralytics changes the thread counts, and
they alternate so that a change in the machine's load affects all alike.
"""

import argparse
import os
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from itertools import batched
from multiprocessing import get_context
from pathlib import Path

import numpy as np

IMAGES_PER_ROUND = 18
Predictor = Callable[[Path, int], int]
"""From an image and the requested number of masks, to the number returned."""


def build_crispseg(model_name: str | None) -> Predictor:
    import crispseg

    model = crispseg.load(model_name, device="cpu")
    return lambda path, _: len(model.predict(path))


def build_yolo(
    name: str, _: str | None, all_cores: bool = False, export_options: dict | None = None
) -> Predictor:
    os.environ.update(YOLO_OFFLINE="true", YOLO_VERBOSE="false", OPENVINO_TELEMETRY_OPTOUT="1")
    import torch
    from ultralytics import YOLO

    model = YOLO(f"{name}.yaml")
    if export_options is not None:
        os.chdir(tempfile.mkdtemp())
        model = YOLO(model.export(format="openvino", **export_options), task="segment")

    def predict_masks(path: Path, mask_count: int) -> int:
        if all_cores:
            torch.set_num_threads(os.process_cpu_count() or 1)
        conf = 1e-9 if mask_count else 0.99
        options = {"device": "cpu", "verbose": False, "max_det": max(mask_count, 1)}
        # It drops empty masks after decoding them, so fewer than `mask_count` may be returned.
        return len(model.predict(path, conf=conf, **options)[0])

    return predict_masks


def build_mask_rcnn(_: str | None) -> Predictor:
    import torch
    from torchvision.io import decode_image
    from torchvision.models.detection import maskrcnn_resnet50_fpn

    torch.manual_seed(0)
    model = maskrcnn_resnet50_fpn(weights=None, weights_backbone=None, box_score_thresh=0).eval()

    @torch.inference_mode()
    def predict_masks(path: Path, mask_count: int) -> int:
        model.roi_heads.detections_per_img = mask_count
        return len(model([decode_image(str(path), "RGB") / 255])[0]["masks"] > 0.5)

    return predict_masks


YOLO_MODES = {
    "stock": {},
    "all cores": {"all_cores": True},
    "OpenVINO": {"export_options": {}},
    "OpenVINO, dynamic shapes": {"export_options": {"dynamic": True}},
}
BUILDERS: dict[str, Callable[[str | None], Predictor]] = {
    "crispseg": build_crispseg,
    **{
        f"YOLO26{scale}-seg, {mode}": partial(build_yolo, f"yolo26{scale}-seg", **options)
        for scale in "sn"
        for mode, options in YOLO_MODES.items()
    },
    "Mask R-CNN": build_mask_rcnn,
}


@cache
def get_predictor(name: str, model_name: str | None, warmup_image: Path) -> Predictor:
    predictor = BUILDERS[name](model_name)
    predictor(warmup_image, 1)
    return predictor


def time_predictions(
    name: str, model_name: str | None, warmup_image: Path, requests: list[tuple[Path, int]]
) -> list[tuple[int, float]]:
    """Return each image's mask count and seconds."""
    predictor, results = get_predictor(name, model_name, warmup_image), []
    for request in requests[:1] if name == "Mask R-CNN" else requests:  # It takes seconds.
        start = time.perf_counter()
        results.append((predictor(*request), time.perf_counter() - start))
    return results


def main() -> None:
    from crispseg.media import find_images

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("--model", help="by default the default model")
    parser.add_argument("--every", type=int, default=1, help="use only every Nth image")
    parser.add_argument("--baselines", default="", help="run only those with this in their name")
    arguments = parser.parse_args()
    paths = find_images(arguments.images.absolute())[:: arguments.every]
    names = [name for name in BUILDERS if name == "crispseg" or arguments.baselines in name]
    workers = {name: ProcessPoolExecutor(1, get_context("spawn")) for name in names}
    results = defaultdict(list)
    for batch in batched(paths, IMAGES_PER_ROUND, strict=False):
        mask_counts = [0] * len(batch)
        for name, worker in workers.items():
            requests = list(zip(batch, mask_counts, strict=True))
            rows = worker.submit(
                time_predictions, name, arguments.model, paths[0], requests
            ).result()
            results[name] += rows
            if name == "crispseg":
                mask_counts = [count for count, _ in rows]
    print(f"{len(paths)} images\n| model | masks per image | latency, ms | ratio to crispseg |")
    reference_seconds = np.mean(results["crispseg"], 0)[1]
    for name, worker in workers.items():
        worker.shutdown()
        count, seconds = np.mean(results[name], 0)
        print(
            f"| {name} | {count:.1f} | {1000 * seconds:.0f} | {seconds / reference_seconds:.2f} |"
        )


if __name__ == "__main__":
    main()
