"""Train YOLO26n-seg or torchvision's Mask R-CNN for a time, and score it as crispseg is scored.

    pip install ultralytics
    python benchmarks/train_peers.py yolo|maskrcnn DATA --minutes 20 --cores 1

The time is the processor's, so other work on the machine takes none of it, and it covers training
alone. Neither peer has its COCO weights. Mask R-CNN starts from DETR's ResNet-50, which was trained
on COCO; YOLO starts from random weights. Their defaults suit a GPU and would make few steps here,
so both get small photos and batches.
"""

import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Literal

import cyclopts
import numpy as np
import torch

import crispseg
from crispseg.datasets import Dataset, read_dataset, write_dataset
from crispseg.structures import Instances, Mask

LONG_SIDE = 416
Clock = Callable[[], float]
Finder = Callable[[np.ndarray, float], tuple]
"""From RGB pixels and a threshold to tensors of boxes, scores, labels and masks."""


@dataclass
class Peer:
    classes: tuple[str, ...]
    find: Finder

    @torch.inference_mode()
    def predict(self, pixels: np.ndarray, *, conf: float) -> Instances:
        boxes, scores, labels, masks = self.find(pixels, conf)
        masks = tuple(Mask.from_array(mask.numpy() > 0.5) for mask in masks)
        return Instances(boxes, scores, labels, masks, self.classes, pixels.shape[:2])


def yolo(dataset: Dataset, seconds: float, clock: Clock, cores: int, scratch: Path) -> Finder:
    os.environ["YOLO_OFFLINE"] = "true"
    from ultralytics import YOLO
    from ultralytics.engine import trainer

    trainer.time = SimpleNamespace(time=clock)
    write_dataset(dataset, "yolo", scratch / "data")
    model = YOLO("yolo26n-seg.yaml")
    model.add_callback("on_train_epoch_start", lambda _: torch.set_num_threads(cores))
    model.train(
        data=next((scratch / "data").glob("*.yaml")),
        time=seconds / 3600,
        imgsz=LONG_SIDE,
        batch=4,
        nbs=4,  # By default it makes a step only every 64 photos.
        optimizer="AdamW",
        lr0=0.002,
        momentum=0.9,
        warmup_bias_lr=0.0,
        cache="ram",
        val=False,
        plots=False,
        amp=False,
        device="cpu",
        project=scratch,
    )

    def find(pixels: np.ndarray, conf: float) -> tuple:
        options = {"conf": conf, "imgsz": LONG_SIDE, "retina_masks": True, "verbose": False}
        found = model.predict(np.ascontiguousarray(pixels[..., ::-1]), device="cpu", **options)[0]
        masks = found.masks.data if found.masks else ()
        return found.boxes.xyxy, found.boxes.conf, found.boxes.cls, masks

    return find


def _coco_resnet() -> dict[str, torch.Tensor]:
    from safetensors.torch import load_file

    from crispseg.hub import fetch
    from crispseg.model_folder import DETR, DETR_REVISION

    weights = load_file(fetch(DETR, "config.json", DETR_REVISION) / "model.safetensors")
    prefix = "model.backbone.conv_encoder.model."
    return {k.removeprefix(prefix): v for k, v in weights.items() if k.startswith(prefix)}


def _mirrored_examples(dataset: Dataset) -> Iterator[tuple[torch.Tensor, dict]]:
    from torchvision.ops import masks_to_boxes
    from torchvision.transforms.v2.functional import resize

    examples = []
    for sample in dataset.splits["train"]:
        size = [round(side * LONG_SIDE / max(sample.size)) for side in sample.size]
        photo = resize(torch.tensor(sample.pixels()).permute(2, 0, 1), size) / 255
        whole = (torch.from_numpy(found.mask().to_array())[None] for found in sample.objects)
        masks = torch.cat([resize(mask.float(), size) > 0.5 for mask in whole])
        shown, labels = masks.flatten(1).any(1), torch.tensor([o.label for o in sample.objects])
        examples.append((photo, masks[shown].byte(), labels[shown] + 1))
    while True:
        for row in torch.randperm(len(examples)).tolist():
            photo, masks, labels = examples[row]
            if torch.rand(1) < 0.5:
                photo, masks = photo.flip(-1), masks.flip(-1)
            boxes = masks_to_boxes(masks) + torch.tensor([0, 0, 1, 1])
            yield photo, {"boxes": boxes, "labels": labels, "masks": masks}


def maskrcnn(dataset: Dataset, seconds: float, clock: Clock, cores: int, _: Path) -> Finder:
    from torchvision.models.detection import MaskRCNN
    from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

    torch.set_num_threads(cores)
    backbone = resnet_fpn_backbone(backbone_name="resnet50", weights=None, trainable_layers=0)
    backbone.body.load_state_dict(_coco_resnet())
    sizes = {"min_size": LONG_SIDE, "max_size": LONG_SIDE, "box_detections_per_img": 150}
    model = MaskRCNN(backbone, len(dataset.classes) + 1, box_batch_size_per_image=48, **sizes)
    model.to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW([w for w in model.parameters() if w.requires_grad], fused=True)
    examples = _mirrored_examples(dataset)
    next(examples)  # Decodes the photos, off the clock.
    began = clock()
    for step, (photo, target) in enumerate(examples, 1):
        if (progress := (clock() - began) / seconds) >= 1:
            break
        optimizer.param_groups[0]["lr"] = 3e-4 * min(step / 20, 1, (1 - progress) / 0.6)
        optimizer.zero_grad()
        (loss := sum(model([photo], [target]).values())).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 5)
        optimizer.step()
        print(f"{progress:.0%}, step {step}: loss {loss.item():.3f}", flush=True)
    model.eval()

    def find(pixels: np.ndarray, conf: float) -> tuple:
        model.roi_heads.score_thresh = conf
        found = model([torch.tensor(pixels).permute(2, 0, 1) / 255])[0]
        return found["boxes"], found["scores"], found["labels"] - 1, found["masks"][:, 0]

    return find


def main(
    peer: Literal["yolo", "maskrcnn"], data: Path, *, minutes: float = 20, cores: int = 1
) -> None:
    torch.manual_seed(0)
    dataset, train = read_dataset(data), {"yolo": yolo, "maskrcnn": maskrcnn}[peer]
    with TemporaryDirectory() as scratch:
        find = train(
            dataset, 60 * minutes, lambda: time.process_time() / cores, cores, Path(scratch)
        )
        print(f"{peer} on {data.name}\n{crispseg.evaluate(Peer(dataset.classes, find), dataset)}")


if __name__ == "__main__":
    cyclopts.run(main)
