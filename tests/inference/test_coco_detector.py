import numpy as np
import pytest
import torch
from torchvision.ops import batched_nms

from crispseg.inference import coco_detector
from crispseg.inference.coco_detector import NMS_IOU, select_detections


def make_candidates():
    random = np.random.default_rng(0)
    corners = random.uniform(0, 20, (200, 2))
    boxes = np.hstack([corners, corners + random.uniform(20, 40, (200, 2))]).astype(np.float32)
    return random.random((200, 3), np.float32), boxes


def test_selection_equals_torchvision_nms():
    scores, boxes = make_candidates()
    rows, classes = np.nonzero(scores >= 0.5)
    candidates = map(torch.tensor, (boxes[rows], scores[rows, classes], classes))
    expected = batched_nms(*candidates, NMS_IOU).numpy()
    locations, labels, is_truncated = select_detections(scores, boxes, 0.5)
    assert locations.tolist() == rows[expected].tolist()
    assert labels.tolist() == classes[expected].tolist()
    assert len(set(locations.tolist())) < len(locations) < len(rows)
    assert not is_truncated
    assert not len(select_detections(scores, boxes, 1)[0])


@pytest.mark.parametrize("limit", ["MAX_CANDIDATE_COUNT", "MAX_DETECTION_COUNT"])
def test_each_limit_keeps_the_best_and_sets_is_truncated(monkeypatch, limit):
    expected = select_detections(*make_candidates(), 0.5)[0]
    monkeypatch.setattr(coco_detector, limit, 5)
    locations, _, is_truncated = select_detections(*make_candidates(), 0.5)
    assert is_truncated
    assert 0 < len(locations) <= 5
    assert locations.tolist() == expected[: len(locations)].tolist()
