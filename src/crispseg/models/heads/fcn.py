"""Mask R-CNN's mask head (He et al. 2017), in torchvision's layers."""

from torch import Tensor, nn
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads

from crispseg.models.layers import ClassLogits


class Fcn(nn.Module):
    """(M, C, 14, 14) crops and (M,) labels to (M, 1, 28, 28) logits."""

    def __init__(self, channels: int, width: int, classes: int, norm: bool) -> None:
        super().__init__()
        self.convs = MaskRCNNHeads(channels, [width] * 4, 1, nn.BatchNorm2d if norm else None)
        self.enlarge = nn.ConvTranspose2d(width, width, 2, 2)
        self.classes = ClassLogits(width, classes)
        nn.init.kaiming_normal_(self.enlarge.weight, mode="fan_out")

    def forward(self, crops: Tensor, labels: Tensor) -> Tensor:
        return self.classes(self.enlarge(self.convs(crops)).relu(), labels)
