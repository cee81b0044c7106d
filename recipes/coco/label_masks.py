"""Have SAM 2.1 turn the boxes of shards into masks."""

from pathlib import Path

import cyclopts
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import Sam2Config, Sam2Model

from crispseg.files import atomic
from crispseg.models.layers import Normalize
from recipes.coco.augmentation import build_grid
from recipes.coco.optimization import DEVICE
from recipes.coco.shards import MASK_SIZE, Shard, get_mask_path, read_shard

PROMPTS_PER_CALL = 256


def load_teacher(name: str, input_size: int) -> Sam2Model:
    config = Sam2Config.from_pretrained(name)
    config.prompt_encoder_config.image_size = input_size
    config.vision_config.backbone_feature_sizes = [[input_size // x] * 2 for x in (4, 8, 16)]
    return Sam2Model.from_pretrained(name, config=config, dtype=torch.float32).to(DEVICE).eval()


def crop_masks(logits: Tensor, boxes: Tensor) -> Tensor:
    """Return (M, 64, 64) coverage in 0..1 of (M, 1, H, W) logits in normalized (M, 4) boxes."""
    fractions = (torch.arange(2 * MASK_SIZE, device=boxes.device) + 0.5) / (2 * MASK_SIZE)
    grid = build_grid(*(2 * boxes[:, :2, None].lerp(boxes[:, 2:, None], fractions) - 1).unbind(1))
    crops = F.grid_sample(logits, grid, "bicubic", "border", align_corners=False)
    return F.avg_pool2d((crops > 0).float(), 2)[:, 0]


@torch.inference_mode()
def label_shard(teacher: Sam2Model, shard: Shard, batch_size: int) -> Shard:
    """Return `masks` and `mask_indices`. A mask that spans too little of its box is left out."""
    input_size = teacher.config.prompt_encoder_config.image_size
    normalize, masks, objects = Normalize().to(DEVICE), [], []
    for start in range(0, len(shard["images"]), batch_size):
        images, boxes, labels = (
            torch.from_numpy(shard[name][start : start + batch_size]).to(DEVICE)
            for name in ("images", "boxes", "labels")
        )
        inputs = F.interpolate(normalize(images), input_size, mode="bicubic")
        with torch.autocast(DEVICE, torch.bfloat16, DEVICE == "cuda"):
            embeddings = [x.float() for x in teacher.get_image_embeddings(inputs)]
        for indices in (labels >= 0).nonzero().split(PROMPTS_PER_CALL):
            rows, prompts = indices[:, 0], boxes[indices[:, 0], indices[:, 1]]
            # bfloat16 would round the prompts' coordinates by whole pixels.
            with torch.autocast(DEVICE, torch.float16, DEVICE == "cuda"):
                logits = teacher(
                    image_embeddings=[level[rows] for level in embeddings],
                    input_boxes=input_size * prompts[:, None],
                    multimask_output=False,
                ).pred_masks
            crops = crop_masks(logits[:, 0].float(), prompts)
            y_span, x_span = ((crops > 0.5).any(axis).float().mean(1) for axis in (2, 1))
            is_accepted = y_span * x_span > 0.6
            masks.append((255 * crops[is_accepted]).round().byte().cpu().numpy())
            objects.append(indices[is_accepted].cpu().numpy() + np.array([start, 0]))
    rows, slots = np.concatenate(objects).T
    mask_indices = np.full(shard["labels"].shape, -1, np.int32)
    mask_indices[rows, slots] = np.arange(len(rows))
    return {"masks": np.concatenate(masks), "mask_indices": mask_indices}


def main(
    *shard_paths: Path,
    teacher: str = "facebook/sam2.1-hiera-base-plus",
    input_size: int = 512,
    image_size: int = 256,
    batch_size: int = 32,
) -> None:
    """Write NAME.masks.npz beside each NAME.npz that lacks one.

    Args:
        input_size: The teacher's resolution. It was trained at 1024.
        image_size: The resolution at which the shards' images are decoded.
    """
    model = load_teacher(teacher, input_size)
    for path in shard_paths:
        if not get_mask_path(path).exists():
            shard = read_shard(path, image_size)
            labeled = label_shard(model, shard, batch_size)
            with atomic(get_mask_path(path)) as temporary_path:
                np.savez(temporary_path, **labeled)
            object_count = (shard["labels"] >= 0).sum()
            print(f"{path.name}: {len(labeled['masks'])} masks of {object_count} boxes", flush=True)


if __name__ == "__main__":
    cyclopts.run(main)
