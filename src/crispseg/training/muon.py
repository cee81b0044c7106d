"""Muon (Jordan et al. 2024). PyTorch's takes no convolutions and steps one matrix at a time."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor


def _orthogonalised(matrices: Tensor) -> Tensor:
    """Push the singular values of (B, rows, columns) towards 1, by Newton–Schulz steps."""
    tall = matrices.shape[1] > matrices.shape[2]
    wide = matrices.mT if tall else matrices
    wide = wide / (wide.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(5):
        gram = wide @ wide.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        wide = torch.baddbmm(wide, polynomial, wide, beta=3.4445)
    return wide.mT if tall else wide


def suits_muon(weight: Tensor) -> bool:
    return weight.ndim == 4 and min(weight.shape[:2]) >= 8


class Muon(torch.optim.Optimizer):
    """Updates are scaled to the size of AdamW's, so that the two share a rate and a decay."""

    def __init__(
        self,
        gains: Mapping[Tensor, float],
        lr: Tensor | float,
        weight_decay: float,
        period: int = 1,
    ) -> None:
        """`gains` holds each weight with the factor on its rate.

        Those with a gain below 1 take turns to make `period` steps at once, in which their momentum
        changes little. On a CPU, orthogonalising all of them takes a quarter of a step's time.
        """
        self._period = period
        by_shape = defaultdict(list)
        for weight, gain in gains.items():
            by_shape[weight.flatten(1).shape, gain].append(weight)
        groups = [{"params": group, "gain": gain} for (_, gain), group in by_shape.items()]
        super().__init__(groups, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for index, group in enumerate(self.param_groups):
            weights, rate = group["params"], group["lr"] * group["gain"]
            gradients = torch.stack([weight.grad.flatten(1) for weight in weights])
            state = self.state[weights[0]]
            momentum = state.setdefault("momentum", torch.zeros_like(gradients))
            momentum.lerp_(gradients, 0.05)
            state["steps"] = state.get("steps", index) + 1
            if group["gain"] < 1:
                if state["steps"] % self._period:
                    continue
                rate = rate * self._period
            updates = _orthogonalised(gradients.lerp(momentum, 0.95))
            updates = updates * (0.2 * max(gradients.shape[1:]) ** 0.5 * rate)
            decay = 1 - rate * group["weight_decay"]
            for weight, update in zip(weights, updates, strict=True):
                weight.mul_(decay).sub_(update.view(weight.shape))
