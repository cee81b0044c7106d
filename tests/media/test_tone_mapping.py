import av
import numpy as np
import pytest

from crispseg.media.video import read_video

COLORS = np.array([(190, 60, 40), (60, 170, 70), (50, 70, 190), (120, 120, 120)])
BT709_TO_BT2020 = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]
BT2020_LUMA = np.array([0.2627, 0.6780, 0.0593])


def encode_pq(nits):
    power = (nits / 10_000) ** 0.1593017578125
    return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375


def encode_hlg(nits):
    scene = nits / 1000 * (nits @ BT2020_LUMA / 1000)[:, None] ** (1 / 1.2 - 1)
    logarithmic = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-6)) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), logarithmic)


@pytest.mark.parametrize(("transfer", "encode"), [(16, encode_pq), (18, encode_hlg)])
def test_hdr_video_gives_the_sdr_colors_that_it_was_made_from(tmp_path, transfer, encode):
    signal = encode(203 * (COLORS / 255) ** 2.4 @ np.transpose(BT709_TO_BT2020))
    luma = signal @ BT2020_LUMA
    chroma = (signal[:, 2] - luma) / 1.8814, (signal[:, 0] - luma) / 1.4746
    planes = [64 + 876 * luma, *(512 + 896 * x for x in chroma)]
    frame = av.VideoFrame(128, 32, "yuv444p10le")
    for plane, values in zip(frame.planes, planes, strict=True):
        plane.update(np.tile(values.round().astype("<u2").repeat(32), 32).tobytes())
    with av.open(f"file:{tmp_path / 'a.mkv'}", "w") as video:
        stream = video.add_stream("ffv1", 25, width=128, height=32, pix_fmt="yuv444p10le")
        for target in stream.codec_context, frame:
            target.color_trc, target.color_range = transfer, 1
            target.color_primaries = target.colorspace = 9
        video.mux([*stream.encode(frame), *stream.encode(None)])
    (decoded,) = read_video(tmp_path / "a.mkv")
    assert np.abs(decoded.pixels[16, 16::32] - COLORS).max() <= 20
