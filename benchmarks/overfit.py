"""Fit the paper-sized networks to a few photos, so that timing them involves real masks.

To take minutes on a CPU, the layers that are dearest to train keep their first weights, and what
they make of each photo is remembered.
"""

from fnmatch import fnmatch
from pathlib import Path

import torch
from accelerate import Accelerator
from msgspec import structs

from crispseg.datasets import Sample
from crispseg.inference.pipelines.trained import Frame
from crispseg.inference.pyramid import Pyramid
from crispseg.model_folder import FORMAT_VERSION, Trained
from crispseg.models.networks import Network, make_network
from crispseg.training import int8
from crispseg.training.batches import Batch, stack
from crispseg.training.config import Config
from crispseg.training.crf_fit import fit_crf
from crispseg.training.examples import Examples
from crispseg.training.finishing import before_fitting
from crispseg.training.learner import Learner
from crispseg.training.run_folder import RunFolder
from crispseg.training.starts import Start
from crispseg.training.validation import pipeline_of

_RCNN = ("backbone", "fpn", "rpn.head.conv")
FROZEN = {
    "maskrcnn": _RCNN,
    "maskrcnn-crf": _RCNN,
    "refinemask": (*_RCNN, "semantic"),
    "condinst": ("backbone", "fpn", "fcos.*_tower", "branch.levels.?", "branch.blocks.[01]"),
}
CPU = torch.device("cpu")


def _remember(module: torch.nn.Module, photo: list[int]) -> None:
    """Make a frozen module compute once for each photo and level."""
    compute, known = module.forward, {}

    def forward(inputs):
        first = inputs[0] if isinstance(inputs, list) else inputs
        key = (photo[0], first.shape)
        if key not in known:
            known[key] = compute(inputs)
            if isinstance(inputs, list):  # Or RoIAlign would copy the pyramid at every step.
                known[key] = [level.contiguous() for level in known[key]]
        return known[key]

    module.eval().requires_grad_(False).forward = forward


def _batch(config: Config, samples: list[Sample], index: int) -> Batch:
    """The photo's own labels, on exactly the pixels that prediction will give the network."""
    batch = stack([Examples(samples, config.options, config.schedule, 0)[index, 0]], CPU)
    photo = Pyramid(samples[index].pixels())
    pixels = torch.from_numpy(Frame.of(photo, config.options.scale_for(photo.size)).pixels)
    return (
        Batch(pixels, batch.targets, batch.names) if pixels.shape == batch.pixels.shape else batch
    )


def overfit(
    arch: str, samples: list[Sample], steps: int, out: Path, start: Start | None = None
) -> None:
    knobs = {"arch": arch, "preset": "paper", "scales": [1], "flip": False, "frozen_stages": 4}
    knobs |= {"optimizer": "muon", "drops": [], "warmup_steps": 5, "learning_rate": 1e-3}
    if arch != "condinst":
        knobs |= {"optimizer": "adamw"}
        knobs |= {"rois": 128, "mask_rois": 4}
    if arch == "maskrcnn":
        knobs["geometry"] = "torchvision"
    if arch == "maskrcnn-crf":
        knobs["mask_norm"] = False  # So that it can start from the baseline's mask head.
    config = Config.of(knobs)
    torch.manual_seed(0)
    torch.set_flush_denormal(True)  # An overfitted network's tiny gradients are slow to multiply.
    network: Network = make_network(config.options, 1, pretrained=True)
    if start:
        start.fill(network, start.classes)
    names = [n for n, _ in network.named_modules() if any(fnmatch(n, x) for x in FROZEN[arch])]
    for name in names[1:]:
        network.get_submodule(name).requires_grad_(False)
    learner, photo = Learner(network, config.schedule, Accelerator(cpu=True), CPU), [0]
    for name in names:
        _remember(network.get_submodule(name), photo)

    batches = [_batch(config, samples, index) for index in range(len(samples))]
    for step in range(steps):
        photo[0] = step % len(samples)
        losses = learner.step([batches[photo[0]]], step, config.schedule.rate(step, step / steps))
        if step % 20 == 0 or step == steps - 1:
            print(arch, step, {name: round(loss, 3) for name, loss in losses.items()}, flush=True)

    torch.set_flush_denormal(False)
    fitted = learner.ema_model
    for name, bias in fitted.named_parameters():
        # Untrained biases are all zero, which OpenVINO's int8 convolutions get wrong.
        if name.endswith(".bias") and not bias.any():
            bias.normal_(0, 1e-4)
    settings = Trained(FORMAT_VERSION, arch, ("object",), (1,), before_fitting(config.options))
    if arch == "maskrcnn-crf":
        options = fit_crf(pipeline_of(fitted, settings), config.options, samples, float("inf"))
        settings = structs.replace(settings, options=options)
    plan = int8.calibrate(fitted, settings, samples)
    folder = RunFolder(out, resume=True)
    folder.save_model(settings, fitted, 0)
    folder.save_settings(structs.replace(settings, int8=True), plan)
    folder.close()
