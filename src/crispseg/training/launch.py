"""From a caller's arguments to a finished run."""

import os
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import torch
from accelerate import Accelerator, InitProcessGroupKwargs
from accelerate.utils import gather_object

from crispseg.datasets import Dataset, check_dataset, summarise
from crispseg.errors import CrispsegError
from crispseg.evaluation import Scores
from crispseg.inference.runtimes.pytorch import usable_device
from crispseg.model_folder import get_bundled_training_images
from crispseg.models.networks import Network, make_network
from crispseg.processes import PROCESS_GROUP_TIMEOUT
from crispseg.progress import console
from crispseg.training.config import Config, Knobs, overruled
from crispseg.training.conversion_check import check_compiled_backbone
from crispseg.training.data import Data, replace_sample_fields
from crispseg.training.flipping import get_flipped_labels
from crispseg.training.run_folder import RunFolder, last_run, read_checkpoint, refuse_used
from crispseg.training.schedule import LENGTHS, Schedule
from crispseg.training.starts import Start, read_start
from crispseg.training.suggestions import BLUR_PHOTOS, from_data, from_means, mostly_sharp
from crispseg.training.trainer import Trainer
from crispseg.training_images import TrainingImages

CHECK_SHARE = 0.05
"""Of a timed run, the most that goes into decoding photos beforehand to find broken ones."""
_FREE_ON_RESUME = (*LENGTHS, "workers", "device_batch", "validate_every", "mixed_precision")


@dataclass(frozen=True)
class Outcome:
    folder: Path
    scores: Scores | None
    """On the validation photos. Only the first process has them."""


def run(
    source: Dataset | str | os.PathLike[str],
    knobs: Knobs,
    *,
    out: Path | None = None,
    init: str | os.PathLike[str] | None = None,
    resume: bool = False,
    device: str | None = None,
    dataset_options: Mapping[str, Any] | None = None,
    started: float | None = None,
) -> Outcome:
    """Train. `started` is when the command began, by `time.monotonic`.

    `dataset_options` are those of `read_dataset`, for a `source` that is a path.
    """
    started = started or time.monotonic()
    start, checkpoint, init_digest = None, None, None
    if resume:
        out = last_run(out)
        checkpoint = read_checkpoint(out)
        knobs = _resumed(checkpoint["knobs"], knobs)
        init_digest = checkpoint["init_digest"]
        if init is not None and read_start(init).compute_digest() != init_digest:
            raise CrispsegError(
                f"the run in {out} is not known to have started from {init}; drop --init to "
                "resume it, or drop --resume to start a new run"
            )
    else:
        if out:
            refuse_used(out)
        if init is not None:
            start = read_start(init)
            init_digest = start.compute_digest()
            knobs = {
                "arch": start.options.arch,
                "image_channels": start.image_channels or (),
            } | knobs
    config = Config.of(knobs)  # Mistakes are reported before the photos are read.
    if (style := config.schedule.style) and not (resume or Path(style).exists()):
        raise CrispsegError(f"the style folder {style} does not exist; check the path")
    accelerator, place = _processes(device)
    first = accelerator.is_main_process

    dataset = _read(source, dataset_options or {}, config.schedule, first)
    data = Data.of(dataset, bool(checkpoint and checkpoint["is_format_1_split"]))
    fallbacks = _fallbacks(config, data, start, "short_side" in knobs, place.type == "cuda")
    config = Config.of(knobs, fallbacks)
    if hasattr(config.options, "deblur") and "deblur" not in knobs:
        sharp = mostly_sharp(data.some_training_photos(BLUR_PHOTOS), config.options)
        config = Config.of(knobs, fallbacks, {"deblur": sharp})
    if not resume:
        check_compiled_backbone(config.options.backbone)
    data = data.exclude_seen_images(_get_inherited_images(config, start, checkpoint))
    data = data.holding_out(getattr(config.options, "crf_holdout", 0))
    if checkpoint and (
        checkpoint["data"] != data.fingerprint()
        or checkpoint["image_digest"] not in (None, data.compute_image_digest())
    ):
        raise CrispsegError(
            f"the photos or labels are not those of the run in {out}; to go on with these, "
            f"start a new run with --init {out}"
        )

    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([place] if place.type == "cuda" else []))
        stack.enter_context(torch.enable_grad())
        with accelerator.local_main_process_first():  # One download a machine.
            network = _network(config, data, start, bool(checkpoint), first)
        accelerator.wait_for_everyone()  # All have seen that `out` is unused.
        folder = stack.enter_context(closing(RunFolder(out, resume))) if first else None
        path = gather_object([folder and folder.path])[0]
        if first:
            console.print(_announcement(config, data, place, accelerator.num_processes, path))
        try:
            trainer = Trainer(
                config, data, network, accelerator, place, folder, checkpoint, started, init_digest
            )
            scores = trainer.run()
        except KeyboardInterrupt:
            if first:
                console.print(f"Stopped. To go on, add: --resume --out {path}")
            raise
        except torch.OutOfMemoryError as error:
            raise CrispsegError(f"{place} is out of memory; lower device_batch") from error
        except OSError as error:
            raise CrispsegError(f"{error}; the last checkpoint in {path} is kept") from error
    accelerator.wait_for_everyone()
    return Outcome(path, scores)


