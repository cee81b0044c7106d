"""Train the two networks that read a user's mask, and add them to the model folder.

Each starts as the shipped refiner. The run is saved as it goes, and the same command resumes it.
"""

import pickle
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import cyclopts
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from crispseg.files import atomic
from crispseg.model_folder import SHIPPED
from crispseg.models.heads.refiner import GuidedRefiner
from crispseg.training.losses.mask_head import mask_loss
from recipes import lessons
from recipes.cases import make_cases
from recipes.labels import CACHE
from recipes.losses import refiner_loss
from recipes.train import make_optimizers

BATCH, PEAK_RATE, SAVE_EVERY = 24, 4e-3, 250
Loss = Callable[[Tensor, Tensor, Tensor], Tensor]


class Round(NamedTuple):
    mild: float
    """The share of masks whose only mistake is a coarse grid."""
    window_steps: int
    tile_steps: int


# The first round teaches bold repairs, and the second to tell when they are not needed.
ROUNDS = (Round(0, 3000, 6000), Round(0.45, 2750, 3750))


def window_loss(_: Tensor, after: Tensor, truth: Tensor) -> Tensor:
    return mask_loss(after, truth).mean()


def tile_loss(before: Tensor, after: Tensor, truth: Tensor) -> Tensor:
    return refiner_loss(before, after, truth, torch.ones(len(truth)))[0]


def from_the_refiner() -> GuidedRefiner:
    """A network that does what the shipped refiner does, and is yet to notice the mask."""
    network = GuidedRefiner()
    own = network.state_dict()
    for key, value in load_file(SHIPPED / "refiner.safetensors").items():
        place = own[key.removeprefix("refiner.").replace("at_quarter", "at_quarter.0")]
        place.zero_()[tuple(map(slice, value.shape))] = value
    return network


def fit(
    network: GuidedRefiner, path: Path, columns: Sequence[Tensor], loss_of: Loss, steps: int
) -> None:
    rate, first = torch.zeros(()), 0
    network.train().to(memory_format=torch.channels_last)
    if path.exists():
        saved = torch.load(path)
        network.load_state_dict(saved["weights"])
        first = saved["steps"]
    optimizers, figures = make_optimizers(network, rate, 0.02), []
    torch.manual_seed(first)
    for step in range(first, steps):
        rate.fill_(PEAK_RATE * min((step - first + 1) / 30, 1) * min((1 - step / steps) / 0.7, 1))
        pixels, before, given, truth = lessons.varied(columns, BATCH)
        after = before + network(pixels, before, given)
        loss = loss_of(before, after, truth)
        network.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(network.parameters(), 2.0, error_if_nonfinite=True)
        for optimizer in optimizers:
            optimizer.step()
        wrong = [((x > 0) != (truth > 0.5)).float().mean() for x in (given - 127, before, after)]
        figures.append(torch.stack([loss.detach(), *wrong]))
        if (step + 1) % SAVE_EVERY == 0 or step + 1 == steps:
            with atomic(path) as scratch:
                torch.save({"weights": network.state_dict(), "steps": step + 1}, scratch)
            line = "{}, step {}: loss {:.4f}; wrong cells: mask {:.4f}, logits {:.4f}, both {:.4f}"
            print(line.format(path.stem, step + 1, *torch.stack(figures).mean(0)), flush=True)
            figures = []
    network.eval()


def save(network: GuidedRefiner, path: Path) -> None:
    weights = {
        f"refiner.{key}": (value.half() if value.ndim > 1 else value).contiguous()
        for key, value in network.state_dict().items()
    }
    with atomic(path) as scratch:
        save_file(weights, scratch)
        scratch.chmod(0o644)


def _scenes(data: Path, cache: Path, count: int, number: int) -> lessons.Scenes:
    path = cache / f"cases-{count}-{number}.pickle"
    if not path.exists():
        part, mild = slice((number - 1) * count, number * count), ROUNDS[number - 1].mild
        with atomic(path) as scratch:
            scratch.write_bytes(pickle.dumps(list(make_cases(data, cache, part, mild))))
    return pickle.loads(path.read_bytes())


def main(data: Path, *, photos: int = 900, out: Path = SHIPPED, cache: Path = CACHE) -> None:
    """Train the network for windows and then the one for tiles, on new `photos` in each round."""
    first, second = from_the_refiner(), from_the_refiner()
    for number, plan in enumerate(ROUNDS, 1):
        scenes = _scenes(data, cache, photos, number)
        windows = lessons.stacked(lessons.windows(scenes))
        fit(first, cache / f"mask-prompt-{number}.pt", windows, window_loss, plan.window_steps)
        with torch.no_grad():
            batches = zip(*(column.split(BATCH) for column in windows[:3]), strict=True)
            logits = torch.cat([batch[1] + first(*batch) for batch in batches]).numpy()
        tiles = lessons.stacked(lessons.tiles(scenes, logits))
        print(f"round {number}: {len(windows[0]):,} windows, {len(tiles[0]):,} tiles")
        fit(second, cache / f"guided-refiner-{number}.pt", tiles, tile_loss, plan.tile_steps)
    save(first, out / "mask-prompt.safetensors")
    save(second, out / "guided-refiner.safetensors")


if __name__ == "__main__":
    cyclopts.run(main)
