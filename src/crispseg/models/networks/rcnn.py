"""Mask R-CNN, and RefineMask, which differs only in its mask head."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torchvision.ops.feature_pyramid_network import LastLevelMaxPool

from crispseg.errors import CrispsegError
from crispseg.models.detectors.rcnn import ANCHOR_CODER, BOX_CODER, BoxHead, Rpn
from crispseg.models.fpn import Fpn
from crispseg.models.graphs import Input
from crispseg.models.heads.refinemask import InstanceHead, SemanticHead, boundary, merge
from crispseg.models.heads.table import MASK_HEADS
from crispseg.models.networks.base import PHOTO, Network, floats, to_arrays, to_maps
from crispseg.options import FcnOptions, RcnnOptions, RefineMaskOptions


class Rcnn(Network):
    class_layers = ("box_head.predictor.*", "*.classes.*", "*.last.*")

    def __init__(self, options: RcnnOptions, classes: int, pretrained: bool) -> None:
        super().__init__(options, classes, pretrained)
        channels = options.channels
        self.fpn = Fpn(self.backbone.channels, channels, self.backbone.gain, LastLevelMaxPool())
        self.rpn = Rpn(channels, options.anchor_scale, options.geometry == "aligned")
        self.box_head = BoxHead(channels, options.box_width, classes)

    def pyramid(self, pixels: Tensor) -> list[Tensor]:
        """(N, H, W, 3) RGB to P2 to P6."""
        return self.fpn(self.backbone(pixels))

    def graphs(self) -> dict[str, tuple[Input, ...]]:
        rows, channels = min(self.options.proposals, 250), self.options.channels
        return {
            "image": (PHOTO,),
            "boxes": (floats(rows, 7, 7, channels), floats(rows, 4)),
            "masks": (floats(1, 14, 14, channels), ((1,), torch.int64)),
        }

    def image_graph(self, pixels: Tensor) -> tuple[Tensor, ...]:
        """Five levels' (A,) logits, their (A, 4) proposals, and P2 to P5."""
        maps = self.pyramid(pixels)
        levels = self.rpn(maps)
        boxes = [
            ANCHOR_CODER.decode_single(x.deltas.flatten(0, 1), x.anchors.repeat(pixels.shape[0], 1))
            for x in levels
        ]
        return *(level.logits.flatten() for level in levels), *boxes, *map(to_arrays, maps[:4])

    def boxes_graph(self, crops: Tensor, proposals: Tensor) -> tuple[Tensor, Tensor]:
        """(R, K) scores and (R, K, 4) boxes."""
        logits, deltas = self.box_head(to_maps(crops))
        boxes = BOX_CODER.decode_single(deltas[:, 1:].flatten(1), proposals)
        return logits.softmax(1)[:, 1:], boxes.unflatten(1, (-1, 4))


class MaskRcnn(Rcnn):
    def __init__(self, options: FcnOptions, classes: int, pretrained: bool) -> None:
        super().__init__(options, classes, pretrained)
        if not (head := MASK_HEADS.get(options.mask_head)):
            known = ", ".join(MASK_HEADS)
            raise CrispsegError(f"unknown mask_head {options.mask_head!r}; choose from {known}")
        self.fcn = head(options.channels, options.mask_width, classes, options.mask_norm)

    def masks_graph(self, crops: Tensor, labels: Tensor) -> tuple[Tensor]:
        return (self.fcn(to_maps(crops), labels)[:, 0].sigmoid(),)


class RefineMask(Rcnn):
    def __init__(self, options: RefineMaskOptions, classes: int, pretrained: bool) -> None:
        super().__init__(options, classes, pretrained)
        self.widths = [options.mask_width >> stage for stage in range(options.stages + 1)]
        self.semantic = SemanticHead(options.channels, options.semantic_width, self.widths[:-1])
        self.head = InstanceHead(
            options.channels, self.widths, options.dilations, classes, options.agnostic_last
        )

    def merged(self, stages: Sequence[Tensor]) -> list[Tensor]:
        """Y from Z. Later stages are taught only along outlines, so only there do they count."""
        if not self.options.boundary_refinement:
            return list(stages)
        results = list(stages[:2])
        for fine in stages[2:]:
            band = boundary(results[-1] >= 0, self.options.test_band, self.options.two_sided)
            results.append(merge(results[-1], band, fine))
        return results

    def graphs(self) -> dict[str, tuple[Input, ...]]:
        graphs = super().graphs()
        fine = [floats(1, 14 << k, 14 << k, width + 1) for k, width in enumerate(self.widths[:-1])]
        semantic = (floats(1, -16, -16, self.options.channels),)
        return graphs | {"semantic": semantic, "masks": (*graphs["masks"], *fine)}

    def semantic_graph(self, p2: Tensor) -> tuple[Tensor, ...]:
        return tuple(map(to_arrays, self.semantic(to_maps(p2))[1]))

    def masks_graph(self, crops: Tensor, labels: Tensor, *fine: Tensor) -> tuple[Tensor]:
        stages = self.head(to_maps(crops), labels, [to_maps(level) for level in fine])
        return (self.merged(stages)[-1][:, 0].sigmoid(),)
