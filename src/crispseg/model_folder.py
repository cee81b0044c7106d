"""A model on disk: safetensors weights and JSON. Loading one runs no code from it."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, Self, get_args

import msgspec

from crispseg.errors import CrispsegError
from crispseg.files import atomic
from crispseg.options import ARCHITECTURES, SHIPPED_BACKBONE, AnyOptions
from crispseg.sealing import seal_is_broken
from crispseg.training_images import TrainingImages

SHIPPED = Path(__file__).with_name("weights")
SETTINGS_FILE = "crispseg.json"
INT8_FILE = "int8.json"
EXPORT_FILE = "export.json"
GRAPHS = "graphs"
"""The subfolder of an export's networks."""
GRAPH_SUFFIXES = {"onnx": (".onnx",), "openvino": (".xml", ".bin")}
FORMAT_VERSION = 2
"""Version 2 added `training_images` and `image_channels`."""
HUB_PREFIX = "hf:"

BundledName = Literal["base", "nano", "detr"]
BUNDLED_MODELS: tuple[BundledName, ...] = get_args(BundledName)
"""`base` and `nano` exist only where `recipes.coco.package` has written them."""
DEFAULT_MODEL: BundledName = "detr"

DETR = "facebook/detr-resnet-50"
# The mask head and the int8 ranges are made for exactly these weights.
DETR_REVISION = "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b"

Share = Annotated[float, msgspec.Meta(ge=0, le=1)]
_KNOWN = ("prompted", *ARCHITECTURES)


class _Header(msgspec.Struct, frozen=True):
    format_version: int
    architecture: str = ""


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    format_version: int
    architecture: Literal["prompted"]
    """A detector's boxes prompt our mask head."""
    size: int
    """The default input size."""
    conf: Share
    """The threshold with the best F1."""
    style: Share
    """From 0, outlines as the teacher draws them, to 1, as COCO's polygons do."""
    quality_power: Share
    """A score is the detector's, times the mask's expected IoU to this power."""
    detector: BundledName = "detr"
    """The name of the detector's graph. Its mask head is the graph `{detector}-head`."""
    refine_style: Share | None = None
    """The `style` of `refine`, which has a mask head of its own. None means `style`."""
    training_images: TrainingImages = TrainingImages()


