import csv
import json
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import crispseg.inference
from crispseg import Instances, Mask
from crispseg.inference import Job
from crispseg.visualization.overlay import PALETTE
from tests.clips import picture, play, write_clip
from tests.stubs import Blobs, blob_model, command

TIMES = [0, 40, 50, 130, 160, 300]


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.setattr(crispseg.inference, "load", lambda *_, **__: blob_model())
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    write_clip(tmp_path / "in/a.mp4", TIMES).rename("in/a.MP4")


def lines(stem="a"):
    return [json.loads(x) for x in Path(f"o/frames/{stem}.jsonl").read_text().splitlines()]


def test_a_folders_video_gives_an_overlay_and_a_line_a_frame(capsys):
    Image.fromarray(picture(0)).save("in/a.png")
    assert command("predict", "in", "--out", "o") == 0
    assert "a.MP4: 6 frames, 10 objects" in capsys.readouterr().out
    frames, *timing = play(Path("o/overlays/a.mp4"))
    assert timing == list(play(Path("in/a.MP4"))[1:])
    assert frames[0].to_ndarray(format="rgb24")[10, 10, 1] > 30  # The red square is tinted.
    assert [(x["frame"], x["time"]) for x in lines()] == [
        (n, t / 1000) for n, t in enumerate(TIMES)
    ]
    red, blue = lines()[3]["objects"]
    assert (red["name"], blue["category_id"], red["bbox"]) == ("red", 9, [10, 4, 12, 12])
    assert Mask.from_rle(blue["segmentation"]) == Mask.from_array(picture(3)[..., 2])
    assert len(json.loads(Path("o/predictions.json").read_text())["images"]) == 1
    assert Path("o/overlays/a.jpg").exists()
    assert (Job("in").videos, Job(".", videos=True).videos) == ([], [Path("in/a.MP4")])


def test_tracked_objects_keep_their_ids_from_their_first_frame(capsys):
    assert command("predict", "in", "--track", "--format", "csv", "--out", "o") == 0
    assert "2 tracks" in capsys.readouterr().out
    pairs = [(x["name"], x["track_id"]) for line in lines() for x in line["objects"]]
    assert pairs == [("red", 1)] * 2 + [("red", 1), ("blue", 2)] * 4
    rows = list(csv.DictReader(Path("o/frames/a.csv").read_text("utf-8-sig").splitlines()))
    assert [(row["class"], int(row["track_id"])) for row in rows] == pairs
    assert (rows[-1]["frame"], rows[-1]["time"]) == ("5", "0.3")


def test_an_id_outlasts_empty_frames_and_a_newcomer_gets_another(tmp_path):
    def draw(index, size):
        return picture(index, size) * np.uint8(index not in (0, 2, 3))

    clip = write_clip(tmp_path / "b.mp4", draw=draw)
    ids = [x.track_ids.tolist() for _, x in blob_model().predict_video(clip, track=True)]
    assert ids == [[], [1], [], [], *[[1, 2]] * 4]


def test_an_id_decides_the_colour_and_is_written_and_indexed():
    found = blob_model().predict(np.pad(picture(3), ((60, 60), (90, 90), (0, 0))))
    drawn = []
    for id in 3, 3 + len(PALETTE):
        tracked = Instances(**vars(found) | {"track_ids": [id, 7]})
        drawn.append(np.array(tracked.draw()))
        assert tuple(drawn[-1][64, 106]) == PALETTE[3]
    assert (drawn[0] != drawn[1]).any()  # The tag alone differs.
    assert Instances.from_supervision(tracked[1].to_supervision()).track_ids.tolist() == [7]


def test_tracking_says_what_it_lacks(monkeypatch):
    assert "give one" in command("predict", "a.png", "--track")
    monkeypatch.setitem(sys.modules, "trackers", None)
    assert "pip install" in command("predict", "in", "--track")


def test_bad_videos_are_named_and_their_frames_and_the_others_saved(tmp_path, capsys):
    noise = np.random.default_rng(0).integers(0, 99, (20, 48, 64, 3), np.uint8)
    cut = write_clip(tmp_path / "in/cut.mp4", range(0, 800, 40), draw=lambda n, _: noise[n])
    cut.write_bytes(cut.read_bytes()[: cut.stat().st_size // 2])
    Path("in/0.mov").touch()
    assert command("predict", "in", "--out", "o") == 1
    assert [x.split(":")[1][-5:] for x in capsys.readouterr().err.splitlines()] == [
        "0.mov",
        "t.mp4",
    ]
    assert 8 <= len(lines("cut")) == len(play(Path("o/overlays/cut.mp4"))[0]) < 20
    assert sorted(x.name for x in Path("o").glob("[!.]*/[!.]*")) == [
        *("a.jsonl", "a.mp4", "cut.jsonl", "cut.mp4")
    ]


def test_a_stopped_video_plays_and_is_done_again_on_resuming(monkeypatch):
    class Stopping(Blobs):
        def __call__(self, *arguments):
            if self.calls == 4:
                raise KeyboardInterrupt
            return super().__call__(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(crispseg.inference, "load", lambda *_, **__: blob_model(Stopping()))
        assert command("predict", "in", "--out", "o") == 130
    assert len(lines()) == len(play(Path("o/overlays/a.mp4"))[0]) == 4
    assert command("predict", "in", "--out", "o", "--resume") == 0
    assert len(lines()) == 6


def test_a_users_video_is_never_replaced(capsys):
    Path("o/overlays").mkdir(parents=True)
    Path("o/overlays/a.mp4").write_text("mine")
    assert command("predict", "in", "--out", "o") == 1
    assert "was kept" in capsys.readouterr().err
    assert Path("o/overlays/a.mp4").read_text() == "mine"
