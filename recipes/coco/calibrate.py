"""Choose a packaged model's `style` and `quality_power` by mask AP, and its `conf` by F1."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

import cyclopts
import numpy as np
from msgspec import structs

from crispseg.datasets import read_dataset
from crispseg.evaluation import Predicted, Predictions, score
from crispseg.inference.boundary import refine
from crispseg.inference.coco_detector import BundledDetector
from crispseg.inference.prompts import coarse_masks, input_size
from crispseg.inference.pyramid import Pyramid
from crispseg.inference.runtimes import Runtime
from crispseg.inference.runtimes.graph import Graph
from crispseg.inference.suppression import apply_mask_nms
from crispseg.model_folder import SHIPPED, ModelFolder, get_settings_path, write_json
from crispseg.structures import Instances
from recipes.labels import read_photos

QUALITY_POWERS = (0.0, 0.25, 0.5, 0.75, 1.0)
MAX_DETECTION_COUNT = 50


def predict_grid(
    detector: BundledDetector, refiner: Graph, image: Pyramid, size: int, styles: Sequence[float]
) -> Iterator[tuple[tuple[float, float], Instances]]:
    """Yield the result for each (style, quality_power), from one call of the detector."""
    shape = input_size(image.size, size)
    detections = detector(image, shape, 0.1)
    boxes = detections.boxes.clip(0, 1)
    rows = np.flatnonzero((boxes[:, 2:] > boxes[:, :2]).all(1))[:MAX_DETECTION_COUNT]
    boxes, scores, labels = boxes[rows], detections.scores[rows], detections.labels[rows]
    for style in styles:
        prompts = shape, boxes, labels + 1, style
        patches, quality = coarse_masks(detector.head, detections.maps, image, *prompts)
        instances = Instances(
            boxes=boxes * np.float32(image.size[::-1] * 2),
            scores=scores,
            labels=labels,
            masks=tuple(refine(patches, image, refiner)),
            classes=detector.classes,
            size=image.size,
        )
        for power in QUALITY_POWERS:
            yield (style, power), apply_mask_nms(replace(instances, scores=scores * quality**power))


def main(
    name: Literal["base", "nano"],
    data: Path,
    *,
    directory: Path = SHIPPED,
    styles: tuple[float, ...] = (0.5, 1.0),
    precision: str | None = None,
) -> None:
    """Rewrite the settings of the model NAME, from the images of DATA that the mask heads held out.

    Every fully labeled image of that dataset is in train2017, so the detectors have seen these.
    """
    model_directory, runtime = ModelFolder.open(directory, name), Runtime.choose(None, precision)
    detector = BundledDetector(model_directory, runtime)
    refiner, settings = runtime.load(model_directory, "refiner"), model_directory.settings
    ids = {image.record["id"] for image in read_photos(data) if image.held_out}
    dataset = read_dataset(data)
    samples = [sample for sample in dataset.samples if sample.id in ids]
    predictions = defaultdict(list)
    for sample in samples:
        image = Pyramid(sample.pixels())
        for key, instances in predict_grid(detector, refiner, image, settings.size, styles):
            predictions[key].append(Predicted.from_instances(instances))
    results = {}
    for (style, power), predicted in predictions.items():
        scores = score(
            Predictions(detector.classes, predicted), dataset.classes, samples, "train", ["mask"]
        )
        results[style, power] = mask = scores.measures["mask"]
        print(f"style {style}, quality_power {power}: mask AP {mask.ap:.1f}, F1 {mask.best_f1}")
    (style, power), best = max(results.items(), key=lambda item: item[1].ap)
    if best.best_conf is None:
        raise SystemExit(f"{name} matched no object in {len(samples)} images")
    conf = round(best.best_conf, 2)
    print(f"{name}: style {style}, quality_power {power}, conf {conf}, on {len(samples)} images")
    settings = structs.replace(settings, conf=conf, style=style, quality_power=power)
    write_json(get_settings_path(directory, name), settings)


if __name__ == "__main__":
    cyclopts.run(main)
