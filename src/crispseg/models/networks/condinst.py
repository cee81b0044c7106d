"""CondInst: FCOS, whose controller writes the weights of each object's mask head."""

from torch import Tensor
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

from crispseg.models.detectors.fcos import Fcos
from crispseg.models.fpn import Fpn
from crispseg.models.graphs import Input
from crispseg.models.heads.condinst import DynamicHead, MaskBranch, SemanticHead
from crispseg.models.networks.base import PHOTO, Network, floats, to_arrays, to_maps
from crispseg.options import CondInstOptions


class CondInst(Network):
    class_layers = ("*.classes.*",)

    def __init__(self, options: CondInstOptions, classes: int, pretrained: bool) -> None:
        super().__init__(options, classes, pretrained)
        channels, width, features = options.channels, options.branch_width, options.mask_channels
        coarser = LastLevelP6P7(channels, channels)
        self.fpn = Fpn(self.backbone.channels[1:], channels, self.backbone.gain, coarser)
        self.branch = MaskBranch(channels, width, options.branch_depth, features)
        self.head = DynamicHead(
            features, options.head_width, options.head_depth, options.coordinates
        )
        controls = self.head.convs.parameter_count
        self.fcos = Fcos(channels, options.tower_depth, classes, controls, (8, 16, 32, 64, 128))
        self.semantic = SemanticHead(channels, width, classes) if options.semantic_loss else None

    def pyramid(self, pixels: Tensor) -> list[Tensor]:
        """(N, H, W, 3) RGB to P3 to P7."""
        return self.fpn(self.backbone(pixels)[1:])

    def graphs(self) -> dict[str, tuple[Input, ...]]:
        theta, features = self.head.convs.parameter_count, self.options.mask_channels
        return {
            "image": (PHOTO,),
            "branch": tuple(floats(1, -n, -n, self.options.channels) for n in (16, 8, 4)),
            "masks": (floats(1, theta), floats(1, 2), floats(1), floats(1, features, -1, -1)),
        }

    def image_graph(self, pixels: Tensor) -> tuple[Tensor, ...]:
        maps = self.pyramid(pixels)
        dense = self.fcos(maps)
        found = (x.flatten(0, 1) for x in (dense.scores, dense.boxes, dense.theta))
        photos = pixels.shape[0]
        places = dense.points.repeat(photos, 1), dense.strides.repeat(photos)
        return *found, *places, *map(to_arrays, maps[:3])

    def branch_graph(self, *maps: Tensor) -> tuple[Tensor]:
        return (self.branch([to_maps(level) for level in maps]),)

    def masks_graph(
        self, theta: Tensor, points: Tensor, strides: Tensor, features: Tensor
    ) -> tuple[Tensor]:
        features = features.expand(theta.shape[0], -1, -1, -1)
        return (self.head(features, theta, points, strides)[:, 0],)
