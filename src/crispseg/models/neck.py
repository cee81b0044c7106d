"""A light feature pyramid between a backbone and the mask head."""

from collections.abc import Sequence

from torch import Tensor, nn

from crispseg.models.layers import Conv, Merge

CHANNELS = (32, 64, 128)


class Neck(nn.Module):
    """Backbone maps at strides 4 to 32, to three maps at strides 4, 8 and 16."""

    def __init__(self, inputs: Sequence[int]) -> None:
        super().__init__()
        self.top = Conv(inputs[3], 128, 1)
        self.deep = Merge(128, inputs[2], CHANNELS[2])
        self.middle = Merge(CHANNELS[2], inputs[1], CHANNELS[1])
        self.fine = Merge(CHANNELS[1], inputs[0], CHANNELS[0])

    def forward(self, maps: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        deep = self.deep(self.top(maps[3]), maps[2])
        middle = self.middle(deep, maps[1])
        return self.fine(middle, maps[0]), middle, deep
