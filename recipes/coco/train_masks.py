"""Train each frozen detector's neck and mask head, on SAM's masks and on COCO's polygons."""

from pathlib import Path
from typing import NamedTuple

import cyclopts
import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional as F

from crispseg.models.detectors.coco import VARIANTS, CocoDetector
from crispseg.models.heads.prompted import PromptedHead
from crispseg.structures.windows import FEATURE_SIDES, OUTSIDE, WINDOW_SIDE, margins
from crispseg.training.losses.mask_head import head_losses, mask_iou
from crispseg.training.losses.terms import mean
from crispseg.training.windows import crop
from recipes.coco.augmentation import (
    Targets,
    apply_blur_kernels,
    build_blur_kernels,
    build_grid,
    build_mosaics,
    jitter_colors,
)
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
from recipes.coco.shards import DeviceDataset, get_mask_path, read_shard

CANVAS_SIZE, PROMPTS_PER_IMAGE = 448, 7
INITIAL_HEAD = Path(__file__).parents[2] / "src/crispseg/weights/mobilenet-head.safetensors"


class Prompts(NamedTuple):
    """K noisy boxes in each of N images, and the masks that they should give."""

    boxes: Tensor
    windows: Tensor
    class_prompts: Tensor
    styles: Tensor
    masks: Tensor
    """(N, K, 64, 64) coverage of each window's cells."""
    outside_areas: Tensor
    """The object's area outside its window, in cells."""
    weights: Tensor


def compute_area(boxes: Tensor) -> Tensor:
    return ((boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])).abs()


