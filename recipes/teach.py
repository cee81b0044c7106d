"""Label the training photos with SAM 2.1, from the dataset's boxes, DETR's and a grid of points.

Finished shards are kept, so running it again resumes.
"""

from pathlib import Path

import cv2
import cyclopts
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import box_iou, masks_to_boxes, nms
from transformers import Sam2Model

from crispseg.media import read_image
from crispseg.models.detectors.detr import published_detr
from crispseg.models.layers import Normalize
from crispseg.structures import Mask
from recipes.labels import (
    CACHE,
    FIRST_VOC_ID,
    HINT_OF_ID,
    Label,
    Photo,
    Source,
    mask_of,
    read_photos,
    write_shard,
)

SIDE = 1024
SHARD = 32


def overlaps(first: Tensor, second: Tensor) -> Tensor:
    """IoU between each of (A, H, W) and each of (B, H, W) masks."""
    first, second = first.flatten(1).float(), second.flatten(1).float()
    shared = first @ second.T
    return shared / (first.sum(1)[:, None] + second.sum(1) - shared).clamp(min=1e-6)


def without_specks(mask: Mask) -> Mask:
    """Drop the tiny islands and pinholes that the teacher leaves where it is unsure."""
    if not mask.area:
        return mask
    crop, smallest = np.pad(mask.crop, 1), min(24, 0.02 * mask.area)
    for value in (True, False):
        _, parts, stats, _ = cv2.connectedComponentsWithStats((crop == value).view(np.uint8))
        crop = crop ^ ((stats[:, cv2.CC_STAT_AREA] < smallest)[parts] & (parts > 0))
    return Mask.from_crop(crop, mask.top - 1, mask.left - 1, mask.size)


