"""A run's folder: the best model, the last checkpoint and the settings, each replaced whole."""

import io
import zipfile
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from crispseg.errors import CrispsegError, explained
from crispseg.files import atomic, remove_scratch
from crispseg.media.discovery import mark_results_folder, new_results_folder
from crispseg.model_folder import (
    FORMAT_VERSION,
    INT8_FILE,
    SETTINGS_FILE,
    Int8Plan,
    Trained,
    TrainedFolder,
    write_json,
)
from crispseg.sealing import sealed
from crispseg.training.config import Config

CHECKPOINT, CONFIG_FILE = "last.pt", "settings.toml"
RUNS = Path("runs")


def last_run(out: Path | None) -> Path:
    """The folder to resume: `out`, or the one under `runs` that was saved last."""
    found = [out / CHECKPOINT] if out else RUNS.glob(f"train*/{CHECKPOINT}")
    if not (saved := [file for file in found if file.is_file()]):
        raise CrispsegError(f"there is no run to resume in {out or RUNS}; check --out")
    return max(saved, key=lambda file: file.stat().st_mtime).parent


def read_checkpoint(folder: Path) -> dict[str, Any]:
    file = folder / CHECKPOINT
    try:
        with zipfile.ZipFile(file) as archive:  # PyTorch writes checksums, but never reads them.
            if member := archive.testzip():
                raise zipfile.BadZipFile(member)
        checkpoint = torch.load(file, "cpu", weights_only=True)
        version = checkpoint["format_version"]
    except Exception as error:  # Unpickling a damaged file can raise anything.
        raise CrispsegError(
            f"{file} is damaged; start a new run from the best model with --init {folder}"
        ) from error
    if version > FORMAT_VERSION:
        raise CrispsegError(f"{file} was made by a newer crispseg; upgrade to resume it")
    if version == 1:
        checkpoint |= dict.fromkeys(("init_digest", "image_digest", "inherited_images"))
        checkpoint["is_format_1_split"] = True
        checkpoint["knobs"]["image_channels"] = ()
    return checkpoint


def refuse_used(out: Path) -> None:
    if (out / CHECKPOINT).exists():
        raise CrispsegError(f"{out} holds an earlier run; add --resume, or choose another --out")
    # A run that died before its first checkpoint leaves only hidden files.
    if out.exists() and not (out.is_dir() and all(x.name[0] == "." for x in out.iterdir())):
        raise CrispsegError(f"{out} is not an empty folder; choose another --out")


class RunFolder:
    """Only the first process has one, and it keeps other runs out until it is closed."""

    def __init__(self, out: Path | None, resume: bool) -> None:
        self.path = out or new_results_folder(RUNS, "train")
        self._lock = FileLock(self.path / ".lock", blocking=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
            if not resume:
                refuse_used(self.path)
            mark_results_folder(self.path)
            remove_scratch(self.path)
        except Timeout as error:
            raise CrispsegError(f"another run is training in {self.path}") from error
        except OSError as error:
            raise CrispsegError(f"cannot write in {self.path}: {explained(error)}") from error

    def close(self) -> None:
        self._lock.release()

    def write(self, name: str, content: bytes | memoryview) -> None:
        with atomic(self.path / name, durable=True) as scratch:
            scratch.write_bytes(content)

    def save_checkpoint(self, config: Config, state: dict[str, Any]) -> None:
        # Through memory, since PyTorch reports a full disk as an error of its archive.
        buffer = io.BytesIO()
        torch.save({"format_version": FORMAT_VERSION, "knobs": config.knobs(), **state}, buffer)
        self.write(CHECKPOINT, buffer.getbuffer())
        self.write(CONFIG_FILE, config.to_toml().encode())

    def best_score(self, settings: Trained) -> float:
        """Stored inside the weights, so that a kill between two files cannot part the two."""
        try:
            with safe_open(TrainedFolder(self.path, settings).weights(), "pt") as weights:
                return float(weights.metadata()["score"])
        except OSError, SafetensorError:
            return -1.0

    def save_model(self, settings: Trained, network: torch.nn.Module, score: float) -> None:
        # First, so that what was fitted to earlier weights never describes these.
        self.save_settings(settings)
        state = {name: x.cpu().contiguous() for name, x in network.state_dict().items()}
        name = TrainedFolder(self.path, settings).weights().name
        self.write(name, sealed(save(state, {"score": repr(score)})))

    def save_settings(self, settings: Trained, plan: Int8Plan | None = None) -> None:
        if plan:
            write_json(self.path / INT8_FILE, plan, indent=0)
        write_json(self.path / SETTINGS_FILE, settings)
