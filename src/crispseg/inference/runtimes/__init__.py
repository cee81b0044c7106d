"""Where graphs run: OpenVINO on a CPU, PyTorch on a GPU, and an export in its format's runtime.

Each is imported only when chosen.
"""

import platform
import shutil
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Self

from crispseg.errors import CrispsegError
from crispseg.extras import needing_packages
from crispseg.inference.runtimes.graph import Graph
from crispseg.model_folder import Folder

_PRECISIONS = {"cpu": ("int8", "float32"), "cuda": ("float32", "float16"), "mps": ("float32",)}
"""By the kind of device, with its default first."""


def back_end(format: str) -> ModuleType:
    """The module with a format's `write_graph` and `open_graph`."""
    with needing_packages(f"the {format} format"):
        return import_module(f"{__name__}.{format}")


@dataclass(frozen=True)
class Runtime:
    device: str
    precision: str
    pytorch: bool = False
    """Whether graphs run in PyTorch, as on any device but the CPU they must."""

    @classmethod
    def choose(cls, device: str | None, precision: str | None) -> Self:
        """Check the user's choices, and fill in the fastest for those left open."""
        # Importing PyTorch takes seconds, so it is asked only where there may be a GPU.
        apple = (platform.system(), platform.machine()) == ("Darwin", "arm64")
        if device == "cpu" or not (device or apple or shutil.which("nvidia-smi")):
            device = "cpu"
        else:
            from crispseg.inference.runtimes.pytorch import usable_device

            device = usable_device(device)
        offered = _PRECISIONS[device.partition(":")[0]]
        if precision not in (None, *offered):
            raise CrispsegError(f"precision on {device} must be {' or '.join(offered)}")
        # OpenVINO's int8 kernels for these layers are written for x86.
        x86 = platform.machine().lower() in ("x86_64", "amd64")
        return cls(device, precision or (offered[0] if x86 else "float32"), device != "cpu")

    @classmethod
    def for_folder(cls, folder: Folder, device: str | None, precision: str | None) -> Self:
        """As `choose`, but an export has made both choices."""
        if not folder.export:
            return cls.choose(device, precision)
        if device not in (None, "cpu") or precision not in (None, folder.export.precision):
            raise CrispsegError(
                f"{folder.path} is an export, which runs in {folder.export.precision} on the cpu; "
                "for anything else, use the model it was made from"
            )
        return cls("cpu", folder.export.precision)

    def load(self, folder: Folder, name: str) -> Graph:
        if folder.export:
            return _exported(folder.export.format, folder.export.files(folder.path, name))
        with needing_packages(f"running {name} from the weights in {folder.path}"):
            return self._from_weights(folder, name)

    def _from_weights(self, folder: Folder, name: str) -> Graph:
        if not self.pytorch:
            from crispseg.inference.runtimes.openvino import load_graph

            return load_graph(folder, name, self.precision == "int8")
        from crispseg.inference.runtimes.pytorch import TorchGraph
        from crispseg.models.stored import count_maps, stored_graph

        network, half = stored_graph(folder, name)[0], self.precision == "float16"
        return TorchGraph(network, self.device, half, count_maps(folder, name))


def _exported(format: str, files: list[Path]) -> Graph:
    runtime = back_end(format)
    try:
        return runtime.open_graph(*files)
    except Exception as error:  # ONNX Runtime's errors have no narrower base.
        raise CrispsegError(
            f"cannot run {files[0]}: {last_line(error)}; upgrade its runtime, or export it again"
        ) from error


def last_line(error: Exception) -> str:
    """Runtimes put the cause after many lines of their own source."""
    return str(error).strip().rpartition("\n")[2][:300]
