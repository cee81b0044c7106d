"""A second opinion on each box: a linear classifier on ImageNet's features of its own pixels.

A detector needs many steps to learn what an object is not. This is fitted in seconds, and sees a
small object at the photo's own resolution.
"""

import timm
from torch import Tensor, nn

from crispseg.models.backbones.mobilenet import TIMM_NAME
from crispseg.models.layers import Foldable, Normalize


class Judge(Foldable):
    """(M, S, S, 3) RGB in 0..255 to (M, 1 + K) probabilities, of which the first is "no object"."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.normalize = Normalize()
        self.body = timm.create_model(TIMM_NAME, num_classes=0)
        self.classes = nn.Linear(1280, 1 + classes)
        for weight in self.classes.parameters():
            nn.init.zeros_(weight)

    def describe(self, pixels: Tensor) -> Tensor:
        return self.body(self.normalize(pixels))

    def forward(self, pixels: Tensor) -> Tensor:
        return self.classes(self.describe(pixels)).softmax(1)
