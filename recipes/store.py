"""Every training photo and mask, held on the device so that batches are made there."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor

from crispseg.media import read_image
from recipes.labels import Label, Source, read_photos, read_shard

BORDER = 2
SOURCE_WEIGHTS = {
    Source.DATASET: 4.0,
    Source.TEACHER_ON_DATASET_BOX: 2.0,
    Source.TEACHER_ON_DETECTION: 2.5,
    Source.TEACHER_ON_POINT: 0.5,
}


def _softened(label: Label) -> np.ndarray:
    """Round off the pixel steps, which enlarging would show, yet keep one-pixel lines."""
    crop = np.pad(label.mask.crop, BORDER).view(np.uint8) * np.uint8(255)
    return cv2.addWeighted(crop, 0.3, cv2.GaussianBlur(crop, (3, 3), 0), 0.7, 0).ravel()


class Store:
    """Photos padded to one size, and masks as crops laid end to end. Objects are row numbers."""

    def __init__(self, data: Path, cache: Path, device: str) -> None:
        photos = read_photos(data)
        with ThreadPoolExecutor() as pool:
            shards = pool.map(read_shard, sorted((cache / "labels").glob("*.npz")))
            labels = [label for shard in shards for label in shard]
            if not labels:
                raise SystemExit(f"no labels in {cache}; run `python -m recipes.teach` first")
            images = list(pool.map(read_image, [photo.path for photo in photos]))
        crops = [_softened(label) for label in labels]

        def column(values: object) -> Tensor:
            return torch.as_tensor(np.asarray(values), device=device)

        self.device = device
        self.sizes = column([image.shape[1::-1] for image in images]).float()
        self.side = int(self.sizes.max())
        self.images = torch.zeros(len(images), self.side, self.side, 3, dtype=torch.uint8)
        for slot, image in zip(self.images.numpy(), images, strict=True):
            slot[: image.shape[0], : image.shape[1]] = image
        self.images = self.images.to(device)

        self.pixels = column(np.concatenate(crops))
        self.starts = column(np.cumsum([0] + [len(crop) for crop in crops[:-1]]))
        self.boxes = column([label.mask.box for label in labels]).float()
        self.areas = column([label.mask.area for label in labels]).float()
        self.photos = column([label.photo for label in labels])
        self.sources = column([int(label.source) for label in labels])
        self.hints = column([label.hint for label in labels])
        self.held_out = column([photo.held_out for photo in photos])[self.photos]

        # Labels arrive in photo order, so a photo's objects are consecutive rows.
        self.counts = self.photos.bincount(minlength=len(photos))
        self.firsts = self.counts.cumsum(0) - self.counts
        self.most = int(self.counts.max())

        # AP counts each class alike, so rare classes are drawn more often.
        frequency = self.hints.bincount().float()
        balance = (frequency[1:].mean() / frequency[self.hints]).pow(0.4).clamp(max=2.5)
        self.weights = column(list(SOURCE_WEIGHTS.values())).float()[self.sources]
        self.weights *= torch.where(self.hints > 0, 1.4 * balance, 1.0)

    def read_masks(self, objects: Tensor, points: Tensor) -> Tensor:
        """Read the masks of (M,) objects bilinearly, in 0..1, at (M, H, W, 2) photo points."""
        boxes = self.boxes[objects][:, None, None]
        extent = boxes[..., 2:] - boxes[..., :2] + 2 * BORDER
        local = (points - boxes[..., :2] + BORDER - 0.5).clamp(min=0).minimum(extent - 1.01)
        corner = local.floor()
        across, down = (local - corner).unbind(-1)
        width = extent[..., 0].long()
        first = self.starts[objects][:, None, None] + corner[..., 1].long() * width
        first += corner[..., 0].long()
        upper, lower = (
            torch.lerp(self.pixels[at].float(), self.pixels[at + 1].float(), across)
            for at in (first, first + width)
        )
        return torch.lerp(upper, lower, down) / 255
