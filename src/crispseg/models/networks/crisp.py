"""Our own: a detector's boxes prompt the default model's mask head, and its refiner follows."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from crispseg.models.backbones.pretrained import shipped_weights
from crispseg.models.deblurrer import Deblurrer
from crispseg.models.detectors.quality import QualityDetector
from crispseg.models.graphs import BLUEPRINTS, ROWS, HeadGraph, Input, RefinerGraph
from crispseg.models.judge import Judge
from crispseg.models.neck import CHANNELS, Neck
from crispseg.models.networks.base import PHOTO, Network
from crispseg.options import SHIPPED_BACKBONE, CrispOptions
from crispseg.structures.windows import JUDGE_SIDE


def shipped_deblurrer() -> Deblurrer:
    deblurrer = Deblurrer().eval().requires_grad_(False)
    deblurrer.load_state_dict(shipped_weights("deblurrer", "deblurrer"))
    return deblurrer


class Crisp(Network):
    class_layers = ("detector.classes.*",)

    def __init__(self, options: CrispOptions, classes: int, pretrained: bool) -> None:
        super().__init__(options, classes, pretrained)
        inputs = self.backbone.channels
        self.neck, self.masker, self.edges = Neck(inputs), HeadGraph(), RefinerGraph()
        widths = CHANNELS[1], CHANNELS[2] + inputs[2], inputs[3]
        self.detector = QualityDetector(widths, options.channels, classes)
        self.masker.head.load_state_dict(shipped_weights("mobilenet-head", "head"))
        # Most labels are too rough to teach an edge, so the refiner stays as it was shipped.
        self.edges.requires_grad_(False).refiner.load_state_dict(
            shipped_weights("refiner", "refiner")
        )
        self.judge = Judge(classes).requires_grad_(False)
        self.judge.body.load_state_dict(shipped_weights("judge", "body"))
        self.deblurrer = shipped_deblurrer()
        self.pretrained_parts += ("masker", "edges", "judge", "deblurrer")
        if options.backbone == SHIPPED_BACKBONE:
            self.neck.load_state_dict(shipped_weights("mobilenet", "neck"))
            self.pretrained_parts += ("neck",)
            if pretrained and options.channels == CrispOptions().channels:
                self._start_detector()

    def _start_detector(self) -> None:
        """Every class starts as an equal share of the shipped detector's "any object"."""
        state = shipped_weights("detector", "detector")
        state["classes.weight"] = state["classes.weight"].expand(self.classes, -1, -1, -1)
        state["classes.bias"] = state["classes.bias"].expand(self.classes) - math.log(self.classes)
        self.detector.load_state_dict(state)

    def features(self, pixels: Tensor) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """The maps that the detector reads, and those that the mask head reads.

        The neck has learned where objects end, and the backbone what they are.
        """
        maps = self.backbone(pixels)
        levels, gain = self.neck(maps), self.backbone.gain
        return (levels[1], torch.cat([levels[2], gain * maps[2]], 1), gain * maps[3]), levels

    def graphs(self) -> dict[str, tuple[Input, ...]]:
        head, refiner = BLUEPRINTS["mobilenet-head"].inputs, BLUEPRINTS["refiner"].inputs
        judge = ((ROWS, JUDGE_SIDE, JUDGE_SIDE, 3), torch.uint8)
        graphs = {"image": (PHOTO,), "head": head, "refiner": refiner}
        if self.options.judge:
            graphs["judge"] = (judge,)
        if self.options.deblur:
            graphs["deblurrer"] = BLUEPRINTS["deblurrer"].inputs
        return graphs

    def image_graph(self, pixels: Tensor) -> tuple[Tensor, ...]:
        maps, levels = self.features(pixels)
        guesses = self.detector(maps)
        return guesses.logits.flatten(0, 1).sigmoid(), guesses.boxes.flatten(0, 1), *levels

    def deblurrer_graph(self, evidence: Tensor) -> tuple[Tensor, ...]:
        return self.deblurrer(evidence)

    def judge_graph(self, pixels: Tensor) -> tuple[Tensor, ...]:
        return (self.judge(pixels),)

    def head_graph(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return self.masker(*inputs)

    def refiner_graph(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return self.edges(*inputs)
