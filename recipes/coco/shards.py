"""Training images in shards on disk, and decoded on the device."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

MAX_OBJECT_COUNT = 48
MASK_SIZE = 64
"""A mask is stored as the coverage, in 0..255, of this many cells across its box."""

Shard = dict[str, NDArray]
"""`images` (N, S, S, 3); `aspects` (N, 2), the original width and height over the longer side;
normalized xyxy `boxes` (N, 48, 4); `labels` (N, 48), -1 for padding; sampling `weights` (N,).
With masks, also `masks` (M, 64, 64) and `mask_indices` (N, 48), -1 for an object without one."""


class Tiles(NamedTuple):
    """Four images for each of N mosaics: a shard's fields with the leading shape (N, 4)."""

    images: Tensor
    aspects: Tensor
    boxes: Tensor
    labels: Tensor
    mask_indices: Tensor


def get_mask_path(shard_path: Path) -> Path:
    return shard_path.with_suffix(".masks.npz")


def read_shard(path: Path, image_size: int) -> Shard:
    def decode_image(data: NDArray) -> NDArray:
        image = cv2.imdecode(data, cv2.IMREAD_COLOR_RGB)
        return cv2.resize(image, (image_size, image_size), interpolation=cv2.INTER_AREA)

    shard = dict(np.load(path))
    files = np.split(shard.pop("jpeg"), shard.pop("offsets")[:-1])
    with ThreadPoolExecutor(6) as pool:
        return shard | {"images": np.stack(list(pool.map(decode_image, files)))}


class DeviceDataset:
    """Preallocated, so that shards can be added while a CUDA graph samples from it."""

    def __init__(self, capacity: int, image_size: int, device: str, mask_capacity: int = 1) -> None:
        self.image_size, self.image_count, self.mask_count = image_size, 0, 0
        with torch.device(device):
            self.fields = Tiles(
                torch.zeros(capacity, image_size, image_size, 3, dtype=torch.uint8),
                torch.ones(capacity, 2),
                torch.zeros(capacity, MAX_OBJECT_COUNT, 4),
                torch.full((capacity, MAX_OBJECT_COUNT), -1),
                torch.full((capacity, MAX_OBJECT_COUNT), -1),
            )
            self.weights = torch.zeros(capacity, dtype=torch.float64)
            self.masks = torch.zeros(mask_capacity, MASK_SIZE, MASK_SIZE, dtype=torch.uint8)
            self.styles = torch.zeros(mask_capacity)

    def add_shard(self, shard: Shard, style: float = 0) -> None:
        """`style` is the mask head's conditioning: 0 for SAM's masks and 1 for COCO's polygons."""
        rows = slice(self.image_count, self.image_count + len(shard["images"]))
        for name, field in (*self.fields._asdict().items(), ("weights", self.weights)):
            if name in shard:
                field[rows] = torch.from_numpy(shard[name]).to(field.device)
        self.image_count = rows.stop
        if "masks" in shard:
            indices = self.fields.mask_indices[rows]
            indices += self.mask_count * (indices >= 0)
            rows = slice(self.mask_count, self.mask_count + len(shard["masks"]))
            self.masks[rows] = torch.from_numpy(shard["masks"]).to(self.masks.device)
            self.styles[rows], self.mask_count = style, rows.stop

    def sample_tiles(self, batch_size: int) -> Tiles:
        cumulative = self.weights.cumsum(0)
        draws = torch.rand(batch_size, 4, device=cumulative.device) * cumulative[-1]
        indices = torch.searchsorted(cumulative, draws).clamp(max=len(cumulative) - 1)
        return Tiles(*(field[indices] for field in self.fields))
