"""ResNet-50 (He et al. 2016) from blocks whose outputs can be quantised one by one."""

from torch import Tensor, nn
from torch.nn import functional as F

from crispseg.models.layers import Conv, Normalize


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.conv1 = Conv(inputs, width, 1)
        self.conv2 = Conv(width, width, 3, stride)
        self.conv3 = Conv(width, 4 * width, 1)
        self.shortcut: nn.Module = nn.Identity()
        if inputs != 4 * width:
            self.shortcut = Conv(inputs, 4 * width, 1, stride, relu=False)

    def forward(self, features: Tensor) -> Tensor:
        return self.conv3(self.conv2(self.conv1(features)), self.shortcut(features))


def _stage(inputs: int, width: int, depth: int, stride: int) -> nn.Sequential:
    rest = (Bottleneck(4 * width, width, 1) for _ in range(depth - 1))
    return nn.Sequential(Bottleneck(inputs, width, stride), *rest)


class ResNet50(nn.Module):
    """(N, H, W, 3) RGB in 0..255 to maps at strides 4, 8, 16 and 32."""

    channels = (256, 512, 1024, 2048)

    def __init__(self) -> None:
        super().__init__()
        self.normalize = Normalize()
        self.stem = Conv(3, 64, 7, 2)
        self.stages = nn.ModuleList(
            [
                _stage(64, 64, 3, 1),
                _stage(256, 128, 4, 2),
                _stage(512, 256, 6, 2),
                _stage(1024, 512, 3, 2),
            ]
        )

    def forward(self, pixels: Tensor) -> list[Tensor]:
        maps = [F.max_pool2d(self.stem(self.normalize(pixels)), 3, 2, 1)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        return maps[1:]
