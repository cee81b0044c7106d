"""Following objects from frame to frame, with the SORT tracker of Roboflow's `trackers`."""

from collections import Counter
from dataclasses import replace
from itertools import count

import numpy as np

from crispseg.extras import needing_packages
from crispseg.structures import Instances

MAX_FRAME_INTERVAL = 0.2
"""In seconds. The tracker drops a track one second after its last match, even between consecutive
frames, so a longer interval counts as this much and a track always survives four missed frames."""


class Tracker:
    """For one video. Classes are ignored, so a car that is once called a truck keeps its id."""

    def __init__(self) -> None:
        with needing_packages("tracking"):
            from trackers import SORTTracker
        from supervision import Detections  # trackers has imported it.

        self._detections, self._ids = Detections, count(1)
        self._previous_time: float | None = None
        self._tracker_time = 0.0
        self._label_counts: dict[int, Counter[int]] = {}
        # `conf` has already chosen the objects, so each one starts a track.
        self._tracker = SORTTracker(
            track_activation_threshold=0, minimum_consecutive_frames=1, minimum_iou_threshold=0.1
        )

    def follow(self, found: Instances, time: float) -> Instances:
        """Return a frame's objects with their ids, which count from 1. `time` is in seconds."""
        if self._previous_time is not None:
            self._tracker_time += min(time - self._previous_time, MAX_FRAME_INTERVAL)
        self._previous_time = time
        boxes = self._detections(found.boxes, confidence=found.scores)
        ids = self._tracker.update(boxes, timestamp=self._tracker_time).tracker_id
        assert ids is not None
        # The library would name a track in its second frame, and leave its first without an id.
        new = [track for track in self._tracker.tracks if track.tracker_id == -1]
        for row, track in zip((ids == -1).nonzero()[0], new, strict=True):
            ids[row] = track.tracker_id = next(self._ids)
        track_labels = self._update_majority_labels(ids.tolist(), found.labels.tolist())
        return replace(found, track_ids=ids.astype("int64"), track_labels=np.array(track_labels))

    def _update_majority_labels(self, track_ids: list[int], labels: list[int]) -> list[int]:
        """Count this frame's labels, and return each track's most frequent (the first on a tie)."""
        active_ids = (track.tracker_id for track in self._tracker.tracks)
        self._label_counts = {id: self._label_counts.get(id) or Counter() for id in active_ids}
        for track_id, label in zip(track_ids, labels, strict=True):
            self._label_counts[track_id][label] += 1
        return [self._label_counts[track_id].most_common(1)[0][0] for track_id in track_ids]