def _resumed(stored: Knobs, asked: Knobs) -> Knobs:
    knobs = overruled(stored, asked)
    for name, value in Config.of(knobs).knobs().items():
        if name not in _FREE_ON_RESUME and value != stored.get(name, value):
            raise CrispsegError(
                f"the run has {name} = {stored[name]}, which resuming cannot change; "
                "start a new run from it with --init"
            )
    return knobs


def _processes(device: str | None) -> tuple[Accelerator, torch.device]:
    place = torch.device(usable_device(device))
    group = InitProcessGroupKwargs(timeout=PROCESS_GROUP_TIMEOUT)
    accelerator = Accelerator(
        cpu=place.type == "cpu", mixed_precision="no", kwargs_handlers=[group]
    )
    return accelerator, accelerator.device if accelerator.num_processes > 1 else place


def _read(
    source: Dataset | str | os.PathLike[str],
    options: Mapping[str, Any],
    schedule: Schedule,
    say: bool,
) -> Dataset:
    channels = schedule.image_channels or None
    if isinstance(source, Dataset):
        return replace_sample_fields(source, channels=channels) if channels else source
    seconds = CHECK_SHARE * 60 * schedule.minutes or None
    report = check_dataset(source, seconds=seconds, channels=channels, **options)
    report.raise_problems()
    for line in summarise(report.findings) * say:
        console.print(line)
    return report.dataset


def _get_inherited_images(
    config: Config, start: Start | None, checkpoint: dict[str, Any] | None
) -> TrainingImages:
    """Return the images that the initial weights were trained on."""
    if checkpoint and checkpoint["inherited_images"]:
        return msgspec.json.decode(checkpoint["inherited_images"], type=TrainingImages)
    images = start.training_images if start else TrainingImages()
    if config.schedule.pretrained or config.options.arch == "crisp":
        images |= get_bundled_training_images(config.options)
    return images


def _fallbacks(config: Config, data: Data, start: Start | None, sized: bool, gpu: bool) -> Knobs:
    """Settings from the data and the machine, and from the model that the run starts from."""
    inherited = start.knobs(config.options.arch) if start else {}
    if sized:  # The long side and the crop then follow the caller's short side.
        inherited.pop("long_side", None)
    short_side = config.options.short_side if sized else inherited.get("short_side")
    base = type(config.options)()
    suggested = from_data(data.train, base, short_side, gpu) | from_means(config.schedule, gpu)
    if config.schedule.preset == "paper":
        suggested = {"max_objects": suggested["max_objects"]}
    if None in get_flipped_labels(data.dataset.classes):
        suggested["flip"] = False
    suggested["image_channels"] = data.train[0].channels or ()
    most = max(
        suggested["max_objects"], inherited.get("max_objects", 0), config.options.max_objects
    )
    return suggested | inherited | {"max_objects": most}


def _network(config: Config, data: Data, start: Start | None, resumed: bool, say: bool) -> Network:
    torch.manual_seed(config.schedule.seed)
    filled = resumed or (start and start.options.backbone == config.options.backbone)
    classes = data.dataset.classes
    network = make_network(config.options, len(classes), config.schedule.pretrained and not filled)
    if start:
        share = start.fill(network, classes)
        if say:
            console.print(f"{share:.0%} of the weights come from the earlier model.")
    return network


def _announcement(config: Config, data: Data, device: Any, processes: int, path: Path) -> str:
    options, schedule = config.options, config.schedule
    length = next(f"{n:g} {unit}" for unit in LENGTHS if (n := getattr(schedule, unit)))
    held = f", {len(data.held_out):,} held out for the CRF" * bool(data.held_out)
    crops = f"crops of {schedule.crop} px" if schedule.crop else "whole photos"
    cached = getattr(options, "cached_steps", 0)
    first = f"The detector starts alone, with up to {cached:,} steps on cached features. "
    unlabeled_count = data.excluded_images.get("unlabeled", 0)
    held += f"; {unlabeled_count:,} unlabeled ones are excluded" * bool(unlabeled_count)
    return (
        f"Training {options.arch} ({options.backbone}) for {length} on {device}"
        f"{f' in {processes} processes' * (processes > 1)}, into {path}\n"
        f"Photos: {len(data.train):,} train, {len(data.val):,} val{held}. "
        f"Classes: {len(data.dataset.classes):,}.\n"
        f"Short side {options.short_side} px, {crops}, batch {schedule.batch}, "
        f"at most {options.max_objects:,} objects a photo.\n"
        f"{first * bool(cached)}Peak rate {schedule.learning_rate:g}; "
        f"{schedule.frozen_stages} of the backbone's 4 stages stay frozen."
    )
