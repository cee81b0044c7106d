"""Model downloads from the Hugging Face Hub: the only use of the network."""

import json
import os
import re
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from huggingface_hub import constants, errors, hf_hub_download, model_info, snapshot_download
from huggingface_hub.utils.tqdm import disable_progress_bars

from crispseg.errors import CrispsegError, explained
from crispseg.model_folder import EXPORT_FILE, GRAPHS, HUB_PREFIX, check_model_directory
from crispseg.progress import console

MAX_METADATA_TIMEOUT = 60
"""Seconds. `HF_HUB_ETAG_TIMEOUT`, 10 by default, applies up to this limit."""
_WEIGHT_PATTERNS = ("*.safetensors", "pytorch_model*.bin", f"{GRAPHS}/*")
_REPOSITORY_ID = re.compile(r"(\w[\w.-]*)/\w[\w.-]*")


def fetch(name: str, marker: str, revision: str | None = None) -> Path:
    """Return the local directory of a model whose type is identified by the JSON file `marker`.

    `name` is `hf:OWNER/NAME`, a local directory, or a bare `OWNER/NAME`. The last could be a
    mistyped path, so it is requested without the user's token, and not at all if `OWNER` exists
    locally. A complete download in the cache is used without any request.
    """
    repository = name.removeprefix(HUB_PREFIX)
    is_explicit = repository != name
    if not (is_explicit or revision):
        match = _REPOSITORY_ID.fullmatch(name)
        if not match or os.path.lexists(match[1]):
            return check_model_directory(name, marker)
    try:
        return _find_cached_snapshot(repository, marker, revision) or _download_snapshot(
            repository, marker, revision, token=None if is_explicit else False
        )
    except errors.HFValidationError as error:
        raise CrispsegError(f"invalid repository {name!r}; expected hf:OWNER/NAME") from error
    except (OSError, errors.HTTPError) as error:
        raise CrispsegError(
            f"cannot download {name}: {_describe_failure(error, is_explicit)}"
        ) from error


def _find_cached_snapshot(repository: str, marker: str, revision: str | None) -> Path | None:
    """Return the cached directory, unless it is missing or its download was interrupted."""
    for pattern in _WEIGHT_PATTERNS:
        # The library raises if it has the repository's file list and a matching file is missing.
        with suppress(errors.LocalEntryNotFoundError):
            directory = Path(
                snapshot_download(
                    repository,
                    revision=revision,
                    allow_patterns=["*.json", pattern],
                    local_files_only=True,
                )
            )
            required_files = [marker, *_list_referenced_files(directory)]
            if any(directory.glob(pattern)) and all(
                (directory / file).exists() for file in required_files
            ):
                return directory
    return None


def _list_referenced_files(directory: Path) -> list[str]:
    """Return the weight shards and exported graphs that the directory's JSON files name."""
    files: list[str] = []
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        files += (
            f"{GRAPHS}/{name}"
            for name in json.loads((directory / EXPORT_FILE).read_bytes())["checksums"]
        )
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        index = json.loads((directory / "model.safetensors.index.json").read_bytes())
        files += index["weight_map"].values()
    return files


def _download_snapshot(
    repository: str, marker: str, revision: str | None, token: bool | None
) -> Path:
    """Download the missing files one by one, since `snapshot_download` has no timeout."""
    timeout = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_METADATA_TIMEOUT)
    info = model_info(repository, revision=revision, timeout=timeout, token=token)
    files = [sibling.rfilename for sibling in info.siblings or ()]
    candidates = ([x for x in files if fnmatchcase(x, pattern)] for pattern in _WEIGHT_PATTERNS)
    weight_files = next(filter(None, candidates), [])
    if marker not in files or not weight_files:
        missing = "weights" if marker in files else marker
        raise CrispsegError(f"cannot load {repository}: the repository has no {missing}")

    def download_file(file: str) -> Path:
        return Path(hf_hub_download(repository, file, revision=revision, token=token))

    console.print(f"Downloading {repository}, once.")
    json_files = [file for file in files if file.endswith(".json") and file != marker]
    for file in weight_files:
        download_file(file)
    with disable_progress_bars():
        for file in json_files:
            download_file(file)
        # Last, so that an interrupted download is never taken for a complete one.
        return download_file(marker).parent


def _describe_failure(error: BaseException, has_token: bool) -> str:
    """Return the cause of a failed download, and its remedy."""
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else 0
    login = "log in with `hf auth login`" if has_token else f"add the prefix {HUB_PREFIX} to log in"
    if isinstance(error, errors.GatedRepoError):
        return f"the repository is gated; accept its terms on huggingface.co, and {login}"
    if status == 401 and "authorization" in error.response.request.headers:  # type: ignore[attr-defined]
        return "the Hub rejected your access token (HTTP 401); check HF_TOKEN, or log in again"
    if status in (401, 403, 404):
        return (
            f"no such repository, or access was denied (HTTP {status}); check the name, "
            f"or for a private repository {login}"
        )
    if status == 429:
        return f"the Hub's rate limit was reached (HTTP 429); retry later, or {login}"
    if status:
        return f"the Hub answered HTTP {status}; retry later"
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set and the cache has no complete copy; unset it"
    if isinstance(error, OSError):
        return explained(error)
    # The HTTP client differs between huggingface_hub releases, so its classes are not imported.
    cause = "timed out" if "Timeout" in type(error).__name__ else "cannot be reached"
    return f"{constants.ENDPOINT} {cause}; retry with a network, which only the first use needs"
