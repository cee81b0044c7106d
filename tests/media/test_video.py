from fractions import Fraction
from itertools import islice

import av
import numpy as np
import pytest

from crispseg import CrispsegError
from crispseg.media.video import Frame, read_video, write_video
from tests.clips import picture, play, write_clip


def copy(source, target):
    with write_video(target) as add:
        for frame in read_video(source):
            add(frame, frame.pixels)
    return play(target)


def alike(first, second):
    return first.shape == second.shape and ((first > 128) != (second > 128)).mean() < 0.002


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
def test_a_display_matrix_is_applied_exactly_once(degrees, mirrored, tmp_path):
    clip = write_clip(tmp_path / "a.mp4", [0, 40], turn=(degrees, mirrored))
    upright = np.rot90(picture(0), degrees // 90)[:, :: -1 if mirrored else 1]
    assert alike(next(read_video(clip)).pixels, upright)
    (first, _), *_ = copy(clip, tmp_path / "b.mp4")
    assert alike(first.to_ndarray(format="rgb24"), upright)
    assert first.rotation == 0


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_a_variable_frame_rate_keeps_its_times(name, tmp_path):
    clip = write_clip(tmp_path / name, [0, 10, 43, 500, 517, 1900], last=250)
    _, times, duration = play(clip)
    assert [frame.time for frame in read_video(clip)] == times == [0, 0.01, 0.043, 0.5, 0.517, 1.9]
    assert copy(clip, tmp_path / "b.mp4")[1:] == (times, duration)


@pytest.mark.parametrize(("size", "even"), [((47, 63), (48, 64)), ((1, 1), (2, 2))])
def test_odd_sides_are_read_as_they_are_and_padded_for_players(size, even, tmp_path):
    clip = write_clip(tmp_path / "a.mp4", size=size)
    assert {frame.pixels.shape[:2] for frame in read_video(clip)} == {size}
    frames, *_ = copy(clip, tmp_path / "b.mp4")
    assert [(x.height, x.width, x.format.name) for x in frames] == [(*even, "yuv420p")] * 8
    assert alike(frames[3].to_ndarray(format="rgb24")[: size[0], : size[1]], picture(3, size))


def test_colours_and_the_shape_of_pixels_survive_a_change_of_size(tmp_path):
    colour = (200, 90, 30)
    with write_video(tmp_path / "a:b.mp4") as add:
        for index, side in enumerate((32, 16)):
            pixels = np.full((side, side, 3), colour, np.uint8)
            add(Frame(index, index, 1, Fraction(1, 25), pixels, Fraction(4, 3)), pixels)
    frames = list(read_video(tmp_path / "a:b.mp4"))
    assert [(x.pixels.shape, x.pixel_shape) for x in frames] == [((32, 32, 3), Fraction(4, 3))] * 2
    assert all(np.abs(x.pixels - np.array(colour)).max() <= 4 for x in frames)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_a_truncated_file_gives_its_frames_and_then_an_error(name, tmp_path):
    noise = np.random.default_rng(0).integers(0, 255, (20, 48, 64, 3), np.uint8)
    clip = write_clip(tmp_path / name, range(0, 2000, 100), draw=lambda index, _: noise[index])
    clip.write_bytes(clip.read_bytes()[: clip.stat().st_size // 2])
    frames = read_video(clip)
    assert len(list(islice(frames, 8))) == 8
    with pytest.raises(CrispsegError, match="truncated"):
        list(frames)


def test_tags_in_another_encoding_do_no_harm(tmp_path):
    content = write_clip(path := tmp_path / "a.mp4").read_bytes()
    assert b"Lavf" in content and b"VideoHandler" in content
    path.write_bytes(content.replace(b"Lavf", b"caf\xe9").replace(b"VideoH", b"Vid\xe9oH"))
    assert len(list(read_video(path))) == 8


def test_sound_alone_is_refused(tmp_path):
    with av.open(tmp_path / "a.mp4", "w") as file:
        stream = file.add_stream("aac", 8000, layout="mono")
        sound = av.AudioFrame.from_ndarray(np.zeros((1, 2048), np.float32), "fltp", "mono")
        sound.sample_rate = 8000
        file.mux(stream.encode(sound) + stream.encode(None))
    with pytest.raises(CrispsegError, match="sound alone"):
        next(read_video(tmp_path / "a.mp4"))


@pytest.mark.parametrize("text", ["", "words", "ffconcat version 1.0\nfile real.mp4\n", None])
def test_what_is_no_video_is_refused_and_a_playlist_is_not_followed(text, tmp_path):
    write_clip(tmp_path / "real.mp4")
    if text is not None:
        (tmp_path / "a.mp4").write_text(text)
    with pytest.raises(CrispsegError, match=r"cannot read .*a\.mp4"):
        next(read_video(tmp_path / "a.mp4"))
