"""Each architecture's hyperparameters. The defaults are the `small` preset, for a CPU.

A model directory stores all of them, so changing a default never changes a stored model.
"""

from typing import Annotated, Any, ClassVar, Literal, get_args

import msgspec
from msgspec import Meta

SHIPPED_BACKBONE = "mobilenet"


def about(description: str, **limits: Any) -> Meta:
    return Meta(description=description, **limits)


class Options(msgspec.Struct, frozen=True, forbid_unknown_fields=True, tag_field="arch"):
    paper: ClassVar[dict[str, Any]] = {
        "backbone": "resnet50.tv_in1k",
        "short_side": 800,
        "long_side": 1333,
        "channels": 256,
    }
    """The values that the `paper` preset overrides."""

    backbone: Annotated[
        str, about("Backbone: a timm model name, or mobilenet for the bundled one")
    ] = SHIPPED_BACKBONE
    short_side: Annotated[
        int, about("Input size: the short side of the resized image, in pixels", ge=32, le=4096)
    ] = 320
    long_side: Annotated[
        int, about("Maximum long side of the resized image, in pixels", ge=32, le=8192)
    ] = 544
    channels: Annotated[
        int, about("Number of feature pyramid (FPN) channels", ge=8, le=1024, multiple_of=8)
    ] = 64
    max_objects: Annotated[int, about("Maximum number of detections per image", ge=1)] = 100

    @property
    def arch(self) -> str:
        return str(self.__struct_config__.tag)

    @property
    def size(self) -> int:
        """The inference resolution: the long side of a resized 4:3 image."""
        return min(round(self.short_side * 4 / 3), self.long_side)

    def scale_for(self, photo_size: tuple[int, int]) -> float:
        return min(self.short_side / min(photo_size), self.long_side / max(photo_size))


class CrispOptions(Options, frozen=True, tag="crisp"):
    short_side: Annotated[
        int, about("Input size: the short side of the resized image, in pixels", ge=32, le=4096)
    ] = 384
    long_side: Annotated[
        int, about("Maximum long side of the resized image, in pixels", ge=32, le=8192)
    ] = 653
    judge: Annotated[bool, about("Rescore boxes with the second-stage box classifier")] = True
    deblur: Annotated[bool, about("Deblur blurred images before detection")] = True
    nms_iou: Annotated[float, about("IoU threshold of class-wise box NMS", gt=0, le=1)] = 0.6
    cached_steps: Annotated[
        int, about("Steps of detector pretraining on cached features", ge=0)
    ] = 0
    max_objects: Annotated[int, about("Maximum number of detections per image", ge=1)] = 10_000
    mask_rois: Annotated[int, about("Maximum RoIs per image that train the mask head", ge=1)] = 2
    quality_power: Annotated[
        float, about("Exponent of the predicted mask IoU in the confidence score", ge=0, le=8)
    ] = 1.0


class CondInstOptions(Options, frozen=True, tag="condinst"):
    paper: ClassVar = Options.paper | {"tower_depth": 4, "branch_width": 128}

    tower_depth: Annotated[int, about("Number of convolutions in each FCOS tower", ge=1, le=16)] = 2
    nms_iou: Annotated[float, about("IoU threshold of class-wise box NMS", gt=0, le=1)] = 0.6
    branch_depth: Annotated[int, about("Number of blocks in the mask branch", ge=0, le=16)] = 4
    branch_width: Annotated[
        int, about("Number of hidden channels in the mask branch", ge=1, le=1024)
    ] = 48
    mask_channels: Annotated[
        int, about("Number of output channels of the mask branch", ge=1, le=64)
    ] = 8
    head_depth: Annotated[int, about("Number of layers in the dynamic mask head", ge=1, le=8)] = 3
    head_width: Annotated[
        int, about("Number of hidden channels in the dynamic mask head", ge=1, le=64)
    ] = 8
    coordinates: Annotated[
        Literal["relative", "absolute", "none"],
        about("Coordinate channels of the dynamic mask head"),
    ] = "relative"
    upsampling: Annotated[
        Literal[1, 2, 4], about("Upsampling factor of the stride-8 mask logits")
    ] = 2
    semantic_loss: Annotated[bool, about("Add the auxiliary semantic segmentation loss")] = False
    mask_sampling: Annotated[
        Literal["random", "ranked"],
        about("Masks in the loss: 500 at random per device, or the top 64 per image"),
    ] = "random"


