import pytest

from crispseg import Instances
from crispseg.inference.tracking import Tracker
from crispseg.structures.foreign import empty_masks

pytest.importorskip("trackers")


def make_detections(left, labels):
    """Return one 30-pixel box for each label, in a column."""
    boxes = [(left, 50 * row, left + 30, 50 * row + 30) for row in range(len(labels))]
    masks = empty_masks(len(labels), (100, 200))
    return Instances(boxes, [0.9] * len(labels), labels, masks, ("car", "truck"), (100, 200))


@pytest.mark.parametrize("interval", [0.04, 0.5, 1, 2, 3600])
def test_ids_hold_at_any_frame_rate_and_across_a_missed_frame(interval):
    tracker = Tracker()
    for index in range(12):
        labels = [0] if index == 5 else [0, 1]
        tracked = tracker.follow(make_detections(8 * index, labels), interval * index)
        assert tracked.track_ids.tolist() == [1, 2][: len(labels)]


def test_a_track_reports_its_majority_class():
    tracker, labels = Tracker(), [1, 0, 0, 0, 1, 0]
    frames = [tracker.follow(make_detections(0, [x]), n / 25) for n, x in enumerate(labels)]
    assert [frame.labels[0] for frame in frames] == labels
    assert [frame[0].track_labels[0] for frame in frames] == [1, 1, 0, 0, 0, 0]
    assert tracker.follow(make_detections(0, []), 1).track_labels.tolist() == []
