"""The optimization state: the network, its optimizers, its EMA weights and one training step."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from fnmatch import fnmatch
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast
from timm.utils import ModelEmaV3
from torch import Tensor, nn

from crispseg.errors import CrispsegError
from crispseg.models.networks import Network
from crispseg.training.batches import Batch
from crispseg.training.folding import fold_while_training
from crispseg.training.losses import LOSSES
from crispseg.training.muon import Muon, suits_muon
from crispseg.training.schedule import Schedule


class _Objective(nn.Module):
    """Distributed training follows gradients only through a module's `forward`."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        return LOSSES[self.network.options.arch](self.network, batch)


class Learner:
    def __init__(
        self, network: Network, schedule: Schedule, accelerator: Accelerator, device: torch.device
    ) -> None:
        self._schedule, self._accelerator, self._device = schedule, accelerator, device
        freeze_backbone(network, schedule.frozen_stages)
        self.network = network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        # The decay warms up as step / (step + 9), to at most `schedule.average`.
        self._ema = ModelEmaV3(
            network, schedule.average, use_warmup=True, warmup_gamma=9, warmup_power=1
        )
        self.ema_model: Network = self._ema.module.requires_grad_(False)
        """The EMA weights, which are validated and saved."""
        network.train()
        for part in network.pretrained_parts:  # Freeze their BatchNorm statistics.
            network.get_submodule(part).train(part == "backbone" and not schedule.pretrained)
        fold_while_training(network)
        fold_while_training(self.ema_model)
        self._objective = accelerator.prepare_model(_Objective(network), device_placement=False)
        self._optimizers = make_optimizers(network, schedule)
        self._amp_dtype = _select_amp_dtype(schedule.mixed_precision, device)
        self._scaler = torch.amp.GradScaler(device.type, enabled=self._amp_dtype == torch.float16)

    def step(self, batches: Sequence[Batch], step: int, learning_rate: float) -> dict[str, float]:
        """Accumulate the gradients of `batches`, update the weights, and return the mean losses."""
        mean_losses: dict[str, float] = defaultdict(float)
        self.network.zero_grad()
        for batch in batches:
            is_last = batch is batches[-1]
            with nullcontext() if is_last else self._accelerator.no_sync(self._objective):
                with torch.autocast(
                    self._device.type, self._amp_dtype, self._amp_dtype is not None
                ):
                    losses = self._objective(batch)
                total = torch.stack(list(losses.values())).sum() / len(batches)
                if not total.isfinite():
                    raise _create_divergence_error([batch], step)
                self._scaler.scale(total).backward()
            for name, loss in losses.items():
                mean_losses[name] += loss.item() / len(batches)

        for optimizer in self._optimizers:
            self._scaler.unscale_(optimizer)
        norm = nn.utils.clip_grad_norm_(self.network.parameters(), self._schedule.clip_norm)
        if norm.isfinite():
            for optimizer in self._optimizers:
                set_learning_rate(optimizer, learning_rate)
                self._scaler.step(optimizer)
        # A float16 overflow skips every optimizer, since clipping has spread it to all gradients.
        elif not self._scaler.is_enabled():
            raise _create_divergence_error(batches, step)
        self._scaler.update()
        self._ema.update(self.network, step + 1)  # timm counts steps from 1.
        return mean_losses

    def broadcast_buffers(self) -> None:
        """Broadcast rank 0's BatchNorm statistics, the only state in which processes differ."""
        if self._accelerator.num_processes > 1:
            broadcast([*self.network.buffers(), *self.ema_model.buffers()])

    def broadcast_weights(self) -> None:
        """Broadcast rank 0's weights, and reset the EMA to them."""
        if self._accelerator.num_processes > 1:
            broadcast([weight.data for weight in self.network.parameters()])
        self._ema.set(self.network)

    def _get_components(self) -> dict[str, Any]:
        optimizers = {f"optimizer{index}": x for index, x in enumerate(self._optimizers)}
        return {"network": self.network, "average": self.ema_model} | optimizers

    def state_dict(self) -> dict[str, Any]:
        states = {name: part.state_dict() for name, part in self._get_components().items()}
        return states | {"scaler": self._scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self._get_components().items():
            part.load_state_dict(state[name])
        if state["scaler"]:  # Empty if the run began without float16.
            self._scaler.load_state_dict(state["scaler"])


def freeze_backbone(network: Network, stages: int) -> None:
    """Freeze the backbone's weights behind its first `stages` feature maps, and unused ones."""
    weights = list(network.backbone.parameters())
    features = network.backbone.eval()(torch.zeros(1, 128, 128, 3))

    def find_used_weights(levels: Sequence[Tensor]) -> list[bool]:
        total = sum((level.sum() for level in levels), 0 * features[0].sum())
        gradients = torch.autograd.grad(total, weights, retain_graph=True, allow_unused=True)
        return [gradient is not None for gradient in gradients]

    early = find_used_weights(features[:stages]) if stages else [False] * len(weights)
    for weight, used, frozen in zip(weights, find_used_weights(features), early, strict=True):
        weight.requires_grad_(used and not frozen)


def set_learning_rate(optimizer: torch.optim.Optimizer, learning_rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = learning_rate * group.get("share", 1)


def make_optimizers(
    network: Network, schedule: Schedule, prefix: str = ""
) -> list[torch.optim.Optimizer]:
    """Create optimizers for the weights that are not frozen and whose names start with `prefix`."""
    muon_scales: dict[Tensor, float] = {}
    groups = defaultdict(list)
    for name, weight in network.named_parameters():
        if not (weight.requires_grad and name.startswith(prefix)):
            continue
        lr_scale = schedule.backbone_rate if name.split(".")[0] in network.pretrained_parts else 1.0
        output = any(fnmatch(name, pattern) for pattern in network.class_layers)
        if schedule.optimizer == "muon" and suits_muon(weight) and not output:
            muon_scales[weight] = lr_scale
        else:
            groups[lr_scale, schedule.weight_decay * (weight.ndim > 1)].append(weight)
    parameter_groups = [
        {"params": weights, "share": lr_scale, "weight_decay": decay}
        for (lr_scale, decay), weights in groups.items()
    ]
    if schedule.optimizer == "sgd":
        return [torch.optim.SGD(parameter_groups, 0.0, momentum=0.9)]
    adam = torch.optim.AdamW(parameter_groups, 0.0, (0.9, 0.98), fused=True)
    if not muon_scales:
        return [adam]
    return [adam, Muon(muon_scales, 0.0, schedule.weight_decay, schedule.slow_period)]


def _select_amp_dtype(setting: str, device: torch.device) -> torch.dtype | None:
    if setting != "auto":
        return None if setting == "off" else getattr(torch, setting)
    if device.type != "cuda":
        return None
    return torch.bfloat16 if torch.cuda.is_bf16_supported(False) else torch.float16


def _create_divergence_error(batches: Sequence[Batch], step: int) -> CrispsegError:
    names = ", ".join(name for batch in batches for name in batch.names)
    return CrispsegError(
        f"the loss or its gradient is not finite at step {step + 1}, on {names}; the last good "
        "checkpoint is kept. Check those images' annotations, or restart with a lower learning_rate"
    )
