"""Synthetic inputs, on which `torch.export` captures a graph and its conversions are checked."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ShapesCollection
from torch.fx import config as fx_config
from torch.overrides import TorchFunctionMode

from crispseg.models.graphs import Input

PHOTO_SIDE = 128
EXPORT_STRETCH = (3, 5)
"""`torch.export` specializes dimensions of size 1, so the coarsest feature map must be larger."""


class SizeDependentGraphError(RuntimeError):
    """No single exported graph is correct at every input size."""


def examples(inputs: Sequence[Input], stretch: tuple[float, float] = (1, 1)) -> tuple[Tensor, ...]:
    """The same random values every time. `stretch` scales each input's free height and width."""
    random, made = torch.Generator().manual_seed(0), []
    for shape, dtype in inputs:
        factors = iter(stretch)
        sizes = [
            size if size > 0 else round(next(factors, 1) * (PHOTO_SIDE if size == -1 else -size))
            for size in shape
        ]
        values = torch.rand(sizes, generator=random)
        if dtype == torch.uint8:
            values = 256 * values
        elif sizes[1:] == [4]:  # Boxes, which need an area.
            values = (PHOTO_SIDE * values).sort().values
        made.append(values.to(dtype))  # Labels become 0, the only one that every model has.
    return tuple(made)


class _CallRecorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.functions: list[Callable] = []

    def __torch_function__(
        self, function: Callable, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if isinstance(result, Tensor):
            self.functions.append(function)
        return result


def _record_calls(network: nn.Module, tensors: Sequence[Tensor]) -> list[Callable]:
    with torch.no_grad(), _CallRecorder() as recorder:
        network(*tensors)
    return recorder.functions


def _check_control_flow(network: nn.Module, inputs: Sequence[Input]) -> None:
    """An export keeps one side of a branch on a size, and MobileViT's takes minutes to do so."""
    even, odd = (examples(inputs, stretch) for stretch in ((1, 1), (0.75, 1.25)))
    if _record_calls(network, even) != _record_calls(network, odd):
        raise SizeDependentGraphError("the network's operations depend on its input size")


@contextmanager
def prepare_export(network: nn.Module, inputs: Sequence[Input]) -> Iterator[dict[str, Any]]:
    """Yield `args` and `dynamic_shapes`, for `torch.export.export` or `torch.onnx.export`.

    The export fails if the network specializes a dimension that is negative in `inputs`.
    """
    if any(size < 0 for shape, _ in inputs for size in shape):
        _check_control_flow(network, inputs)
    tensors, shapes = examples(inputs, EXPORT_STRETCH), ShapesCollection()
    for tensor, (shape, _) in zip(tensors, inputs, strict=True):
        shapes[tensor] = {axis: Dim.DYNAMIC for axis, size in enumerate(shape) if size < 0}
    # Recording each node's stack trace is slow, and would put the user's paths in an export.
    previous, fx_config.do_not_emit_stack_traces = fx_config.do_not_emit_stack_traces, True
    try:
        yield {"args": tensors, "dynamic_shapes": shapes}
    except (RuntimeError, ValueError) as error:
        # Both exporters put the cause first, and many lines of debugging advice after it.
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        if "specialized it to be a constant" in str(error):
            cause = "the network accepts only one input height or width once exported"
        raise RuntimeError(cause) from error
    finally:
        fx_config.do_not_emit_stack_traces = previous
