"""The training hyperparameters that all architectures share, and the learning rate schedule."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from crispseg.options import about

LENGTHS = ("minutes", "epochs", "steps")
DEFAULT_MINUTES = 10.0

CRISP: dict[str, Any] = {"backbone_rate": 0.35, "slow_period": 3, "blur": 0.2}
TRANSFORM_SHARE = 0.3
PAPER: dict[str, Any] = {
    "batch": 16,
    "device_batch": 2,
    "optimizer": "sgd",
    "learning_rate": 0.02,
    "backbone_rate": 1.0,
    "weight_decay": 1e-4,
    "warmup_steps": 500,
    "drops": (8 / 12, 11 / 12),
    "clip_norm": 35.0,
    "frozen_stages": 1,
    "average": 0.0,
    "scales": (1.0,),
    "crop": 0,
    "stretch": 0.0,
    "colour_jitter": 0.0,
}
PAPER_CONDINST = PAPER | {
    "learning_rate": 0.01,
    "drops": (6 / 9, 8 / 9),
    "scales": tuple(side / 800 for side in range(640, 801, 32)),
}


class Schedule(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    preset: Annotated[
        Literal["small", "paper"],
        about("Source of all other defaults: small for a CPU, or paper as published"),
    ] = "small"
    minutes: Annotated[
        float, about("Time budget in minutes; set one of minutes, epochs and steps", ge=0, le=1e6)
    ] = 0.0
    epochs: Annotated[int, about("Training length in epochs", ge=0)] = 0
    steps: Annotated[int, about("Training length in optimizer steps", ge=0)] = 0
    seed: Annotated[
        int, about("Random seed of initialization, sampling and augmentation", ge=0, lt=2**32)
    ] = 0
    pretrained: Annotated[bool, about("Initialize the backbone with pretrained weights")] = True
    frozen_stages: Annotated[
        int, about("Number of frozen backbone stages, out of 4", ge=0, le=4)
    ] = 2
    image_channels: Annotated[
        tuple[Annotated[int, Meta(ge=1)], ...],
        about("Image bands read as RGB, counted from 1; empty for the first three", max_length=3),
    ] = ()

    batch: Annotated[int, about("Global batch size, over all DDP processes", ge=1, le=4096)] = 4
    device_batch: Annotated[
        int, about("Maximum micro-batch size; a larger batch uses gradient accumulation", ge=1)
    ] = 4
    optimizer: Annotated[
        Literal["muon", "adamw", "sgd"],
        about("Optimizer; muon uses AdamW for small and output layers"),
    ] = "muon"
    learning_rate: Annotated[
        float, about("Peak learning rate, reached after warmup_steps", gt=0, le=1e6)
    ] = 2e-3
    backbone_rate: Annotated[
        float, about("Learning rate multiplier for pretrained layers", gt=0, le=100)
    ] = 0.15
    slow_period: Annotated[
        int, about("Interval in steps between Muon's updates of pretrained layers", ge=1, le=16)
    ] = 1
    weight_decay: Annotated[
        float, about("Weight decay of convolution and linear weights", ge=0, le=1)
    ] = 0.05
    warmup_steps: Annotated[int, about("Steps of linear learning rate warmup", ge=0)] = 20
    drops: Annotated[
        tuple[Annotated[float, Meta(gt=0, le=1)], ...],
        about("Learning rate milestones (×0.1), as fractions of the run; empty for linear decay"),
    ] = ()
    clip_norm: Annotated[float, about("Gradient clipping: the maximum gradient norm", gt=0)] = 10.0
    average: Annotated[
        float,
        about("Decay of the weights' exponential moving average (EMA); 0 disables it", ge=0, lt=1),
    ] = 0.99
    mixed_precision: Annotated[
        Literal["auto", "off", "bfloat16", "float16"],
        about("Automatic mixed precision (AMP); auto enables it on CUDA only"),
    ] = "auto"

    scales: Annotated[
        tuple[Annotated[float, Meta(ge=0.1, le=4)], ...],
        about("Multi-scale training: factors of the input size, sampled per image", min_length=1),
    ] = (0.7, 0.8, 0.9, 1.0, 1.1, 1.25)
    crop: Annotated[
        int,
        about(
            "Random crop size in pixels; 0 trains on whole images", ge=0, le=4096, multiple_of=32
        ),
    ] = 320
    focus: Annotated[float, about("Probability that a crop is placed on an object", ge=0, le=1)] = (
        0.0
    )
    stretch: Annotated[
        float, about("Aspect ratio jitter: the maximum change of its logarithm", ge=0, le=1)
    ] = 0.15
    flip: Annotated[
        bool, about("Flip half of the images horizontally; left and right classes swap")
    ] = True
    colour_jitter: Annotated[float, about("Strength of color jitter", ge=0, le=1)] = 0.3
    blur: Annotated[
        float, about("Probability of blurring an image with a random kernel", ge=0, le=1)
    ] = 0.0
    transform: Annotated[
        float, about("Probability of blurring an image with the blur transfer network", ge=0, le=1)
    ] = 0.0
    style: Annotated[
        str, about("Directory of blurred images for that network, or the output of `transform`")
    ] = ""

    validate_every: Annotated[
        int, about("Validation interval in epochs; a run in minutes ignores it", ge=1)
    ] = 1
    workers: Annotated[
        int,
        about(
            "Number of data loader processes; -1 for none on a CPU and up to 8 on a GPU",
            ge=-1,
            le=256,
        ),
    ] = -1

    def rate(self, step: int, progress: float) -> float:
        """Return the learning rate at `step`, after the fraction `progress` of the run."""
        if self.drops:
            decay = 0.1 ** sum(progress >= share - 1e-9 for share in self.drops)
        else:
            decay = min(max((1 - progress) / 0.6, 0.02), 1)
        return self.learning_rate * decay * min((step + 1) / (self.warmup_steps + 1), 1)
