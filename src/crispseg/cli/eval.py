"""`crispseg eval`: score a model or a predictions file, alone or against another."""

from pathlib import Path
from typing import Any, Literal

from crispseg.cli.jobs import Flag
from crispseg.errors import CrispsegError

_DEFAULT = "default"


def evaluate(
    data: Path,
    /,
    *,
    model: str | None = None,
    predictions: Path | None = None,
    against: str | None = None,
    blur: Flag = False,
    photos: int | None = None,
    seed: int | None = None,
    detector: str | None = None,
    conf: float | None = None,
    size: int | None = None,
    tile: int | None = None,
    device: str | None = None,
    precision: str | None = None,
    split: str | None = None,
    include_training: Flag = False,
    labels: str | None = None,
    iscrowd: Literal["crowd", "object"] | None = None,
    missing_labels: Literal["negative", "unlabeled"] | None = None,
    channels: str | None = None,
    json: Flag = False,
    out: Path | None = None,
) -> None:
    """Measure box AP, mask AP and Boundary AP on labeled images.

    Parameters
    ----------
    data
        A dataset's directory or its label file.
    model
        A model directory, or hf:OWNER/NAME on the Hub. Without it, the default model is scored.
    predictions
        Score this file and run no model: a COCO results list, or what `predict` writes.
    against
        A baseline to compare with: a predictions file, a model, or `default` for the default model.
    blur
        Also score under defocus, glass, motion and zoom blur, at five severities each.
    photos
        With --blur, which predicts each image 21 times: use only this many.
    seed
        With --blur: of the random blurs. By default 0.
    detector
        Another Hugging Face detector to find the boxes.
    conf
        The confidence threshold. By default 0.05 for a model, and none for a file.
    size
        Inference resolution in pixels. Larger values detect smaller objects, more slowly.
    tile
        Run sliced inference on overlapping tiles of this size in pixels.
    device
        Where the model runs, such as cpu or cuda.
    precision
        int8 or float32, by default the faster that the device has; on CUDA also float16.
    split
        The split to score. By default val, else test, else the only one. Where the data has no
        val, val is the images that train holds out.
    include_training
        Also score the model's training images, and duplicates of the train split.
    labels
        The label format, where the directory holds more than one.
    iscrowd
        What COCO's `iscrowd: 1` marks, where the file cannot tell.
    missing_labels
        What an image without a YOLO label file is, where most files are missing.
    channels
        The bands of a multiband image to read as RGB, such as 4,3,2. By default the model's own.
    json
        Print JSON, with each class's AP, in place of the table.
    out
        Also save that JSON in this directory, with report.html, a page of charts and pictures.
    """
    from json import dumps

    import crispseg
    from crispseg import evaluation
    from crispseg.datasets import read_dataset, summarise
    from crispseg.datasets.output import OutputFolder
    from crispseg.datasets.splits import split_named
    from crispseg.evaluation.selection import choose_split
    from crispseg.inference import Model, Tiled
    from crispseg.media import parse_channels
    from crispseg.processes import join_processes
    from crispseg.progress import console

    baseline_runs = against is not None and not _is_predictions(against)
    unused = (model, detector, size, tile, precision, None if baseline_runs else device)
    if predictions and any(option is not None for option in unused):
        raise CrispsegError("--predictions runs no model; drop the options that choose one")
    if blur and (predictions or against):
        raise CrispsegError("--blur runs one model anew; drop --predictions and --against")
    if not blur and (photos, seed) != (None, None):
        raise CrispsegError("--photos and --seed go with --blur; add it, or drop them")
    # The data and the output folder are checked first, since a model can take minutes.
    dataset = read_dataset(
        data,
        labels,
        iscrowd=iscrowd,
        missing_labels=missing_labels,
        channels=parse_channels(channels),
    )
    if split and split_named(split) not in ("train", "val"):  # Those two can be made.
        choose_split(dataset, split)
    processes = join_processes()
    for line in summarise(dataset.findings) if processes.leads else ():
        console.print(line)
    saved = ["scores.json"] if against is None else ["scores.json", "comparison.json"]
    if folder := out and OutputFolder(out):
        for name in *saved, evaluation.REPORT_FILE:
            folder.reserve(name)

    first: Path | evaluation.Model = predictions or crispseg.load(
        model, detector=detector, size=size, device=device, precision=precision
    )
    if tile is not None and isinstance(first, Model):
        first = Tiled(first, tile)
    results: list[evaluation.Scores | evaluation.Comparison | evaluation.Robustness]
    shared: dict[str, Any] = {"conf": conf, "split": split, "processes": processes}
    shared["include_training"] = include_training
    if blur and not isinstance(first, Path):
        results = [
            evaluation.evaluate_blur(first, dataset, photos=photos, seed=seed or 0, **shared)
        ]
    elif against is None:
        results = [evaluation.evaluate(first, dataset, **shared)]
    else:
        source = None if against == _DEFAULT else against
        second = crispseg.load(source, device=device) if baseline_runs else against
        comparison = evaluation.compare(first, second, dataset, **shared)
        results = [comparison.first, comparison]
    if not processes.leads:
        return
    texts = [dumps(result.to_dict(), indent=2) for result in results]
    print(texts[-1] if json else results[-1])
    if folder:
        for name, text in zip(saved, texts, strict=True):
            folder.write(name, text + "\n")
        names = _name(predictions or model), _name(against)
        title = f"Evaluation of {names[0]} on {data.resolve().name}"
        page = evaluation.write_report(results[-1], folder.path, title=title, names=names)
        console.print(f"Saved {', '.join(saved)} and {page.name} in {out}")


def _is_predictions(against: str) -> bool:
    """Tell a predictions file, or `predict`'s folder, from a model's folder or Hugging Face id."""
    from crispseg.model_folder import SETTINGS_FILE

    if against == _DEFAULT:
        return False
    path = Path(against)
    try:
        if path.is_dir():
            return (path / "predictions.json").is_file() and not (path / SETTINGS_FILE).exists()
        if path.suffix == ".json" and not path.exists():
            raise CrispsegError(f"there is no file {against!r}; check the path given to --against")
        return path.exists()
    except OSError as error:
        raise CrispsegError(f"cannot read {against}: {error.strerror}") from error


def _name(source: Path | str | None) -> str:
    """Name a side by the end of its path, since the rest is of no use to a report's reader."""
    if source is None or source == _DEFAULT:
        return "the default model"
    return "/".join(part for part in Path(source).parts[-2:] if part != "/") or str(source)
