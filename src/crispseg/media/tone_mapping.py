"""Conversion of HDR video frames to SDR, by FFmpeg's `scale` filter."""

from typing import Any

import av
import av.filter

HDR_TRANSFERS = (16, 18)
"""The transfer characteristics PQ and HLG, as ITU-T H.273 numbers them."""
# The perceptual intent keeps more highlights, but darkens and desaturates all other colors.
_SCALE_OPTIONS = "out_transfer=bt709:out_primaries=bt709:intent=relative_colorimetric"


class SdrConverter:
    """Converts one video's frames. It reuses its filter graph, whose 3D LUT is slow to build."""

    def __init__(self) -> None:
        self._graph: Any = None
        self._input_options = ""

    def convert(self, frame: av.VideoFrame) -> av.VideoFrame:
        """Return `frame` as BT.709 rgb24, with HDR reference white as white."""
        input_options = (
            f"video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base=1/1"
            f":colorspace={frame.colorspace}:range={frame.color_range}"
        )
        if input_options != self._input_options:
            graph = av.filter.Graph()
            graph.link_nodes(
                graph.add("buffer", input_options),
                graph.add("scale", _SCALE_OPTIONS),
                graph.add("format", "rgb24"),
                graph.add("buffersink"),
            ).configure()
            self._graph, self._input_options = graph, input_options
        self._graph.push(frame)
        return self._graph.pull()