class Trained(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    format_version: int
    architecture: str
    classes: Annotated[tuple[str, ...], msgspec.Meta(min_length=1)]
    category_ids: tuple[int | str, ...]
    """Each class's id in the labels that it was learned from."""
    options: AnyOptions
    conf: Share = 0.5
    """The threshold with the best F1."""
    int8: bool = False
    """Whether the folder has an int8 plan for these weights."""
    image_channels: tuple[int, ...] | None = None
    """The bands of a multiband image that were read as RGB; None for the default ones."""
    training_images: TrainingImages = TrainingImages()

    def __post_init__(self) -> None:
        if self.architecture != self.options.arch or len(self.classes) != len(self.category_ids):
            raise ValueError("its fields contradict each other")


class Int8Plan(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Which parts of a network run in int8, by module name, with their activations' ranges."""

    inputs: dict[str, tuple[float, float]]
    outputs: dict[str, tuple[float, float]]
    weights: list[str]
    busy_units: dict[str, bytes] = {}
    """For each feed-forward block, a bit for each hidden unit that is worth computing."""
    asymmetric_inputs: dict[str, float] = {}
    """The `inputs` that are uint8 with a zero point, with a factor that widens each one's range."""


class Export(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Says that a folder has graphs in a runtime's own format, in place of weights."""

    format: Literal["onnx", "openvino"]
    precision: Literal["int8", "float32"]
    checksums: dict[str, str]
    """By the name of each file in `GRAPHS`."""

    def files(self, folder: Path, graph: str) -> list[Path]:
        """A graph's files. They are checked, since a runtime would run damaged weights."""
        suffixes = GRAPH_SUFFIXES[self.format]
        return [self.verify_file(folder / GRAPHS / f"{graph}{suffix}") for suffix in suffixes]

    def verify_file(self, file: Path) -> Path:
        """Return `file`, if it has the recorded checksum."""
        try:
            is_intact = checksum(file) == self.checksums.get(file.name)
        except OSError:
            is_intact = False
        if not is_intact:
            raise CrispsegError(f"{file} is missing or damaged; copy or export the model again")
        return file


def checksum(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def read_export(path: Path) -> Export | None:
    exported = (path / EXPORT_FILE).exists() or any(
        any(path.glob(f"{GRAPHS}/*{suffixes[0]}")) for suffixes in GRAPH_SUFFIXES.values()
    )
    return _read(path / EXPORT_FILE, Export) if exported else None


def get_settings_path(directory: Path, name: BundledName) -> Path:
    return directory / (SETTINGS_FILE if name == "detr" else f"{name}.json")


@dataclass(frozen=True)
class ModelFolder:
    """A directory like the bundled one, with a file of weights for each graph."""

    path: Path
    settings: Settings
    export: Export | None = None

    @classmethod
    def open(cls, path: Path, name: BundledName = "detr") -> Self:
        """`name` selects one of the models that share the bundled directory."""
        settings = _read(get_settings_path(path, name), Settings)
        return cls(path, _migrate_settings(settings), read_export(path))

    def weights(self, name: str) -> Path:
        return self.path / f"{name}.safetensors"

    def int8_plan(self, name: str) -> Int8Plan | None:
        """An adapted graph shares its original's: ranges from blurred photos are too narrow."""
        plans = _read(self.path / INT8_FILE, dict[str, Int8Plan])
        return plans.get(name.removesuffix("-adapted"))


@dataclass(frozen=True)
class TrainedFolder:
    """A folder that `train` wrote. All its graphs are parts of one network."""

    path: Path
    settings: Trained
    export: Export | None = None

    def weights(self, _graph: str = "") -> Path:
        return self.path / "model.safetensors"

    def int8_plan(self, _graph: str = "") -> Int8Plan | None:
        return _read(self.path / INT8_FILE, Int8Plan) if self.settings.int8 else None


Folder = ModelFolder | TrainedFolder


def open_folder(path: Path) -> Folder:
    file = path / SETTINGS_FILE
    header = _read(file, _Header)
    if header.format_version > FORMAT_VERSION or header.architecture not in _KNOWN:
        raise CrispsegError(f"{path} was made by a newer crispseg; upgrade to open it")
    if header.architecture == "prompted":
        return ModelFolder.open(path)
    folder = TrainedFolder(path, _migrate_settings(_read(file, Trained)), read_export(path))
    if seal_is_broken(folder.weights()):
        raise CrispsegError(f"{folder.weights()} is damaged; copy the model again")
    return folder


def check_model_directory(name: str, marker: str) -> Path:
    """Return the local directory `name`, which must contain the file `marker`."""
    path = Path(name)
    # `os.path` returns False for a name that is too long or unreadable, where `Path` can raise.
    if os.path.isfile(path / marker):  # noqa: PTH113
        return path
    if os.path.isdir(path):  # noqa: PTH112
        raise CrispsegError(f"{name} cannot be loaded: it has no {marker}; name a model's folder")
    if os.path.isfile(path):  # noqa: PTH113
        advice = f"name its folder, {path.parent}"
        if not path.with_name(marker).is_file():
            advice = f"name a model's folder, which holds a {marker}"
        raise CrispsegError(f"{name} is a file; {advice}")
    repository = name if name.count("/") == 1 and name[0].isalnum() else "OWNER/NAME"
    raise CrispsegError(
        f"unknown model {name!r}: there is no such directory; check the path, or for a "
        f"Hugging Face repository write {HUB_PREFIX}{repository}"
    )


def get_bundled_training_images(options: AnyOptions | None = None) -> TrainingImages:
    """Return the bundled weights' training images; none if `options` uses no bundled weights."""
    if options and options.arch != "crisp" and options.backbone != SHIPPED_BACKBONE:
        return TrainingImages()
    return _read(SHIPPED / SETTINGS_FILE, Settings).training_images


def _migrate_settings[AnySettings: (Settings, Trained)](settings: AnySettings) -> AnySettings:
    """Upgrade format 1, of whose training images only the bundled weights' are known."""
    if settings.format_version > 1:
        return settings
    options = settings.options if isinstance(settings, Trained) else None
    images = get_bundled_training_images(options) | TrainingImages(is_complete=options is None)
    return msgspec.structs.replace(settings, format_version=FORMAT_VERSION, training_images=images)


def write_json(path: Path, value: object, indent: int = 2) -> None:
    with atomic(path) as scratch:
        scratch.write_bytes(msgspec.json.format(msgspec.json.encode(value), indent=indent) + b"\n")


def _read[Record](file: Path, kind: type[Record]) -> Record:
    try:
        return msgspec.json.decode(file.read_bytes(), type=kind)
    except (OSError, msgspec.DecodeError) as error:
        raise CrispsegError(f"cannot read {file}: {error}; copy the model again") from error
