"""Train a backbone's neck and head, and the refiner, on the cached labels.

The run is saved every minute, and the same command resumes it.
"""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import cyclopts
import torch
from torch import Tensor, nn

from crispseg.files import atomic
from crispseg.models.backbones.mobilenet import MobileNet
from crispseg.models.detectors.detr import Detr, published_detr
from crispseg.models.heads.prompted import PromptedHead
from crispseg.models.heads.refiner import Refiner
from crispseg.models.neck import Neck
from crispseg.structures.windows import FEATURE_SIDES
from crispseg.training.losses.mask_head import head_losses, mask_iou
from crispseg.training.losses.terms import mean
from crispseg.training.muon import Muon, suits_muon
from crispseg.training.windows import crop
from recipes.coco.optimization import capture_graph
from recipes.labels import CACHE, Source
from recipes.losses import refiner_loss
from recipes.prompts import Prompts, draw_prompts, sometimes_without
from recipes.scenes import Scenes, compose
from recipes.store import Store
from recipes.tiles import draw_tiles

Backbone = Literal["detr", "mobilenet"]
OBJECTS_A_SCENE, TILES_A_SCENE = 20, 12


class Student(nn.Module):
    """Everything that is trained. DETR stays frozen, since it also finds the boxes."""

    def __init__(self, backbone: Backbone, device: str) -> None:
        super().__init__()
        self.mobilenet = MobileNet(imagenet=True) if backbone == "mobilenet" else None
        neck = Neck((self.mobilenet or Detr).channels)
        self.masker = nn.ModuleDict({"neck": neck, "head": PromptedHead()})
        self.refiner = Refiner()
        self.to(device, memory_format=torch.channels_last)
        features = self.mobilenet or (
            published_detr().to(device, memory_format=torch.channels_last).encode
        )
        self.parts: dict[str, Callable] = {
            "image": lambda pixels: self.masker.neck(features(pixels)),
            "head": self._prompt,
            "refiner": self.refiner,
        }
        self.precision = torch.autocast(device, torch.bfloat16, device == "cuda", False)

    def _prompt(
        self, maps: list[Tensor], pixels: Tensor, boxes: Tensor, windows: Tensor, *rest: Tensor
    ) -> list[Tensor]:
        crops = [
            crop(level, windows / stride, side)
            for level, (stride, side) in zip(maps, FEATURE_SIDES.items(), strict=True)
        ]
        return self.masker.head(crops, pixels, boxes.flatten(0, 1), windows.flatten(0, 1), *rest)

    def masks(self, scenes: Scenes, asked: Prompts, hints: Tensor, style: Tensor) -> list[Tensor]:
        with self.precision:
            maps = self.parts["image"](scenes.pixels.permute(0, 2, 3, 1).contiguous())
            return self.parts["head"](maps, asked.pixels, asked.boxes, asked.windows, hints, style)


def make_optimizers(student: nn.Module, rate: Tensor, decay: float) -> list[torch.optim.Optimizer]:
    """Muon for the hidden convolutions, AdamW for the rest. All read the one `rate` tensor."""
    hidden, other = {}, []
    for name, weight in student.named_parameters():
        if suits_muon(weight):
            hidden[weight] = (
                0.3 if name.startswith("mobilenet") else 1.0
            )  # Keep ImageNet's lessons.
        else:
            other.append(weight)
    adam = torch.optim.AdamW(other, rate, (0.9, 0.98), weight_decay=0.01, fused=True)
    for group in adam.param_groups:
        group["capturable"] = rate.is_cuda
    return [Muon(hidden, rate, decay), adam]


@torch.no_grad()
def held_out_iou(student: Student, store: Store, batch: int) -> list[float]:
    """Mean IoU with the dataset's masks: at styles 0, ½ and 1, then at 1 with no class hint."""
    weights = store.weights * store.held_out * (store.sources == Source.DATASET)
    devices = [0] if store.device == "cuda" else []
    results = []
    student.eval()
    with torch.random.fork_rng(devices), torch.compiler.set_stance("force_eager"):
        torch.manual_seed(0)
        for _ in range(4):
            with torch.device(store.device):
                scenes = compose(store, weights, batch, augment=False)
                asked = draw_prompts(store, weights, scenes, OBJECTS_A_SCENE, noise=0.5)
            for style, hinted in ((0, 1), (0.5, 1), (1, 1), (1, 0)):
                styles = torch.full_like(asked.style, style)
                logits = student.masks(scenes, asked, asked.hints * hinted, styles)[1]
                results.append(mean(mask_iou(logits, asked.targets, asked.beyond), asked.usable))
    student.train()
    return torch.stack(results).view(4, -1).mean(0).tolist()


