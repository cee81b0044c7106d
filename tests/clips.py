"""Tiny videos of moving squares."""

from fractions import Fraction

import av
import numpy as np

TICK = Fraction(1, 1000)


def picture(index, size=(48, 64)):
    """A red square that moves right, and from frame 2 a blue one that moves left."""
    pixels = np.zeros((*size, 3), np.uint8)
    pixels[4:16, 4 + 2 * index : 16 + 2 * index, 0] = 255
    pixels[26:42, 44 - 2 * index : 60 - 2 * index, 2] = 255 * (index >= 2)
    return pixels


def write_clip(path, times=range(0, 320, 40), size=(48, 64), turn=None, draw=picture, last=40):
    """`times` are in milliseconds. `turn` is PyAV's (degrees anticlockwise, hflip)."""
    lengths = dict(zip(times, np.diff([*times, times[-1] + last]).tolist(), strict=True))
    options = {"movflags": "+faststart"} if path.suffix == ".mp4" else {}
    with av.open(f"file:{path}", "w", options=options) as video:
        stream = video.add_stream("libx264", 25, {"qp": "0"}, time_base=TICK)
        codec = stream.codec_context
        (codec.height, codec.width), codec.pix_fmt, codec.time_base = size, "yuv444p", TICK
        if turn:
            stream.set_display_rotation(*turn)
        frames = [av.VideoFrame.from_ndarray(draw(n, size), "rgb24") for n in range(len(times))]
        for frame, time in zip(frames, times, strict=True):
            frame.pts, frame.time_base = time, TICK
        for frame in *frames, None:
            for packet in stream.encode(frame):
                packet.duration = lengths[packet.pts]
                video.mux(packet)
    return path


def play(path):
    """What a player is given: the frames as stored, their times, and the duration."""
    with av.open(f"file:{path.absolute()}") as video:
        frames = list(video.decode(video=0))
        return frames, [round(frame.time, 4) for frame in frames], video.duration / av.time_base