class Teacher:
    def __init__(self, name: str, device: str, points: int) -> None:
        self.device, self.on_gpu = device, device == "cuda"
        self.sam = Sam2Model.from_pretrained(name, dtype=torch.float32).to(device).eval()
        self.detr = published_detr().to(device)
        self.normalize = Normalize().to(device)
        steps = (torch.arange(points, device=device) + 0.5) * SIDE / points
        self.grid = torch.cartesian_prod(steps, steps)

    def label(self, index: int, photo: Photo) -> list[Label]:
        pixels = torch.tensor(read_image(photo.path), device=self.device)[None]
        size = (pixels.shape[1], pixels.shape[2])
        square = F.interpolate(self.normalize(pixels), (SIDE, SIDE), mode="bicubic")
        with torch.autocast(self.device, torch.bfloat16, self.on_gpu):
            embeddings = [level.float() for level in self.sam.get_image_embeddings(square)]

        annotations = [a for a in photo.annotations if not a["iscrowd"]]
        drawn = [
            Label(index, Source.DATASET, HINT_OF_ID[a["category_id"]], mask)
            for a in annotations
            if (mask := mask_of(a, size)).area
        ]
        known = torch.tensor([x.mask.box for x in drawn], device=self.device).reshape(-1, 4)
        known = known * torch.tensor([SIDE / size[1], SIDE / size[0]] * 2, device=self.device)
        redrawn, redrawn_hints = self._redraw(embeddings, known, drawn)
        detected, detected_hints = self._detect(embeddings, pixels, known)
        pointed = self._point(embeddings, torch.cat([redrawn, detected]))

        # VOC's masks stop short of the outline, so they only choose among the teacher's.
        labels = drawn if photo.record["id"] < FIRST_VOC_ID else []
        for source, logits, hints in (
            (Source.TEACHER_ON_DATASET_BOX, redrawn, redrawn_hints),
            (Source.TEACHER_ON_DETECTION, detected, detected_hints),
            (Source.TEACHER_ON_POINT, pointed, [0] * len(pointed)),
        ):
            masks = (F.interpolate(logits[:, None], size, mode="bicubic")[:, 0] > 0).cpu().numpy()
            for full, hint in zip(masks, hints, strict=True):
                if (mask := without_specks(Mask.from_array(full))).area >= 16:
                    labels.append(Label(index, source, hint, mask))
        return labels

    def _ask(self, embeddings: list[Tensor], several: bool, **prompt: Tensor) -> tuple[Tensor, ...]:
        """(prompts, 1 or 3, 256, 256) logits, and the IoU that the teacher expects of each."""
        if not next(iter(prompt.values())).numel():
            empty = torch.zeros(0, 3 if several else 1, 256, 256, device=self.device)
            return empty, empty[..., 0, 0]
        # bfloat16 would round the prompts' coordinates by whole pixels.
        with torch.autocast(self.device, torch.float16, self.on_gpu):
            answer = self.sam(image_embeddings=embeddings, multimask_output=several, **prompt)
        return answer.pred_masks[0].float(), answer.iou_scores[0].float()

    def _redraw(
        self, embeddings: list[Tensor], boxes: Tensor, drawn: list[Label]
    ) -> tuple[Tensor, list[int]]:
        """For each of the dataset's masks, the teacher's closest answer, if it is close."""
        single, _ = self._ask(embeddings, False, input_boxes=boxes[None])
        if not drawn:
            return single[:, 0], []
        several, _ = self._ask(embeddings, True, input_boxes=boxes[None])
        options = torch.cat([single, several], 1)
        truth = torch.tensor(np.stack([x.mask.to_array() for x in drawn]), device=self.device)
        truth = F.interpolate(truth[:, None].float(), (256, 256), mode="area")
        shared = ((options > 0) * truth).sum((2, 3))
        iou, best = (shared / (((options > 0) + truth).sum((2, 3)) - shared)).max(1)
        rows = (iou > 0.6).nonzero()[:, 0]
        return options[rows, best[rows]], [drawn[row].hint for row in rows.tolist()]

    def _detect(
        self, embeddings: list[Tensor], pixels: Tensor, known: Tensor
    ) -> tuple[Tensor, list[int]]:
        """Masks for the objects that DETR finds and the dataset leaves out."""
        scale = 768 / min(pixels.shape[1:3])
        larger = F.interpolate(pixels.permute(0, 3, 1, 2).float(), None, scale, "bilinear")
        scores, boxes = self.detr.decode(self.detr.encode(larger.permute(0, 2, 3, 1)))
        scores, best = scores[0][:, list(HINT_OF_ID)].max(1)
        boxes = boxes[0].clamp(0, 1) * SIDE
        rows = nms(boxes, scores, 0.6)
        rows = rows[(scores[rows] > 0.5) & (box_iou(boxes[rows], known) < 0.5).all(1)]
        logits, expected = self._ask(embeddings, False, input_boxes=boxes[rows][None])
        solid = (expected[:, 0] > 0.7) & (logits > 0).flatten(1).any(1)
        rows, logits = rows[solid], logits[solid, 0]
        fills = box_iou(4 * masks_to_boxes(logits > 0) + 2, boxes[rows]).diagonal() > 0.5
        return logits[fills], (best[rows[fills]] + 1).tolist()

    def _point(self, embeddings: list[Tensor], taken: Tensor, most: int = 32) -> Tensor:
        """Confident, distinct masks of anything else: other objects, parts and surfaces."""
        logits, expected = self._ask(embeddings, True, input_points=self.grid[None, :, None])
        logits, expected = logits.flatten(0, 1), expected.flatten()
        certain, possible = (logits > 1).sum((1, 2)), (logits > -1).sum((1, 2))
        good = (expected > 0.8) & (certain > 0.88 * possible) & (certain > 16)
        good &= possible < 0.4 * 256**2
        logits = logits[good][expected[good].argsort(descending=True)]
        # A part that fills most of an object's box would teach the head to answer with parts.
        masks = torch.cat([taken, logits]) > 0
        outlines = masks_to_boxes(masks[: len(taken)])
        repeats = overlaps(masks[len(taken) :], masks) > 0.6
        repeats = repeats.tril(len(taken) - 1).any(1)
        logits = logits[~repeats][: 2 * most]
        return logits[(box_iou(masks_to_boxes(logits > 0), outlines) < 0.5).all(1)][:most]


@torch.inference_mode()
def main(
    data: Path,
    *,
    teacher: str = "facebook/sam2.1-hiera-base-plus",
    points: int = 12,
    part: int = 0,
    parts: int = 1,
    cache: Path = CACHE,
) -> None:
    """Write the labels of DATA to the cache. Several processes can each take one `part`."""
    model = Teacher(teacher, "cuda" if torch.cuda.is_available() else "cpu", points)
    photos = list(enumerate(read_photos(data)))
    for start in range(part * SHARD, len(photos), parts * SHARD):
        path = cache / "labels" / f"{start:06}.npz"
        if not path.exists():
            labels = [x for item in photos[start : start + SHARD] for x in model.label(*item)]
            write_shard(path, labels)
            print(f"{path.name}: {np.bincount([x.source for x in labels])} masks", flush=True)


if __name__ == "__main__":
    cyclopts.run(main)