def main(
    data: Path,
    *,
    backbone: Backbone = "detr",
    minutes: float = 10,
    start_from: Path | None = None,
    batch: int = 24,
    peak_rate: float = 3e-3,
    decay: float = 0.1,
    compile: bool = False,
    graph: bool = True,
    cache: Path = CACHE,
) -> None:
    """Train on DATA for `minutes`. `start_from` is a run whose fitting weights are taken."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = True
    torch.manual_seed(0)
    store, student = Store(data, cache, device), Student(backbone, device)
    weights = store.weights * ~store.held_out
    rate = torch.zeros((), device=device)
    optimizers = make_optimizers(student, rate, decay)

    path, spent, steps = cache / f"{backbone}.pt", 0.0, 0
    if path.exists() or start_from:
        saved = torch.load(path if path.exists() else start_from, device)
        own = student.state_dict()
        fitting = {
            k: v for k, v in saved["weights"].items() if k in own and own[k].shape == v.shape
        }
        student.load_state_dict(own | fitting)
        if path.exists():
            spent, steps = saved["seconds"], saved["steps"]
        torch.manual_seed(saved["steps"])
    if compile:
        student.parts = {name: torch.compile(part) for name, part in student.parts.items()}

    def step() -> Tensor:
        with torch.device(device):
            scenes = compose(store, weights, batch)
            asked = draw_prompts(store, weights, scenes, OBJECTS_A_SCENE, noise=1)
            hints = sometimes_without(asked.hints)
        coarse, logits, quality = student.masks(scenes, asked, hints, asked.style)
        with torch.device(device):
            pixels, before, *truth = draw_tiles(
                store, scenes, asked, logits.detach(), TILES_A_SCENE
            )
        with student.precision:
            after = before + student.parts["refiner"](pixels, before)
        masks = mean(
            head_losses(coarse, logits, quality, asked.targets, asked.beyond), asked.usable
        )
        edges, errors_left = refiner_loss(before, after, *truth)
        student.zero_grad()
        (masks + edges).backward()
        nn.utils.clip_grad_norm_(student.parameters(), 2.0)
        for optimizer in optimizers:
            optimizer.step()
        iou = mean(mask_iou(logits, asked.targets, asked.beyond), asked.usable)
        return torch.stack([masks, iou, edges, errors_left]).detach()

    advance = capture_graph(step) if graph else step
    advance()
    first_step = steps
    while spent < 60 * minutes:
        figures, stop = [], min(spent + 60, 60 * minutes)
        while spent < stop:
            started = time.perf_counter()
            # The optimisers' momenta are not saved, so a resumed run warms up as a new one does.
            warmth = min((steps - first_step + 1) / 100, 1)
            rate.fill_(peak_rate * warmth * min((1 - spent / (60 * minutes)) / 0.7, 1))
            figures.append(advance().cpu())
            spent, steps = spent + time.perf_counter() - started, steps + 1
        means = torch.stack(figures).mean(0)
        if not means.isfinite().all():
            raise SystemExit(f"the loss is not finite; {path} holds the last good weights")
        with atomic(path) as scratch:
            torch.save({"weights": student.state_dict(), "seconds": spent, "steps": steps}, scratch)
        print(
            "{:.0f} s, step {}: head loss {:.4f}, IoU {:.4f}; refiner loss {:.4f}, errors left "
            "{:.3f}; held-out IoU {:.4f} {:.4f} {:.4f}, unhinted {:.4f}".format(
                spent, steps, *means.tolist(), *held_out_iou(student, store, batch)
            ),
            flush=True,
        )


if __name__ == "__main__":
    cyclopts.run(main)
