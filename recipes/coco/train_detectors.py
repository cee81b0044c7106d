"""Train the `base` and `nano` detectors together on boxes; `nano` also learns from `base`."""

import queue
import threading
import time
from pathlib import Path

import cyclopts
import torch
from torch import Tensor, nn

from crispseg.models.backbones.vit import DEPTH
from crispseg.models.detectors.coco import VARIANTS, CocoDetector
from crispseg.models.detectors.distribution import STRIDES, build_anchors
from recipes.coco.augmentation import blur_batch, build_blur_kernels, build_mosaics, jitter_colors
from recipes.coco.losses import compute_detection_losses, compute_distillation_loss
from recipes.coco.optimization import (
    DEVICE,
    LossLogger,
    Optimizer,
    TimedRun,
    autocast,
    capture_graph,
    compile_modules,
    load_weights,
)
from recipes.coco.shards import DeviceDataset, Shard, read_shard

CANVAS_SIZE, IMAGE_SIZE = 384, 256
TRAIN2017_IMAGE_COUNT = 118_287


def get_learning_rate(name: str) -> float:
    """Pretrained layers learn slowly, the ViT's with layer-wise decay."""
    part, module, *rest = name.split(".")
    if part != "backbone" or module in ("stem4", "stem8", "project", "to32"):
        return 2e-3
    if module == "stages":
        return 1e-3
    depth = int(rest[0]) + 1 if module == "blocks" else DEPTH * (module == "norm")
    return 1.4e-4 * 0.87 ** (DEPTH - depth)


class DetectorTrainer:
    def __init__(self, dataset: DeviceDataset, batch_size: int) -> None:
        self.dataset, self.batch_size = dataset, batch_size
        self.models = nn.ModuleDict({name: CocoDetector(name) for name in VARIANTS})
        for model in self.models.values():
            del model.neck  # It belongs to the mask stage.
            compile_modules(model.pyramid, model.head)
        compile_modules(*self.models.base.backbone.blocks, self.models.nano.backbone)
        for module in self.models.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.momentum = 0.01
        self.models.to(DEVICE, memory_format=torch.channels_last)
        self.optimizers = {
            name: Optimizer({x: get_learning_rate(key) for key, x in model.named_parameters()}, 5)
            for name, model in self.models.items()
        }
        with torch.device(DEVICE):
            sizes = [CANVAS_SIZE // stride for stride in STRIDES]
            self.anchors = build_anchors([torch.empty(0, 0, size, size) for size in sizes])
            self.mosaic_probability, self.distillation_weight = torch.zeros(()), torch.zeros(())
        self.kernels = build_blur_kernels(1000).to(DEVICE)
        self.student_inputs: list[Tensor] = []

    def compute_logits(self, name: str, images: Tensor) -> tuple[Tensor, Tensor]:
        with autocast():
            return self.models[name].head(self.models[name].compute_features(images)[1])

    def step_teacher(self) -> tuple[Tensor, list[Tensor]]:
        """Return the losses, and the inputs of the student's step."""
        tiles = self.dataset.sample_tiles(self.batch_size)
        images, (boxes, labels, *_) = build_mosaics(tiles, CANVAS_SIZE, self.mosaic_probability)
        images = jitter_colors(blur_batch(images, boxes, self.kernels))
        logits = self.compute_logits("base", images)
        losses = compute_detection_losses(*logits, *self.anchors, boxes, labels)
        self.optimizers["base"].apply_step(losses.sum())
        return losses.detach(), [images, boxes, labels, *(x.detach() for x in logits)]

    def step_student(self) -> Tensor:
        images, boxes, labels, *teacher_logits = self.student_inputs
        logits = self.compute_logits("nano", images)
        losses = compute_detection_losses(*logits, *self.anchors, boxes, labels)
        distillation = compute_distillation_loss(*logits, *teacher_logits)
        self.optimizers["nano"].apply_step(losses.sum() + self.distillation_weight * distillation)
        return torch.cat([losses, distillation[None]]).detach()

    def capture_graphs(self) -> None:
        self.replay_teacher = capture_graph(self.step_teacher)
        self.student_inputs = [x.clone() for x in self.replay_teacher()[1]]
        self.replay_student = capture_graph(self.step_student)

    def train(self, run: TimedRun, seconds: float, shards: queue.Queue[Shard]) -> None:
        """The student is one batch behind, on a stream of its own that fills the teacher's gaps."""
        streams = torch.get_device_module(DEVICE)
        main_stream, side_stream, logger = streams.current_stream(), streams.Stream(), LossLogger()
        for lr_scale in run.iterate_lr_scales(seconds, warmup_steps=400):
            if not shards.empty():
                self.dataset.add_shard(shards.get())
                print(f"{self.dataset.image_count} images", flush=True)
            for optimizer in self.optimizers.values():
                optimizer.lr_scale.fill_(lr_scale)
            self.mosaic_probability.fill_(0.85 if run.progress < 0.85 else 0.3)
            self.distillation_weight.fill_(min(run.progress / 0.05, 1))
            side_stream.wait_stream(main_stream)
            with streams.stream(side_stream):
                student_losses = self.replay_student()
            teacher_losses, outputs = self.replay_teacher()
            main_stream.wait_stream(side_stream)
            for student_input, output in zip(self.student_inputs, outputs, strict=True):
                student_input.copy_(output)
            logger.add_losses(torch.cat([teacher_losses, student_losses]))


def watch_shards(directory: Path) -> queue.Queue[Shard]:
    """Decode the directory's shards in the background, also those that arrive later."""
    shards: queue.Queue[Shard] = queue.Queue()

    def read_new_shards() -> None:
        seen: set[Path] = set()
        while True:
            for path in sorted(set(directory.glob("shard-??.npz")) - seen):
                shards.put(read_shard(path, IMAGE_SIZE))
                seen.add(path)
            time.sleep(1)

    threading.Thread(target=read_new_shards, daemon=True).start()
    return shards


def main(
    directory: Path,
    *,
    minutes: float = 20,
    init: Path | None = None,
    batch_size: int = 64,
    capacity: int = TRAIN2017_IMAGE_COUNT,
) -> None:
    """Train on DIRECTORY's shards, and write or resume its `detectors.safetensors`.

    Args:
        init: Starting weights, such as an earlier run's. By default DIRECTORY/init.safetensors.
        capacity: The number of images to allocate memory for, at 192 KB each.
    """
    shards, dataset = watch_shards(directory), DeviceDataset(capacity, IMAGE_SIZE, DEVICE)
    trainer = DetectorTrainer(dataset, batch_size)
    load_weights(trainer.models, init or directory / "init.safetensors")
    run = TimedRun(trainer.models, directory / "detectors.safetensors")
    dataset.add_shard(shards.get())
    trainer.capture_graphs()
    trainer.train(run, 60 * minutes, shards)


if __name__ == "__main__":
    cyclopts.run(main)
