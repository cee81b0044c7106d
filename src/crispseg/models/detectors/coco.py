"""The per-image network of the bundled COCO models: backbone, detector and the mask head's neck."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from crispseg.models.backbones.mobilenet import MobileNet
from crispseg.models.backbones.vit import VisionTransformer
from crispseg.models.detectors.distribution import (
    DistributionHead,
    PathAggregation,
    build_anchors,
    decode_boxes,
)
from crispseg.models.neck import Neck

CLASS_COUNT = 80
VARIANTS: dict[str, tuple[type[VisionTransformer | MobileNet], int]] = {
    "base": (VisionTransformer, 160),
    "nano": (MobileNet, 128),
}
"""Each model's backbone, and the width of its feature pyramid."""


class CocoDetector(nn.Module):
    """An image to (L, 80) scores, (L, 4) xyxy boxes in pixels and the neck's three feature maps."""

    def __init__(self, variant: str) -> None:
        super().__init__()
        backbone, width = VARIANTS[variant]
        self.backbone = backbone()
        at4, at8, at16, at32 = backbone.channels
        self.pyramid = PathAggregation((at8, at16, at32), width)
        self.head = DistributionHead(width, CLASS_COUNT)
        self.neck = Neck((at4, at8 + width, at16 + width, width))

    def convert_for_inference(self) -> None:
        """Change to the parameters that the bundled weights store, keeping the outputs."""
        if isinstance(self.backbone, VisionTransformer):
            self.backbone.convert_for_inference()

    def compute_features(self, images: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """Return the backbone's four feature maps and the pyramid's three."""
        features = self.backbone(images)
        return features, self.pyramid(features[1:])

    def compute_mask_features(
        self, features: Sequence[Tensor], levels: Sequence[Tensor]
    ) -> tuple[Tensor, ...]:
        """The backbone has kept the detail, and the pyramid has separated the instances."""
        at8, at16 = (torch.cat(pair, 1) for pair in zip(features[1:3], levels[:2], strict=True))
        return self.neck((features[0], at8, at16, levels[2]))

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        features, levels = self.compute_features(images)
        class_logits, distance_logits = self.head(levels)
        boxes = decode_boxes(distance_logits, *build_anchors(levels))
        mask_features = self.compute_mask_features(features, levels)
        return class_logits.flatten(0, 1).sigmoid(), boxes.flatten(0, 1), *mask_features
