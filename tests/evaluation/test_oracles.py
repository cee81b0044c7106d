"""Our figures equal the reference implementations' on the same files."""

import json
from dataclasses import astuple

import numpy as np
import pytest
from pycocotools import mask as coco_mask

from benchmarks.scoring import generate, peer_figures
from crispseg.evaluation import evaluate
from crispseg.structures import Mask


def write(tmp_path, truth, results):
    paths = tmp_path / "truth.json", tmp_path / "results.json"
    for path, content in zip(paths, (truth, results), strict=True):
        path.write_text(json.dumps(content))
    return paths


def assert_equal(paths, peer, kind, **options):
    figures = astuple(getattr(evaluate(paths[1], paths[0], kinds=[kind]), kind))[:6]
    expected = peer_figures(peer, *paths, kind, **options)
    assert 0 < expected[0] < 100
    assert figures == pytest.approx([None if value < 0 else value for value in expected])


def photo_like():
    truth, results = generate(images=16, predictions=25)
    truth["images"].reverse()
    for result in results:  # Ties across images, which the order of ids decides.
        result["score"] = round(result["score"], 1)
    return truth, results


def contested(seed):
    """Boxes on a coarse grid: piled up, with tied overlaps, and exactly on every threshold."""
    rng = np.random.default_rng(seed)

    def rectangle(image):
        box = (
            8 * np.hstack((rng.integers(0, 3, 2), rng.choice([3, 4, 5, 10, 12, 13], 2)))
        ).tolist()
        mask = Mask.from_crop(np.ones((box[3], box[2])), box[1], box[0], (128, 128))
        ids = {"image_id": image, "category_id": int(rng.integers(1, 3))}
        return ids | {"bbox": box, "area": mask.area, "segmentation": mask.to_rle()}

    objects = [rectangle(image) for image in (1, 2, 3) for _ in range(25)]
    truth = {
        "info": {},
        "images": [
            {"id": id, "file_name": f"{id}.jpg", "height": 128, "width": 128} for id in (1, 2, 3, 4)
        ],
        "categories": [{"id": id, "name": f"c{id}", "frequency": "f"} for id in (1, 2, 3)],
        "annotations": [
            o | {"id": id, "iscrowd": int(id % 30 == 0)} for id, o in enumerate(objects, 1)
        ],
    }
    counts = {1: 250, 2: 30, 4: 5}  # Over the cap, ordinary, and with nothing to find.
    results = [
        rectangle(image) | {"score": int(rng.integers(1, 20)) / 20}
        for image, count in counts.items()
        for _ in range(count)
    ]
    return truth, results


@pytest.mark.parametrize("seed", [None, 0, 1, 2])
@pytest.mark.parametrize(
    ("kind", "peer"),
    [("box", "pycocotools"), ("mask", "pycocotools"), ("boundary", "faster-coco-eval")],
)
def test_coco_rules(tmp_path, kind, peer, seed):
    truth, results = photo_like() if seed is None else contested(seed)
    if kind == "box":  # Given boxes, pycocotools sizes predictions by them for masks too.
        results = [r | {"bbox": coco_mask.toBbox(r["segmentation"]).tolist()} for r in results]
    assert_equal(write(tmp_path, truth, results), peer, kind)


def test_lvis_rules(tmp_path):
    truth, results = photo_like()
    rng = np.random.default_rng(0)
    for category in truth["categories"]:
        category["frequency"] = "f"
    for true in truth["annotations"]:
        true["iscrowd"] = 0
    for image in truth["images"]:
        present = {o["category_id"] for o in truth["annotations"] if o["image_id"] == image["id"]}
        image["neg_category_ids"] = [
            id for id in range(1, 81) if id not in present and rng.random() < 0.5
        ]
        image["not_exhaustive_category_ids"] = sorted(present)[:1]
    for result in results:  # So that mistakes outrank hits, and each rule shows in the figures.
        result["score"] = rng.random()
    assert_equal(write(tmp_path, truth, results), "faster-coco-eval", "mask", lvis_style=True)
