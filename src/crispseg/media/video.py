"""Video through PyAV: upright RGB frames in, H.264 out, each frame keeping its time."""

import os
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter
from numpy.typing import NDArray

from crispseg.errors import CrispsegError
from crispseg.media.images import ImageSource, read_image, turn_upright
from crispseg.media.tone_mapping import HDR_TRANSFERS, SdrConverter

# Named, because FFmpeg goes by a file's content, and would fetch what a playlist lists.
_CONTAINERS = {"format_whitelist": "mov,matroska,avi,mpegts,mpeg,asf,flv,ogg"}
_SLACK = 0.5  # Seconds by which a whole file may fall short of the duration that it states.
# With B-frames, MP4 would misstate the duration of a variable frame rate.
_X264 = {"preset": "veryfast", "crf": "20", "bf": "0"}
_BT709 = 1


@dataclass(frozen=True, eq=False)
class Frame:
    index: int
    """Counted from 0."""
    start: int
    duration: int
    tick: Fraction
    """The unit of `start` and `duration`, in seconds."""
    pixels: NDArray[np.uint8] = field(repr=False)
    """(height, width, 3) RGB, upright and read-only."""
    pixel_shape: Fraction = Fraction(1)
    """A pixel's width over its height, as a player shows it."""

    @property
    def time(self) -> float:
        """Seconds from the start of the video."""
        return float(self.start * self.tick)


def read_video(path: str | os.PathLike[str]) -> Generator[Frame]:
    """Yield each frame. A damaged file gives those that it can, and then a `CrispsegError`."""
    try:
        with (
            Path(path).open("rb") as file,
            av.open(file, "r", container_options=_CONTAINERS) as video,
        ):
            yield from _frames(video)
    except av.FFmpegError as error:
        problem = "it is truncated, damaged or not a video; copy it again"
        raise CrispsegError(f"cannot read {path}: {problem}") from error
    except (OSError, CrispsegError) as error:
        raise CrispsegError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from error


def _frames(video: Any) -> Iterator[Frame]:
    cover = av.stream.Disposition.attached_pic
    stream = next((x for x in video.streams.video if cover not in x.disposition), None)
    if stream is None or stream.codec_context is None:
        raise CrispsegError("it holds no video that can be decoded; it may be sound alone")
    tick, shape = stream.time_base, stream.sample_aspect_ratio or Fraction(1)
    usual = max(round(1 / ((stream.guessed_rate or 25) * tick)), 1)
    origin = round(Fraction(video.start_time or 0, av.time_base) / tick)
    converter, sdr_converter, last = VideoReformatter(), SdrConverter(), None
    for index, decoded in enumerate(_decoded(video, stream)):
        if last is None:
            orientation = _orientation(decoded)
            shape = 1 / shape if orientation >= 5 else shape
        start = -1 if decoded.pts is None else decoded.pts - origin
        if start <= (last.start if last else -1):  # Its time is missing or runs backwards.
            start = last.start + last.duration if last else 0
        sdr = sdr_converter.convert(decoded) if decoded.color_trc in HDR_TRANSFERS else decoded
        rgb = converter.reformat(sdr, format="rgb24").to_ndarray()
        pixels = turn_upright(np.ascontiguousarray(rgb), orientation)
        pixels.flags.writeable = False  # So that a result need not hold a copy.
        yield (last := Frame(index, start, decoded.duration or usual, tick, pixels, shape))


def _decoded(video: Any, stream: Any) -> Iterator[av.VideoFrame]:
    """Decode past any damage, and report it last. FFmpeg ends a cut file as it does a whole one."""
    count, reached, damaged = 0, 0.0, False
    for packet in video.demux():  # Sound too, since it may be what lasts longest.
        if (start := packet.dts if packet.pts is None else packet.pts) is not None:
            reached = max(reached, float((start + (packet.duration or 0)) * packet.time_base))
        if packet.stream is stream:
            damaged |= packet.is_corrupt
            try:
                frames = packet.decode()
            except av.InvalidDataError:
                frames, damaged = [], True
            count += len(frames)
            yield from frames
    if damaged or not count or reached < (video.duration or 0) / av.time_base - _SLACK:
        raise CrispsegError(f"it is truncated or damaged, and gave {count:,} frames; copy it again")


def _orientation(frame: av.VideoFrame) -> int:
    """The display matrix, which sends (x, y) to (ax + cy, bx + dy), as an EXIF orientation."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return 1
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    first, across, down = (5, c, b) if abs(b) > abs(a) else (1, a, d)
    return first + ((0, 3), (1, 2))[across < 0][down < 0]


@contextmanager
def write_video(path: str | os.PathLike[str]) -> Iterator[Callable[[Frame, ImageSource], None]]:
    """Yield `add(frame, picture)`, which shows a picture in an MP4 file at that frame's time."""
    converter = VideoReformatter()
    durations: dict[int, int] = {}

    def encode(picture: av.VideoFrame | None) -> None:
        for packet in video.streams.video[0].encode(picture):
            packet.duration = durations.pop(packet.pts)  # Or the last frame would have none.
            video.mux(packet)

    def add(frame: Frame, picture: ImageSource) -> None:
        pixels = read_image(picture)
        height, width = pixels.shape[:2]
        if height % 2 or width % 2:  # Players need 4:2:0 colour, which needs even sides.
            pixels = np.pad(pixels, ((0, height % 2), (0, width % 2), (0, 0)), "edge")
        stream = video.streams.video[0] if video.streams else _add_stream(video, frame, pixels)
        rgb = av.VideoFrame.from_numpy_buffer(pixels, "rgb24")
        yuv = converter.reformat(
            rgb,
            stream.codec_context.width,
            stream.codec_context.height,
            "yuv420p",
            dst_colorspace=Colorspace.ITU709,
            dst_color_range=ColorRange.MPEG,
        )
        yuv.pts, yuv.time_base, durations[frame.start] = frame.start, frame.tick, frame.duration
        encode(yuv)

    with ExitStack() as stack:
        # The prefix keeps a colon in the name from being taken for a protocol's.
        target = f"file:{Path(path).absolute()}"
        video: Any = stack.enter_context(av.open(target, "w", "mp4", {"movflags": "+faststart"}))
        try:
            yield add
            if video.streams:
                encode(None)
        except av.FFmpegError as error:
            raise OSError(error.errno, error.strerror) from error


def _add_stream(video: Any, frame: Frame, pixels: NDArray[np.uint8]) -> Any:
    rate = (1 / (frame.duration * frame.tick)).limit_denominator(1001) or Fraction(1)
    stream = video.add_stream("libx264", rate, _X264, time_base=frame.tick)
    codec = stream.codec_context
    codec.height, codec.width = pixels.shape[:2]
    codec.pix_fmt, codec.time_base = "yuv420p", frame.tick
    codec.sample_aspect_ratio = frame.pixel_shape
    codec.colorspace = codec.color_primaries = codec.color_trc = _BT709
    return stream
