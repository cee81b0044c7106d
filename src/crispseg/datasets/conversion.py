"""Writing a whole dataset, photos included, in another format."""

import os
from pathlib import Path

from crispseg.datasets.dataset import Dataset
from crispseg.datasets.formats import open_writer
from crispseg.datasets.listing import Listing
from crispseg.datasets.output import LEDGER, exclude_from_parent
from crispseg.datasets.splits import split_named
from crispseg.errors import CrispsegError, one_line
from crispseg.media import is_searched
from crispseg.media.discovery import mark_results_folder
from crispseg.progress import track


def write_dataset(dataset: Dataset, format: str, out_dir: str | os.PathLike[str]) -> dict[str, int]:
    """Write every split, and return what the format could not hold, with counts."""
    out = Path(out_dir)
    samples = dataset.samples
    for sample in samples:
        if not sample.embedded and not os.path.isfile(sample.path):  # noqa: PTH113
            raise CrispsegError(
                one_line(f"{sample.path}: the labels name this photo; put it there")
            )
    if dataset.path.resolve().is_relative_to(out.resolve()):
        raise CrispsegError(f"{out} holds the dataset itself; choose another --out")
    separate_from_input(dataset, out)
    with open_writer(
        format,
        out,
        dataset.classes,
        dataset.category_ids,
        categories=dataset.categories,
        copy_photos=True,
        has_masks=any(x.has_mask and not x.crowd for sample in samples for x in sample.objects),
        source=str(dataset.path.resolve()),
    ) as writer:
        for name, split in dataset.splits.items():
            for sample in track(split, f"Writing {name}"):
                writer.add(sample, name)
    return dict(writer.lost)


def separate_from_input(dataset: Dataset, output_directory: Path) -> None:
    """Exclude an `output_directory` inside `dataset` from later reads of it, or raise."""
    root, target = Listing(dataset.path).root.resolve(), output_directory.resolve()
    image_directories = {sample.path.parent for sample in dataset.samples}
    inputs = {root, *(directory.resolve() for directory in image_directories)}
    # One split's siblings are read with it when its parent is named.
    roots = inputs | ({root.parent} if split_named(root.name) else set())
    for directory in (target, *target.parents):
        if directory in roots:
            break
        if not is_searched(directory):
            return
    else:
        return
    if exclude_from_parent(output_directory) or not target.is_dir():
        return
    holds_input = any(directory.is_relative_to(target) for directory in inputs)
    if (target / LEDGER).exists() and not holds_input:  # An earlier run's output.
        mark_results_folder(target)
    elif holds_input or (dataset.path.is_dir() and target.is_relative_to(root)):
        raise CrispsegError(
            one_line(f"{output_directory} is part of {dataset.path}; choose another --out")
        )
