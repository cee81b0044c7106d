"""Cut windows out of maps, for a whole batch at once and with gradients."""

import torch
from torch import Tensor

from crispseg.structures.windows import window_weights


def crop(maps: Tensor, windows: Tensor, side: int) -> Tensor:
    """Resample (N, C, H, W) maps in (N, K, 4) xyxy windows, given in cells, to (N·K, C, S, S).

    As two matrix products, its gradient needs none of RoIAlign's slow atomic additions.
    """
    count, channels, height, width = maps.shape
    left, top, right, bottom = windows.unbind(-1)
    points, down, across = (torch.arange(n, device=maps.device) for n in (side, height, width))
    rows = window_weights(top, bottom, points, down)
    columns = window_weights(left, right, points, across)
    strips = rows.flatten(1, 2) @ maps.permute(0, 2, 3, 1).reshape(count, height, -1)
    strips = strips.reshape(-1, side, width, channels).transpose(1, 2).flatten(2)
    crops = (columns.flatten(0, 1) @ strips).reshape(-1, side, side, channels)
    return crops.permute(0, 3, 2, 1)
