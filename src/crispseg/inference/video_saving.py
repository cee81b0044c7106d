"""What is written for a video, a frame at a time: an overlay video, JSON lines and a table."""

import json
from collections.abc import Generator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from crispseg.background import in_background
from crispseg.datasets import Sample
from crispseg.datasets.formats.coco_writer import describe_object
from crispseg.errors import CrispsegError
from crispseg.inference.saving import Saver
from crispseg.media.table import COLUMNS, escape_formula, open_rows, table_rows
from crispseg.progress import track
from crispseg.structures import Instances

if TYPE_CHECKING:
    from crispseg.media.video import Frame


@dataclass
class SavedVideo:
    """What a job gives for a video, whose objects are too many to hold."""

    frames: int = 0
    objects: int = 0
    """Summed over the frames."""
    tracks: int = 0
    limited_frames: int = 0
    """The number of frames that reached the model's detection limit."""

    def summary(self) -> str:
        tracks = f", {self.tracks:,} tracks" if self.tracks else ""
        return f"{self.frames:,} frames, {self.objects:,} objects{tracks}"


def save_video(
    saver: Saver,
    path: Path,
    stem: str,
    results: Generator[tuple[Frame, Instances]],
    tracked: bool,
) -> SavedVideo:
    """Save every frame. If the video is damaged or the run is stopped, those so far are kept.

    They do not replace the files of an earlier run that saved more frames.
    """
    from crispseg.media.video import write_video

    def write(result: tuple[Frame, Instances]) -> Instances:
        frame, found = result
        time = round(frame.time, 6)
        line = {"frame": frame.index, "time": time, "objects": _objects(saver, found)}
        lines.write(json.dumps(line, separators=(",", ":")) + "\n")
        if add_rows:
            rows = enumerate(table_rows(str(path), found))
            tracks = {
                n: (id, escape_formula(name)) for n, (id, name) in enumerate(_get_tracks(found))
            }
            add_rows([(*row, frame.index, time, *tracks.get(index, ())) for index, row in rows])
        if add_picture:
            add_picture(frame, found.draw())
        return found

    def scratch(folder: str, suffix: str) -> Path:
        return files.enter_context(saver.folder.file(f"{saver.marked(folder)}/{stem}.{suffix}"))

    saved, stop, add_rows, add_picture = SavedVideo(), None, None, None
    with ExitStack() as files:
        lines = files.enter_context(scratch("frames", "jsonl").open("w", encoding="ascii"))
        if "csv" in saver.formats:
            columns = [*COLUMNS, "frame", "time", *["track_id", "track_class"] * tracked]
            add_rows = files.enter_context(open_rows(scratch("frames", "csv"), columns))
        if saver.overlay:
            add_picture = files.enter_context(write_video(scratch("overlays", "mp4")))
        try:
            with closing(results), closing(in_background(write, results)) as written:
                for found in track(written, "Frames"):
                    saved.frames += 1
                    saved.limited_frames += found.reached_detection_limit
                    saved.objects += len(found)
                    if found.track_ids is not None:
                        saved.tracks = int(found.track_ids.max(initial=saved.tracks))
        except (CrispsegError, KeyboardInterrupt) as error:
            if saved.frames <= _count_saved_frames(saver, stem):
                raise
            stop = error
    if stop:
        raise stop
    return saved


def _count_saved_frames(saver: Saver, stem: str) -> int:
    with suppress(OSError), (saver.folder.path / "frames" / f"{stem}.jsonl").open("rb") as file:
        return sum(1 for _ in file)
    return 0


def _objects(saver: Saver, found: Instances) -> list[dict[str, Any]]:
    objects = [
        {"name": found.classes[x.label]} | describe_object(x, saver.category_ids)
        for x in Sample.from_instances(found, Path(), "").objects
    ]
    for entry, (id, name) in zip(objects, _get_tracks(found), strict=False):
        entry |= {"track_id": id, "track_name": name}
    return objects


def _get_tracks(found: Instances) -> list[tuple[int, str]]:
    """Return each object's track id and the track's majority class; none if it is not tracked."""
    if found.track_ids is None:
        return []
    labels = found.labels if found.track_labels is None else found.track_labels
    return [(id, found.classes[x]) for id, x in zip(found.track_ids.tolist(), labels, strict=True)]
