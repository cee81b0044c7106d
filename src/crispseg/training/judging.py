"""Fitting `crisp`'s judge to the labelled boxes of training photos and to the detector's."""

import time
from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import box_iou

from crispseg.datasets import Sample
from crispseg.inference.pipelines.crisp import Crisp, judged_pixels
from crispseg.inference.pyramid import Pyramid
from crispseg.models.judge import Judge
from crispseg.training.blurring import Blurs

TRUE_BOXES, FOUND_BOXES = 16, 16
"""The most that one photo gives."""
MOST_BOXES = 12_000
BLUR_RADIUS = 4
"""In pixels of what the judge sees."""
PENALTY = 300
"""On the squared weights, against the summed loss, for one class. More classes need larger ones."""


def rare_first(samples: Sequence[Sample]) -> list[Sample]:
    """An order whose every first part shows each class about as often as the photos allow."""
    seen: Counter[int] = Counter()
    turns = []
    for sample in samples:
        labels = {found.label for found in sample.objects if not found.crowd} or {-1}
        turns.append(min(seen[label] for label in labels))
        seen.update(labels)
    return [samples[row] for row in np.argsort(turns, kind="stable").tolist()]


def _boxes(sample: Sample, found: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """Some of a photo's labelled and `found` boxes, and the (M, 1 + K) probabilities due them."""
    if not sample.objects:
        return found, F.one_hot(torch.zeros(len(found)).long(), 1 + classes).float()
    true = torch.tensor([x.box for x in sample.objects], dtype=torch.float32)
    labels = torch.tensor([x.label for x in sample.objects])
    crowd = torch.tensor([x.crowd for x in sample.objects])
    is_void = torch.tensor([x.is_void for x in sample.objects])
    centres = (found[:, None, :2] + found[:, None, 2:]) / 2
    regions = true[crowd & ~is_void]
    in_crowd = ((centres > regions[:, :2]) & (centres < regions[:, 2:])).all(2).any(1)
    xs, ys = centres[:, 0].long().numpy().clip(0, np.array(sample.size[::-1]) - 1).T
    for void in (x for x in sample.objects if x.is_void):  # Its box can span the image.
        in_crowd |= torch.from_numpy(void.mask().to_array()[ys, xs])
    rarest = labels.bincount()[labels[~crowd]].argsort(stable=True)[:TRUE_BOXES]
    boxes = torch.cat([true[~crowd][rarest], found[~in_crowd]])
    ious, rows = (box_iou(boxes, true).nan_to_num() * ~crowd).max(1)
    right = ((ious - 0.35) / 0.3).clamp(0, 1)[:, None]
    return boxes, torch.cat([1 - right, right * F.one_hot(labels[rows], classes)], 1)


@torch.enable_grad()
def logistic_fit(features: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The weight and bias of a softmax from (M, C) features to (M, 1 + K) probabilities."""
    mean, variance = features.mean(0), features.var(0, correction=0)
    spread = (variance + 0.1 * variance.mean() + 1e-12).sqrt()
    standard, counts = (features - mean) / spread, targets.sum(0)
    # Rare classes count for more, or one threshold would hide them.
    targets = targets * (counts[1:].max() / counts.clamp(min=1)).clamp(min=1).sqrt()
    weight = features.new_zeros(targets.shape[1], features.shape[1], requires_grad=True)
    bias = (targets.sum(0) + 1).log().requires_grad_()
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=40, line_search_fn="strong_wolfe")
    penalty = PENALTY / (targets.shape[1] - 1) ** 0.5

    def loss() -> Tensor:
        optimizer.zero_grad()
        total = F.cross_entropy(F.linear(standard, weight, bias), targets, reduction="sum")
        (total := (total + penalty * weight.square().sum()) / len(targets)).backward()
        return total

    optimizer.step(loss)
    folded = weight.detach() / spread
    layer = torch.column_stack([folded, bias.detach() - folded @ mean])
    if (unseen := counts[1:] == 0).any() and not unseen.all():  # These get an average class's.
        layer[1:][unseen] = layer[1:][~unseen].mean(0)
    return layer[:, :-1], layer[:, -1]


@torch.no_grad()
def fit_judge(
    judge: Judge,
    pipeline: Crisp,
    samples: Sequence[Sample],
    blurs: Blurs,
    seed: int,
    seconds: float,
) -> None:
    """Use as many of the samples as `seconds` allow."""
    random = np.random.default_rng(seed)
    deadline, device = time.monotonic() + seconds, judge.classes.weight.device
    features, targets, count = [], [], 0
    for sample in rare_first(samples):
        photo = Pyramid(sample.pixels())
        found = pipeline.propose(pipeline.frame(photo), 0.02 / len(pipeline.classes))[0]
        # Mostly the best, but not only, since in a crowded photo all of those are right.
        ranks = np.unique(np.linspace(0, 1, FOUND_BOXES, endpoint=False) ** 2 * len(found) // 1)
        chosen = torch.from_numpy(found[ranks.astype(int)[: len(found)]])
        boxes, due = _boxes(sample, chosen, len(pipeline.classes))
        if len(boxes):
            windows = judged_pixels(photo, boxes.numpy())
            pixels = np.stack([blurs(window, random, BLUR_RADIUS) for window in windows])
            features.append(judge.describe(torch.from_numpy(pixels).to(device)))
            targets.append(due.to(device))
        if (count := count + len(boxes)) >= MOST_BOXES or (count and time.monotonic() > deadline):
            break
    weight, bias = logistic_fit(torch.cat(features), torch.cat(targets))
    judge.classes.load_state_dict({"weight": weight, "bias": bias})
