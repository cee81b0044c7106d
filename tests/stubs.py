"""Models with no network, for tests of what surrounds one. Run it as the command line."""

import os
import signal
import sys

import cv2
import numpy as np

import crispseg
import crispseg.inference
from crispseg import Instances, Mask
from crispseg.cli import main
from crispseg.inference import Model
from crispseg.inference.runtimes import Runtime


class Blobs:
    """A pipeline that takes each patch of bright red, green or blue for an object."""

    classes, category_ids, conf, size = ("red", "=green", "blue"), (1, 5, 9), 0.5, 64

    def __init__(self):
        self.calls = 0

    def __call__(self, photo, conf, wanted):
        self.calls += 1
        if str(self.calls) == os.environ.get("KILL_AT"):
            os.kill(os.getpid(), signal.SIGKILL)
        masks, labels = [], []
        for label in wanted:
            count, parts = cv2.connectedComponents((photo[0][..., label] > 128).view(np.uint8))
            masks += [Mask.from_array(parts == part) for part in range(1, count)]
            labels += [label] * (count - 1)
        scores = [0.5 + 0.4 * mask.area / (mask.area + 100) for mask in masks]
        return Instances([x.box for x in masks], scores, labels, masks, self.classes, photo.size)


class BoxFiller:
    """A refiner whose mask is the box, less its first row."""

    precision, calls = "float32", 0

    def refine(self, pixels, given, crf):
        self.calls += 1
        boxes = given.boxes.astype(int)
        masks = [
            Mask.from_crop(np.ones((d - b - 1, c - a)), b + 1, a, given.size)
            for a, b, c, d in boxes
        ]
        return Instances(**vars(given) | {"masks": masks, "source": pixels})


def blob_model(pipeline=None):
    return Model(pipeline or Blobs(), Runtime("cpu", "float32"))


def command(*arguments):
    """Return the exit status: a number, or the error's line."""
    try:
        main([*map(str, arguments)])
    except SystemExit as stop:
        return stop.code or 0
    return 0


if __name__ == "__main__":
    crispseg.load = crispseg.inference.load = lambda *_, **__: blob_model()
    crispseg.inference.load_refiner = lambda *_, **__: BoxFiller()
    for line in sys.argv[1:]:  # Several commands, so that the processes start only once.
        print(f"status {command(*line.split())}\n", end="")
    print(f"torch {'torch' in sys.modules}\n", end="")
