"""Train the class-agnostic detector from which `crisp` starts, on the shipped features."""

from pathlib import Path
from statistics import fmean

import cyclopts
import torch

from crispseg.datasets import Annotation, Sample
from crispseg.files import atomic
from crispseg.inference.runtimes.pytorch import usable_device
from crispseg.model_folder import SHIPPED
from crispseg.models.backbones.pretrained import make_backbone
from crispseg.models.networks.crisp import Crisp
from crispseg.options import SHIPPED_BACKBONE, CrispOptions
from crispseg.training.batches import Order, batches
from crispseg.training.examples import Examples
from crispseg.training.schedule import Schedule
from crispseg.training.warming import warm_up
from recipes.labels import CACHE, Label, Source, labels_by_photo, read_photos
from recipes.package import write_weights

STEPS_A_CHECKPOINT = 250


def _objects(labels: list[Label]) -> list[Annotation]:
    """Class 0 is COCO's objects. Class 1, the teacher's parts and surfaces, only teaches boxes."""
    drawn = any(label.source == Source.DATASET for label in labels)
    return [
        Annotation(
            int(label.source == Source.TEACHER_ON_POINT),
            label.mask.size,
            label.mask.to_rle()["counts"],
            label.mask.box,
            label.mask.area,
        )
        for label in labels
        if not (drawn and label.source == Source.TEACHER_ON_DATASET_BOX)
    ]


def _samples(data: Path, cache: Path) -> list[Sample]:
    photos, labels = read_photos(data), labels_by_photo(cache)
    return [
        Sample(photos[row].path, own[0].mask.size, _objects(own)) for row, own in labels.items()
    ]


def main(data: Path, *, steps: int = 7500, out: Path = SHIPPED, cache: Path = CACHE) -> None:
    """Write `detector.safetensors`, after training on DATA's labels from `recipes.teach`."""
    torch.manual_seed(0)
    samples, device = _samples(data, cache), torch.device(usable_device(None))
    options = CrispOptions(short_side=416, long_side=704)
    schedule = Schedule(learning_rate=3e-3, warmup_steps=50, scales=(0.7, 0.8, 0.9, 1, 1.2, 1.4))
    network = Crisp(options, classes=2, pretrained=False)
    network.backbone = make_backbone(SHIPPED_BACKBONE, pretrained=True)
    checkpoint, done = cache / "detector.pt", 0
    if checkpoint.exists():
        done, weights = torch.load(checkpoint, "cpu")
        network.detector.load_state_dict(weights)
    network.to(device, memory_format=torch.channels_last)

    examples = Examples(samples, options, schedule, cache_bytes=0)
    stream = batches(examples, Order(len(samples), schedule, 0, 1), done, 0, device)
    losses = []
    for loss in warm_up(network, stream, schedule, lambda step: (done + step) / steps, 2**32):
        losses.append(loss)
        if (step := done + len(losses)) % STEPS_A_CHECKPOINT == 0:
            with atomic(checkpoint) as scratch:
                torch.save((step, network.detector.state_dict()), scratch)
            print(f"step {step}: loss {fmean(losses[-STEPS_A_CHECKPOINT:]):.4f}", flush=True)

    state = {
        f"detector.{name}": value[:1] if name.startswith("classes.") else value
        for name, value in network.detector.state_dict().items()
    }
    write_weights(out / "detector.safetensors", state)


if __name__ == "__main__":
    cyclopts.run(main)
