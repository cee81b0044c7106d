"""The refiner's lessons: tiles on the outlines of the head's masks and of roughened true ones."""

import torch
from torch import Tensor
from torch.nn import functional as F

from crispseg.structures.windows import LOGIT_LIMIT, TILE_SIDE, WINDOW_SIDE
from recipes.prompts import Prompts
from recipes.scenes import CANVAS, Scenes, chance, lattice, read, uniform
from recipes.store import Store


def boundary(masks: Tensor, width: int) -> Tensor:
    """RefineMask's two-sided band, within `width` cells of the outline of (M, 1, H, W) masks."""
    masks, side = masks.float(), 2 * width + 1
    return F.max_pool2d(masks, side, 1, width) + F.max_pool2d(-masks, side, 1, width)


def _roughened(targets: Tensor) -> Tensor:
    """Logits as another model might give them: the truth squeezed through a coarse grid."""
    rough, which = targets, torch.randint(4, (len(targets), 1, 1, 1))
    for index, side in enumerate((17, 33, 44)):
        squeezed = F.interpolate(targets, side, mode="area")
        squeezed = F.interpolate(squeezed, WINDOW_SIDE, mode="bilinear")
        rough = torch.where(which == index, squeezed, rough)
    return (rough - 0.5) * uniform(6, 20, len(targets), 1, 1, 1)


def draw_tiles(
    store: Store, scenes: Scenes, prompts: Prompts, logits: Tensor, each: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return T tiles' (T, S, S, 3) pixels, (T, S, S) logits and targets, and (T,) usability."""
    count, objects = prompts.objects.shape
    rough = chance(0.35, len(logits), 1, 1, 1)
    logits = torch.where(rough, _roughened(prompts.targets), logits.float())
    logits = logits.clamp(-LOGIT_LIMIT, LOGIT_LIMIT)
    windows = prompts.windows.flatten(0, 1)
    cells = (windows[:, 2:] - windows[:, :2]) / WINDOW_SIDE

    # Polygons teach no exact edge, and a pasted object teaches it best.
    worth = prompts.usable * (1 - prompts.style) * (1 + 2 * (prompts.layers.flatten() > 0))
    worth = worth * (cells.amax(1) - 0.7).clamp(min=0)
    outlines = boundary(logits > 0, 1).flatten(1)
    odds = (worth * outlines.sum(1)).view(count, objects)
    slots = (odds + 1e-9).multinomial(each, True)
    rows = (slots + objects * torch.arange(count)[:, None]).flatten()
    spot = (outlines[rows] * torch.rand(len(rows), WINDOW_SIDE**2)).argmax(1)
    spot = torch.stack([spot % WINDOW_SIDE, spot // WINDOW_SIDE], 1) + 0.5
    windows, cells, total = windows[rows], cells[rows], len(rows)

    # Half-size tiles have finer labels than the teacher can give at full size.
    step = 1 + (chance(0.45, total) & (cells.amax(1) > 2))[:, None]
    half = step * TILE_SIDE / 2
    centres = (windows[:, :2] + spot * cells + half * uniform(-0.8, 0.8, total, 2)).round()
    points = lattice(torch.cat([centres - half, centres + half], 1), TILE_SIDE)
    points = points.clamp(0.5, CANVAS - 0.5)  # As in prediction, a photo's last pixel repeats.
    pixels = read(scenes.pixels, points.view(count, -1, TILE_SIDE, 2))
    pixels = pixels.permute(0, 2, 3, 1).reshape(total, TILE_SIDE, TILE_SIDE, 3)
    chosen = prompts.objects.gather(1, slots), prompts.layers.gather(1, slots)
    targets = scenes.read_masks(store, *chosen, points)

    # The head is less exact on new photos than on these, so its outline is bent a little.
    bend = F.interpolate(torch.randn(total, 2, 4, 4), TILE_SIDE, mode="bicubic").permute(0, 2, 3, 1)
    bend = bend * uniform(-0.2, 0.7, total, 1, 1, 1).clamp(min=0)
    local = (points - windows[:, None, None, :2]) / cells[:, None, None] + bend
    coarse = read(logits[rows] + LOGIT_LIMIT, local)[:, 0] - LOGIT_LIMIT
    hard = (rough[rows] & chance(0.25, total, 1, 1, 1))[:, 0]
    return pixels, torch.where(hard, 4 * coarse.sign(), coarse), targets, (worth[rows] > 0).float()
