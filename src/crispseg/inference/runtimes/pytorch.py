"""Graphs in PyTorch, for CUDA and MPS."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from crispseg.errors import CrispsegError
from crispseg.inference.runtimes.graph import Graph
from crispseg.models.half import exempt_last_layers
from crispseg.structures.windows import window_weights

BATCH_PIXELS = 2**21
"""The most pixels of input in one batch of photos, which bounds its memory."""


def usable_device(wanted: str | None) -> str:
    """Return `wanted` if it exists, or for None the best device there is."""
    devices = ["cuda"] * torch.cuda.is_available() + ["mps"] * torch.backends.mps.is_available()
    devices += ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if wanted is not None and wanted not in devices:
        raise CrispsegError(f"there is no device {wanted!r}; choose from {', '.join(devices)}")
    return wanted or devices[0]


class TorchGraph(Graph):
    """Its inputs may be tensors. Its last `maps` outputs stay on the device, as tensors."""

    batch, fixed = 128, False

    def __init__(self, network: nn.Module, device: str, half: bool = False, maps: int = 0) -> None:
        self._network, self._device = network.to(device), torch.device(device)
        self._half, self._maps = half, maps
        self._ready: list[tuple[NDArray, list]] = []
        if self._device.type != "cpu":
            self.finish = partial(finish_on_device, device)
        if half:
            exempt_last_layers(network)

    def __call__(self, *inputs: NDArray) -> list[NDArray]:
        for place, (pixels, outputs) in enumerate(self._ready):
            if np.array_equal(pixels, inputs[0]):
                del self._ready[place]
                return outputs
        return self._run(*inputs)

    def look_ahead(self, photos: Sequence[NDArray]) -> None:
        self._ready, by_shape = [], defaultdict(list)
        for pixels in photos:  # Padding them to one shape would change their results.
            by_shape[pixels.shape].append(pixels)
        for (_, height, width, _), alike in by_shape.items():
            most = max(BATCH_PIXELS // (height * width), 1)
            for batch in (alike[start : start + most] for start in range(0, len(alike), most)):
                try:
                    outputs = self._run(np.concatenate(batch))
                except torch.OutOfMemoryError:  # Each may still fit alone, in its turn.
                    return
                shares = (x.reshape(len(batch), -1, *x.shape[1:]) for x in outputs)
                self._ready += [(x, own) for x, *own in zip(batch, *shares, strict=True)]

    @torch.inference_mode()
    def _run(self, *inputs: NDArray | Tensor) -> list:
        tensors = [
            x if isinstance(x, Tensor) else torch.tensor(x, device=self._device) for x in inputs
        ]
        with torch.autocast(self._device.type, torch.float16) if self._half else nullcontext():
            outputs = [x.float() if x.is_floating_point() else x for x in self._network(*tensors)]
        copied = len(outputs) - self._maps
        arrays = [output.contiguous().cpu().numpy() for output in outputs[:copied]]
        if self._half and not all(np.isfinite(array).all() for array in arrays):
            raise CrispsegError("the model's values are too large for float16; use float32")
        return arrays + outputs[copied:]


def finish_on_device(
    device: str, rows: NDArray, grid: NDArray, columns: NDArray, level: float
) -> NDArray[np.bool_]:
    """What is sent follows the mask's sides, and only a byte a pixel comes back."""
    down, cells, across = (torch.tensor(x, device=device) for x in (rows, grid, columns))
    return (down @ cells @ across.T >= level).cpu().numpy()


def crop_on_device(level: Tensor, windows: NDArray, side: int) -> Tensor:
    """`crop_features` for a map on a device, where a few large products beat many small ones."""
    points, down, across = (torch.arange(n).to(level) for n in (side, *level.shape[1:]))
    crops = []
    for some in level.new_tensor(windows).split(TorchGraph.batch):  # To bound the strips' memory.
        left, top, right, bottom = some.unbind(1)
        strips = torch.einsum("kph,chw->kcpw", window_weights(top, bottom, points, down), level)
        columns = window_weights(left, right, points, across)
        crops.append(torch.einsum("kcpw,kqw->kcpq", strips, columns))
    return torch.cat(crops)
