"""`crispseg transform`: train a blur augmentation."""

from pathlib import Path


def transform(
    photos: Path,
    /,
    *,
    style: Path | None = None,
    out: Path | None = None,
    seed: int = 0,
    examples: Path | None = None,
) -> None:
    """Train a blur transfer network, which `train --style` uses for augmentation.

    Parameters
    ----------
    photos
        A directory of sharp images. They need no annotations.
    style
        A directory of blurred images of similar scenes. By default, blurred copies of PHOTOS.
    out
        The output directory, new or empty. By default a new one under runs.
    seed
        The random seed of initialization and cropping.
    examples
        A directory, outside --out, for examples.jpg: rows of inputs, outputs and style images.
    """
    from crispseg.progress import step

    with step("Training the transformation network."):
        from crispseg.training.transforming import train_transform

        result = train_transform(photos, style=style, out=out, seed=seed, examples=examples)
    print(f"{result}\nSaved the network. To use it: train --style {result.folder}")
