"""From a path, a bundled name or an `hf:` name to a model. A path never leaves the machine."""

import os

from crispseg.errors import CrispsegError
from crispseg.extras import needing_packages
from crispseg.model_folder import (
    BUNDLED_MODELS,
    DEFAULT_MODEL,
    HUB_PREFIX,
    SETTINGS_FILE,
    SHIPPED,
    Folder,
    ModelFolder,
    TrainedFolder,
    check_model_directory,
    get_settings_path,
    open_folder,
)


def find_folder(
    model: str | os.PathLike[str] | None, detector: str | os.PathLike[str] | None = None
) -> Folder:
    """Open a directory, a bundled model or `hf:OWNER/NAME`, or for None the default model.

    With `detector`, the model must be one whose detector can be replaced, and None means `detr`.
    """
    if detector is None:
        return _open_model(model)
    folder = _open_model(SHIPPED if model is None else model)
    if folder.export or isinstance(folder, TrainedFolder) or folder.settings.detector != "detr":
        raise CrispsegError(f"{model} finds its own boxes; drop the detector")
    return folder


def _open_model(model: str | os.PathLike[str] | None) -> Folder:
    if model is None:
        return ModelFolder.open(SHIPPED, DEFAULT_MODEL)
    for bundled in BUNDLED_MODELS:
        is_packaged = model == bundled and get_settings_path(SHIPPED, bundled).exists()
        if is_packaged and not os.path.isdir(model):  # noqa: PTH112
            return ModelFolder.open(SHIPPED, bundled)
    if not (name := os.fspath(model)).startswith(HUB_PREFIX):
        return open_folder(check_model_directory(name, SETTINGS_FILE))
    with needing_packages(f"downloading {name}"):
        from crispseg.hub import fetch

    return open_folder(fetch(name, SETTINGS_FILE))