def sample_prompts(dataset: DeviceDataset, targets: Targets) -> Prompts:
    # Clipping can shrink a mask's box on both axes, so only nearly whole objects are prompts.
    is_usable = compute_area(targets.boxes) > 0.75 * compute_area(targets.mask_boxes)
    is_usable &= (targets.labels >= 0) & (targets.mask_indices >= 0)
    # Tiny objects have the least reliable masks.
    odds = is_usable * (compute_area(targets.boxes).sqrt() / 48).clamp(max=1) + 1e-9
    draws = torch.rand(len(odds), PROMPTS_PER_IMAGE, device=odds.device) * odds.sum(1, keepdim=True)
    picks = torch.searchsorted(odds.cumsum(1), draws).clamp(max=odds.shape[1] - 1)
    weights = is_usable.gather(1, picks)
    labels, indices = (
        x.gather(1, picks).clamp(min=0) for x in (targets.labels, targets.mask_indices)
    )
    placeholder = 64.0 * (torch.arange(4, device=odds.device) // 2)
    gt_boxes, mask_boxes = (
        x.gather(1, picks[..., None].expand(-1, -1, 4)).where(weights[..., None], placeholder)
        for x in (targets.boxes, targets.mask_boxes)
    )

    # A detector errs by a fraction of the box and by a few pixels, with a heavy tail.
    spread = (0.035 * (gt_boxes[..., 2:] - gt_boxes[..., :2]) + 1.3).repeat(1, 1, 2)
    spread = spread * (0.6 * torch.randn_like(spread[..., :1])).exp()
    spread = spread * (1.6 * torch.rand_like(spread[..., :1])).clamp(max=1)
    boxes = (gt_boxes + spread * torch.randn_like(spread)).clamp(0, CANVAS_SIZE)
    boxes = torch.cat([boxes[..., :2], boxes[..., 2:].maximum(boxes[..., :2] + 2)], -1)
    margin = margins(boxes[..., 2:] - boxes[..., :2])
    windows = boxes + torch.cat([-margin, margin], -1)

    fractions = (torch.arange(2 * WINDOW_SIDE, device=odds.device) + 0.5) / (2 * WINDOW_SIDE)
    points = windows[..., :2, None].lerp(windows[..., 2:, None], fractions)
    is_inside = (points > gt_boxes[..., :2, None]) & (points < gt_boxes[..., 2:, None])
    origin, size = mask_boxes[..., :2, None], (mask_boxes[..., 2:] - mask_boxes[..., :2])[..., None]
    grid = build_grid(*(2 * (points - origin) / size - 1).flatten(0, 1).unbind(1))
    stored = dataset.masks[indices.flatten(), None] / 255
    masks = F.grid_sample(stored, grid, padding_mode="border", align_corners=False)
    masks = masks.view(*picks.shape, *grid.shape[1:3])
    masks = F.avg_pool2d(masks * (is_inside[:, :, 0, None] & is_inside[:, :, 1, :, None]), 2)
    cell_area = compute_area(windows) / WINDOW_SIDE**2
    areas = stored.mean((1, 2, 3)).view_as(picks) * compute_area(gt_boxes) / cell_area
    # A fifth of the prompts have no class, so that the head also takes any box.
    class_prompts = (labels + 1) * (torch.rand_like(draws) < 0.8)
    outside_areas = (areas - masks.sum((2, 3))).clamp(min=0)
    styles = dataset.styles[indices]
    return Prompts(boxes, windows, class_prompts, styles, masks, outside_areas, weights.float())


def add_labeled_shard(dataset: DeviceDataset, path: Path) -> None:
    """Add a shard with the teacher's masks, and a second time with its own if it has any."""
    shard = read_shard(path, dataset.image_size)
    dataset.add_shard(shard | dict(np.load(get_mask_path(path))))
    if "masks" in shard:
        dataset.add_shard(shard | {"weights": 2 * shard["weights"]}, style=1)


def load_dataset(shard_paths: list[Path], image_size: int) -> DeviceDataset:
    shards = [np.load(path) for path in shard_paths]
    capacity = sum(len(x["labels"]) * (1 + ("masks" in x)) for x in shards)
    mask_capacity = sum(int((x["labels"] >= 0).sum()) * (1 + ("masks" in x)) for x in shards)
    dataset = DeviceDataset(capacity, image_size, DEVICE, mask_capacity)
    for path in shard_paths:
        add_labeled_shard(dataset, path)
    return dataset


class MaskTrainer:
    def __init__(self, train2017: DeviceDataset, polygons: DeviceDataset, batch_size: int) -> None:
        polygon_count = max(3 * batch_size // 8, 1)
        self.batch_sizes = {train2017: batch_size - polygon_count, polygons: polygon_count}
        self.detectors = nn.ModuleDict({name: CocoDetector(name) for name in VARIANTS})
        self.detectors.to(DEVICE, memory_format=torch.channels_last).eval()
        compile_modules(*self.detectors.base.backbone.blocks, self.detectors.nano.backbone)
        self.models = nn.ModuleDict()
        for name, detector in self.detectors.items():
            self.models[name] = nn.ModuleDict({"neck": detector.neck, "head": PromptedHead()})
            self.models[name].load_state_dict(load_file(INITIAL_HEAD), strict=False)
            compile_modules(*self.models[name].values())
        self.models.to(DEVICE, memory_format=torch.channels_last).train()
        rates = {x: 3e-3 if ".neck." in key else 2e-3 for key, x in self.models.named_parameters()}
        self.optimizer = Optimizer(rates, 3)
        self.kernels = build_blur_kernels(1000).to(DEVICE)
        self.pad_value = torch.tensor(OUTSIDE, device=DEVICE)

    def sample_batch(self) -> tuple[Tensor, Prompts]:
        images, prompts = [], []
        for dataset, count in self.batch_sizes.items():
            tiles = dataset.sample_tiles(count)
            canvases, targets = build_mosaics(tiles, CANVAS_SIZE, 0.25, log_zoom=-0.1)
            if blurred_count := count // 6:
                canvases[:blurred_count] = apply_blur_kernels(
                    canvases[:blurred_count], self.kernels
                )
            images.append(canvases)
            prompts.append(sample_prompts(dataset, targets))
        return jitter_colors(torch.cat(images)), Prompts(
            *map(torch.cat, zip(*prompts, strict=True))
        )

    def predict_masks(
        self, name: str, images: Tensor, pixels: Tensor, prompts: Prompts
    ) -> tuple[Tensor, Tensor, Tensor]:
        with torch.no_grad():
            features = self.detectors[name].compute_features(images)
        levels = self.detectors[name].compute_mask_features(*features)
        crops = [
            crop(level, prompts.windows / stride, side).contiguous(
                memory_format=torch.channels_last
            )
            for level, (stride, side) in zip(levels, FEATURE_SIDES.items(), strict=True)
        ]
        return self.models[name].head(crops, pixels, *(x.flatten(0, 1) for x in prompts[:4]))

    def step(self) -> Tensor:
        """Return each model's loss, and then its IoU on SAM's masks and on COCO's."""
        images, prompts = self.sample_batch()
        centered = (images - self.pad_value).permute(0, 3, 1, 2)
        pixels = crop(centered, prompts.windows, WINDOW_SIDE).permute(0, 2, 3, 1) + self.pad_value
        targets = prompts.masks.flatten(0, 1)[:, None], prompts.outside_areas.flatten()
        weights, styles = prompts.weights.flatten(), prompts.styles.flatten()
        losses, ious = [], []
        for name in self.models:
            with autocast():
                outputs = self.predict_masks(name, images, pixels.contiguous(), prompts)
            losses.append(mean(head_losses(*outputs, *targets), weights))
            iou = mask_iou(outputs[1], *targets)
            ious += [mean(iou, weights * (1 - styles)), mean(iou, weights * styles)]
        self.optimizer.apply_step(sum(losses))
        return torch.stack(losses + ious).detach()

    def capture_graphs(self) -> None:
        self.replay_step = capture_graph(self.step)

    def train(self, run: TimedRun, seconds: float) -> None:
        logger = LossLogger()
        for lr_scale in run.iterate_lr_scales(seconds, warmup_steps=150):
            self.optimizer.lr_scale.fill_(lr_scale)
            logger.add_losses(self.replay_step())


def main(
    directory: Path, *, minutes: float = 4, init: Path | None = None, batch_size: int = 32
) -> None:
    """Train on DIRECTORY's labeled shards, and write or resume its `mask-heads.safetensors`.

    Args:
        init: An earlier run's weights. By default the heads start as the bundled MobileNet's.
    """
    paths = [x for x in sorted(directory.glob("shard-??.npz")) if get_mask_path(x).exists()]
    polygons = load_dataset([directory / "polygons.npz"], 512)
    trainer = MaskTrainer(load_dataset(paths, 256), polygons, batch_size)
    load_weights(trainer.detectors, directory / "detectors.safetensors")
    if init:
        load_weights(trainer.models, init)
    run = TimedRun(trainer.models, directory / "mask-heads.safetensors")
    trainer.capture_graphs()
    trainer.train(run, 60 * minutes)


if __name__ == "__main__":
    cyclopts.run(main)
