"""The published-detector pipeline, on stubs of its networks."""

from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from crispseg import Mask
from crispseg.inference.detectors import SharedDetr
from crispseg.inference.pipelines import prompted
from crispseg.model_folder import SHIPPED, ModelFolder
from crispseg.structures.coco_classes import COCO_CLASSES
from tests.stubs import blob_model

DIRECTORY = ModelFolder.open(SHIPPED)


class CollapsingDetr:
    """Detects each bright square as a person, and loses its confidence above 25, as DETR does."""

    call_count = 0

    def __call__(self, pixels):
        self.call_count += 1
        stats = cv2.connectedComponentsWithStats((pixels[0, ..., 0] > 128).view(np.uint8))[2]
        stats = stats[1:101, :4]
        scores, boxes = np.zeros((100, 91), np.float32), np.zeros((100, 4), np.float32)
        scores[: len(stats), 1] = 0.99 if len(stats) <= 25 else 0.6
        boxes[: len(stats)] = np.hstack([stats[:, :2], stats[:, :2] + stats[:, 2:]])
        return scores, boxes / np.float32(pixels.shape[2:0:-1] * 2)


@pytest.fixture
def pipeline(monkeypatch):
    def fill_boxes(boxes, image, _refiner):
        for left, top, right, bottom in np.rint(boxes * np.array(image.size[::-1] * 2)).astype(int):
            yield Mask.from_crop(np.ones((bottom - top, right - left)), top, left, image.size)

    monkeypatch.setattr(prompted, "coarse_masks", lambda *x: (x[4], np.ones(len(x[4]))))
    monkeypatch.setattr(prompted, "refine", lambda x, *y: fill_boxes(np.reshape(x, (-1, 4)), *y))
    detector = SharedDetr(DIRECTORY, SimpleNamespace(load=lambda *_: CollapsingDetr()), False)
    return prompted.Prompted(DIRECTORY.settings, detector, None, 320)


def make_grid(row_count, column_count):
    return np.tile(np.pad(np.full((16, 16), 255, np.uint8), 8), (row_count, column_count))


@pytest.mark.parametrize(("row_count", "column_count"), [(6, 10), (9, 14), (14, 16)])
def test_a_crowd_is_tiled_by_default(pipeline, row_count, column_count):
    predictions = blob_model(pipeline).predict(make_grid(row_count, column_count))
    assert len(predictions) == row_count * column_count
    assert not predictions.reached_detection_limit


def test_an_ordinary_image_takes_one_pass(pipeline):
    assert len(blob_model(pipeline).predict(make_grid(3, 4))) == 12
    assert pipeline.detector.graph.call_count == 1


def test_a_few_unresolved_objects_are_reported_without_tiles(pipeline):
    predictions = blob_model(pipeline).predict(make_grid(4, 7), conf=0.5)
    assert (len(predictions), predictions.reached_detection_limit) == (28, True)
    assert pipeline.detector.graph.call_count == 1


def test_a_crowd_that_tiles_cannot_resolve_is_reported(pipeline):
    predictions = blob_model(pipeline).predict(make_grid(8, 8)[::2, ::2])
    assert predictions[:1].reached_detection_limit


def test_voc_spellings_keep_their_coco_ids():
    spellings = {4: "motorbike", 5: "aeroplane", 63: "sofa", 64: "pottedplant", 67: "diningtable"}
    classes = tuple((COCO_CLASSES | spellings | {72: "tvmonitor"}).values())
    detector = SimpleNamespace(classes=classes, conf=0.5)
    pipeline = prompted.Prompted(DIRECTORY.settings, detector, None, 320)
    assert pipeline.category_ids == tuple(COCO_CLASSES)
    assert pipeline._hints.tolist() == list(range(1, 81))
