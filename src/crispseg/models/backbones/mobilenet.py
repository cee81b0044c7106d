"""MobileNetV3-Large (Howard et al. 2019): cheap features for boxes that DETR did not find."""

import timm
from torch import Tensor, nn

from crispseg.models.layers import Foldable, Normalize

TIMM_NAME = "mobilenetv3_large_100.ra_in1k"


class MobileNet(Foldable):
    """(N, H, W, 3) RGB in 0..255 to maps at strides 4, 8, 16 and 32."""

    channels = (24, 40, 112, 160)
    gain = 1 / 8
    """Brings the shipped weights' maps to a spread of about one."""

    def __init__(self, imagenet: bool = False) -> None:
        super().__init__()
        source = timm.create_model(TIMM_NAME, pretrained=imagenet)
        parts = dict(source.named_children())
        blocks = list(parts["blocks"].children())
        self.normalize = Normalize()
        # The last block only widens the features for a classifier, and is left out.
        groups = (
            [parts["conv_stem"], parts["bn1"], *blocks[:2]],
            blocks[2:3],
            blocks[3:5],
            blocks[5:6],
        )
        self.stages = nn.ModuleList(nn.Sequential(*group) for group in groups)

    def forward(self, pixels: Tensor) -> list[Tensor]:
        maps = [self.normalize(pixels)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        return maps[1:]
