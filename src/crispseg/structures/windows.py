"""The geometry that the mask networks were trained with, shared by prediction and training."""

from typing import Any

WINDOW_SIDE = 64
"""The head sees each object's window as this many cells a side."""
FEATURE_SIDES = {4: 32, 8: 16, 16: 8}
"""The cells a side at which it sees the window of the feature map with each stride."""
JUDGE_SIDE = 128
"""`crisp`'s judge sees a box and its surroundings as this many pixels a side."""
TILE_SIDE = 48
"""The refiner's tiles have this many pixels a side."""
SPECTRUM_SIDE = 128
"""The deblurrer sees, and sets the gain of, this many frequencies a side."""
LOGIT_LIMIT = 8.0
"""Logits are clipped to this before refinement, so that a confident mistake can be undone."""
OUTSIDE = (124, 116, 104)
"""The colour beyond a photo's edge: ImageNet's mean, which the networks see as zero."""
HINTS = 81
"""The head may be told an object's COCO class, from 1. Hint 0 means any object."""


def margins(sides: Any) -> Any:
    """How far a window reaches past each end of a box's sides, in pixels of the network's input.

    Detectors err by a share of a large box and by a few pixels on a small one. `sides` is an
    array or a tensor.
    """
    return 0.1 * sides + 4


def window_weights(start: Any, stop: Any, points: Any, cells: Any) -> Any:
    """(..., points, cells) weights of a triangle filter that reads a map from `start` to `stop`.

    Like RoIAlign, it averages where a window has more cells than points. `points` and `cells` are
    ranges from 0. All four are arrays, or all tensors.
    """
    step = ((stop - start) / len(points))[..., None, None]
    reach = step.clip(min=1)
    centres = start[..., None, None] + (points[:, None] + 0.5) * step
    weights = (1 - abs(centres - (cells + 0.5)) / reach).clip(min=0)
    # Within the map the weights sum to one, and beyond it they fade to zero.
    return weights / weights.sum(-1)[..., None].clip(min=0.75 * reach)
