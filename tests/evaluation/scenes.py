"""Small COCO files of squares, and a model that finds white pixels."""

import json

import numpy as np
from PIL import Image

from benchmarks.scoring import generate
from crispseg.structures import Instances, Mask

SIZE = (60, 80)
COCO_INFO = {"description": "COCO 2017"}
"""Marks `iscrowd` as meaning a crowd."""


def square(image=1, category=1, x=10, y=10, side=20, **fields):
    mask = Mask.from_crop(np.ones((side, side)), y, x, SIZE)
    return {"image_id": image, "category_id": category, "segmentation": mask.to_rle(), **fields}


def coco(objects, images=None, categories=None, **image_fields):
    frame = {"height": SIZE[0], "width": SIZE[1], **image_fields}
    return {
        "info": COCO_INFO,
        "images": [
            {"id": id, "file_name": name, **frame} for id, name in (images or {1: "a.png"}).items()
        ],
        "categories": [{"id": id, "name": name} for id, name in (categories or {1: "cat"}).items()],
        "annotations": [{"id": id} | entry for id, entry in enumerate(objects)],
    }


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))
    return path


def photo_set(folder):
    """Write two photos, each with a white square that is labelled a cat."""
    objects = [square(1, x=10), square(2, x=40)]
    write(folder / "labels.json", coco(objects, {1: "a.png", 2: "b.png"}))
    for name, entry in zip(("a.png", "b.png"), objects, strict=True):
        Image.fromarray(Mask.from_rle(entry["segmentation"]).to_array()).save(folder / name)
    return folder


class WhiteFinder:
    classes = ("dog", "cat")

    def __init__(self):
        self.confs = []

    def predict(self, image, conf):
        self.confs.append(conf)
        mask = Mask.from_array(image[..., 0] > 128)
        return Instances([mask.box], [0.9], [1], [mask], self.classes, mask.size)


def generated(folder, classes):
    """Write predictions and labels for twelve busy photos, with crowds and no equal scores."""
    truth, results = generate(images=12, predictions=20)
    for entry in truth["annotations"] + results:
        entry["category_id"] = entry["category_id"] % classes + 1
    truth["info"] = COCO_INFO
    for entry in truth["annotations"][::9]:
        entry["iscrowd"] = 1
    for index, result in enumerate(results):
        result["score"] += index * 1e-7
    return write(folder / "found.json", results), write(folder / "data/labels.json", truth)
