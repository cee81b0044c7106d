"""What both training stages share: optimizers, a timed schedule, CUDA graphs and checkpoints."""

import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from crispseg.files import atomic
from crispseg.training.muon import Muon, suits_muon

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CHECKPOINT_INTERVAL = 60  # Seconds.

torch.backends.cuda.matmul.allow_tf32 = True


def compile_on_gpu[Function: Callable](function: Function) -> Function:
    return torch.compile(function, dynamic=False) if DEVICE == "cuda" else function


def compile_modules(*modules: nn.Module) -> None:
    for module in modules:
        module.forward = compile_on_gpu(module.forward)


def autocast() -> torch.autocast:
    # Cached casts would outlive a CUDA graph's capture.
    return torch.autocast(DEVICE, torch.bfloat16, DEVICE == "cuda", cache_enabled=False)


class Optimizer:
    """Muon for hidden convolutions and AdamW for the rest, scaled by the tensor `lr_scale`."""

    def __init__(self, learning_rates: Mapping[Tensor, float], max_gradient_norm: float) -> None:
        self.parameters, self.max_gradient_norm = list(learning_rates), max_gradient_norm
        self.lr_scale = torch.zeros((), device=DEVICE)
        hidden = {x: rate for x, rate in learning_rates.items() if suits_muon(x)}
        groups: dict[tuple[float, float], list[Tensor]] = {}
        for parameter, rate in learning_rates.items():
            if parameter not in hidden:
                groups.setdefault((rate, 0.05 * (parameter.ndim in (2, 4))), []).append(parameter)
        options = [
            {"params": x, "lr": self.lr_scale.clone(), "peak_lr": rate, "weight_decay": decay}
            for (rate, decay), x in groups.items()
        ]
        self.adam = torch.optim.AdamW(
            options, betas=(0.9, 0.99), fused=True, capturable=DEVICE == "cuda"
        )
        self.muon = Muon(hidden, self.lr_scale, 0.05)

    def apply_step(self, loss: Tensor) -> None:
        for parameter in self.parameters:
            parameter.grad = None
        loss.backward()
        nn.utils.clip_grad_norm_(self.parameters, self.max_gradient_norm)
        for group in self.adam.param_groups:
            torch.mul(self.lr_scale, group["peak_lr"], out=group["lr"])
        self.adam.step()
        self.muon.step()


def capture_graph[Result](step: Callable[[], Result]) -> Callable[[], Result]:
    """Record `step` as a CUDA graph: launching its thousands of small kernels is the main cost."""
    if DEVICE != "cuda":
        return step
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        result = step()

    def replay_graph() -> Result:
        graph.replay()
        return result

    return replay_graph


def load_weights(model: nn.Module, path: Path) -> None:
    """Load the tensors of a checkpoint, which may cover only a part of `model`."""
    if unexpected := model.load_state_dict(load_file(path), strict=False).unexpected_keys:
        raise SystemExit(f"{path} has tensors that the model lacks, such as {unexpected[0]}")


class TimedRun:
    """A schedule over wall time, with checkpoints from which the same command resumes."""

    def __init__(self, model: nn.Module, checkpoint_path: Path) -> None:
        self.model, self.checkpoint_path, self.progress = model, checkpoint_path, 0.0
        if checkpoint_path.exists():
            load_weights(model, checkpoint_path)
            with safe_open(checkpoint_path, "pt") as file:
                self.progress = float(file.metadata()["progress"])

    def save_checkpoint(self) -> None:
        state = {name: x.cpu().contiguous() for name, x in self.model.state_dict().items()}
        if not all(x.isfinite().all() for x in state.values()):
            raise SystemExit(f"weights are not finite; the last good are {self.checkpoint_path}")
        with atomic(self.checkpoint_path) as temporary_path:
            save_file(state, temporary_path, {"progress": str(self.progress)})

    def iterate_lr_scales(self, seconds: float, warmup_steps: int) -> Iterator[float]:
        """Yield each step's multiplier: a warm-up, a plateau, and a linear decay over the last 70%.

        Optimizer state is not saved, so a resumed run warms up again.
        """
        saved_at, step = time.monotonic(), 0
        started_at = saved_at - self.progress * seconds
        while self.progress < 1:
            step += 1
            yield min(step / warmup_steps, 1) * min((1 - self.progress) / 0.7 + 0.005, 1)
            self.progress = min((time.monotonic() - started_at) / seconds, 1)
            if self.progress == 1 or time.monotonic() - saved_at > CHECKPOINT_INTERVAL:
                self.save_checkpoint()
                saved_at = time.monotonic()


class LossLogger:
    def __init__(self, interval: int = 250) -> None:
        self.interval, self.step, self.started_at = interval, 0, time.monotonic()
        self.total: Tensor | float = 0.0

    def add_losses(self, losses: Tensor) -> None:
        self.step, self.total = self.step + 1, self.total + losses
        if self.step % 10 == 0:
            self.total.cpu()  # Waiting for the device keeps the timed schedule in step with it.
        if self.step % self.interval == 0:
            means = " ".join(f"{x:.3f}" for x in (self.total / self.interval).tolist())
            seconds = time.monotonic() - self.started_at
            print(f"{seconds:.0f} s, step {self.step}: {means}", flush=True)
            self.total = 0.0