class RcnnOptions(Options, frozen=True):
    paper: ClassVar = Options.paper | {
        "box_width": 1024,
        "mask_width": 256,
        "proposals": 1000,
        "rois": 512,
        "mask_rois": 128,
    }

    anchor_scale: Annotated[
        float, about("Multiplier of the anchor sizes, which are 32 to 512 pixels", gt=0, le=8)
    ] = 1.0
    coverage: Annotated[
        float,
        about("Weight λ of missed ground-truth area in the IoU that matches anchors", ge=1, le=10),
    ] = 1.0
    proposals: Annotated[
        int,
        about(
            "Number of RPN proposals kept per FPN level before NMS, and per image after it",
            ge=1,
            le=100_000,
        ),
    ] = 150
    rois: Annotated[int, about("Number of RoIs sampled per image to train the box head", ge=4)] = 64
    mask_rois: Annotated[int, about("Maximum RoIs per image that train the mask head", ge=1)] = 6
    box_width: Annotated[int, about("Width of the box head's two linear layers", ge=1, le=8192)] = (
        256
    )
    mask_width: Annotated[
        int, about("Number of channels in the mask head", ge=24, le=1024, multiple_of=8)
    ] = 64
    nms_iou: Annotated[float, about("IoU threshold of class-wise box NMS", gt=0, le=1)] = 0.5
    geometry: Annotated[
        Literal["aligned", "torchvision"],
        about("Convention of anchors, RoIAlign and mask pasting"),
    ] = "aligned"


class FcnOptions(RcnnOptions, frozen=True):
    mask_head: Annotated[str, about("Mask head: a key of MASK_HEADS in models/heads/table.py")] = (
        "fcn"
    )
    mask_norm: Annotated[bool, about("Use BatchNorm in the mask head")] = True


class MaskRcnnOptions(FcnOptions, frozen=True, tag="maskrcnn"):
    paper: ClassVar = RcnnOptions.paper | {"mask_norm": False}


class MaskRcnnCrfOptions(FcnOptions, frozen=True, tag="maskrcnn-crf"):
    anchor_scale: Annotated[
        float, about("Multiplier of the anchor sizes, which are 32 to 512 pixels", gt=0, le=8)
    ] = 1.1
    coverage: Annotated[
        float,
        about("Weight λ of missed ground-truth area in the IoU that matches anchors", ge=1, le=10),
    ] = 1.5
    crf_holdout: Annotated[
        float,
        about(
            "Fraction of the train split held out to fit ConvCRF; 0 disables fitting", ge=0, le=0.5
        ),
    ] = 0.1
    crf_window: Annotated[Literal[3, 5, 7, 9, 11, 13, 15], about("ConvCRF's kernel size")] = 7
    crf_iterations: Annotated[int, about("Number of mean-field iterations", ge=1, le=20)] = 5
    crf_pooling: Annotated[int, about("Stride of ConvCRF's message passing", ge=1, le=8)] = 1
    crf_start: Annotated[
        Literal["tanh", "reference"],
        about("First message from the logits z: tanh(z/2), or z as in the reference"),
    ] = "tanh"
    crf_position_scale: Annotated[
        float, about("Spatial σ of the appearance kernel; 0 omits that factor", ge=0)
    ] = 0.0
    crf_smooth_weight: Annotated[float, about("Initial weight of the smoothness kernel", gt=0)] = (
        3.0
    )
    crf_smooth_scale: Annotated[
        float, about("Initial spatial σ of the smoothness kernel", gt=0)
    ] = 3.0
    crf_colour_weight: Annotated[float, about("Initial weight of the appearance kernel", gt=0)] = (
        10.0
    )
    crf_colour_scale: Annotated[float, about("Initial color σ of the appearance kernel", gt=0)] = (
        13.0
    )
    crf_omega: Annotated[
        float, about("Initial pairwise weight ω; 0 disables ConvCRF", ge=0, lt=1)
    ] = 2e-3


class RefineMaskOptions(RcnnOptions, frozen=True, tag="refinemask"):
    paper: ClassVar = RcnnOptions.paper | {"semantic_width": 256}

    semantic_width: Annotated[
        int, about("Number of channels in the semantic head", ge=1, le=1024)
    ] = 24
    stages: Annotated[
        Literal[1, 2, 3], about("Number of fusion stages, for masks of size 28, 56 or 112")
    ] = 3
    dilations: Annotated[
        tuple[Annotated[int, Meta(ge=1, le=32)], ...],
        about("Dilation rates of the parallel convolutions in each stage", min_length=1),
    ] = (1, 3, 5)
    boundary_refinement: Annotated[bool, about("Later stages predict only the boundary region")] = (
        True
    )
    train_band: Annotated[
        int, about("Half-width of the boundary region in the loss", ge=1, le=8)
    ] = 2
    test_band: Annotated[
        int, about("Half-width of the boundary region at inference", ge=1, le=8)
    ] = 1
    two_sided: Annotated[
        bool, about("The boundary region extends outside the mask as well as inside")
    ] = True
    agnostic_last: Annotated[bool, about("The last stage predicts a class-agnostic mask")] = False


AnyOptions = (
    CrispOptions | CondInstOptions | RefineMaskOptions | MaskRcnnOptions | MaskRcnnCrfOptions
)
ARCHITECTURES: dict[str, type[AnyOptions]] = {kind().arch: kind for kind in get_args(AnyOptions)}
