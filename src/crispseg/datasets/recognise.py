"""Choosing a format from the files alone, and reading it."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import get_args

from crispseg.datasets.archives import extract_zip, is_zip
from crispseg.datasets.dataset import Dataset
from crispseg.datasets.formats import FORMATS
from crispseg.datasets.listing import Listing
from crispseg.datasets.output import is_prediction, require_complete, select_ground_truth_claims
from crispseg.datasets.reading import IscrowdMeaning, MissingLabelsMeaning, Reading
from crispseg.errors import CrispsegError, one_line
from crispseg.media import validate_channels
from crispseg.model_folder import SETTINGS_FILE

_ARCHIVES = (".tar", ".gz", ".tgz", ".7z", ".rar")


def read_dataset(
    path: str | os.PathLike[str],
    format: str | None = None,
    *,
    strict: bool = True,
    iscrowd: IscrowdMeaning | None = None,
    missing_labels: MissingLabelsMeaning | None = None,
    channels: Sequence[int] | None = None,
) -> Dataset:
    """Read a dataset's directory, its annotation file, or a zip of the directory.

    Args:
        path: The directory, annotation file or zip.
        format: The annotation format; needed only if a directory contains several.
        strict: Raise at the first error. If False, each error becomes a finding, and its object or
            file is skipped.
        iscrowd: What COCO's `iscrowd: 1` marks, if the file is ambiguous.
        missing_labels: How to read an image without a YOLO label file, if most lack one.
        channels: The bands to read as RGB, counted from 1.
    """
    if not os.path.exists(path):  # noqa: PTH110
        raise CrispsegError(one_line(f"{path} does not exist; name a dataset's folder or labels"))
    require_complete(path)
    _validate_choice("format", format, tuple(FORMATS))
    _validate_choice("iscrowd", iscrowd, get_args(IscrowdMeaning))
    _validate_choice("missing_labels", missing_labels, get_args(MissingLabelsMeaning))
    channels = validate_channels(channels)
    try:
        extracted_directory = extract_zip(Path(path)) if is_zip(Path(path)) else None
        reading = Reading(
            Listing(extracted_directory or Path(path)),
            strict=strict,
            iscrowd=iscrowd,
            missing_labels=missing_labels,
            channels=channels,
        )
        dataset = _read(reading, format)
    except OSError as error:  # Such as a folder that may be listed but not entered.
        reason = f"cannot read {error.filename or path}: {error.strerror}"
        raise CrispsegError(one_line(reason)) from error
    if extracted_directory:
        return replace(dataset, path=Path(path), extracted_directory=extracted_directory)
    return dataset


def _validate_choice(name: str, value: str | None, choices: tuple[str, ...]) -> None:
    if value is not None and value not in choices:
        raise CrispsegError(f"unknown {name} {value!r}; choose from {', '.join(choices)}")


def _read(reading: Reading, format: str | None) -> Dataset:
    listing = reading.listing
    claims = {
        name: files
        for name in ([format] if format else FORMATS)
        if (files := FORMATS[name].claim(listing))
    }
    claims = select_ground_truth_claims(claims)
    if len(claims) != 1:
        raise CrispsegError(one_line(_why_not(listing, claims, format)))
    [(name, files)] = claims.items()
    if files[0].suffix.lower() == ".json":
        # A JSON file that does not parse may well be a split, or one photo's labels.
        for file, reason in listing.broken.items():
            reading.log.problem(reason, file)
        for file in sorted(listing.json_keys.keys() - files):
            if not is_prediction(file):
                reading.log.warn(f"a JSON file that is not {name} labels was passed over", file)
    FORMATS[name].read(files, reading)
    return reading.finish(name)


def _why_not(listing: Listing, claims: dict[str, list[Path]], format: str | None) -> str:
    if claims:
        found = ", ".join(
            f"{name} ({files[0]}{f' and {len(files) - 1:,} more' if files[1:] else ''})"
            for name, files in claims.items()
        )
        return (
            f"{listing.path} holds labels in several formats: {found}; name the label file or "
            "folder you mean, or pass --labels FORMAT"
        )
    for file, reason in listing.broken.items():
        return f"{file}: {reason}"
    if listing.is_file and "[]" in listing.json_keys.get(listing.path, ()):
        return f"{listing.path} is a bare list, such as COCO results; name a whole label file"
    if listing.is_file and "annotations" in listing.json_keys.get(listing.path, ()):
        return f"{listing.path} lacks COCO's `images` or `categories`; export it again"
    if (listing.path / SETTINGS_FILE).is_file():
        return f"{listing.path} is a model; name labelled photos here, and the model as an option"
    if listing.is_file and listing.path.suffix.lower() in _ARCHIVES:
        return f"{listing.path} is an archive; unpack it, and name the folder"
    for file in listing.offered(".zip"):
        return f"{listing.path}: no labels found; to read the archive, name {file}"
    kinds = format or ", ".join(FORMATS)
    return (
        f"{listing.path}: no labels found ({kinds}); name the folder that holds photos and labels"
    )
