"""Make a training set of the photos that a COCO file marks `"complete": true`.

    python benchmarks/complete_photos.py DATA OUT

Its `val` split repeats a tenth of them, so that all train and no other photo chooses the weights.
"""

from pathlib import Path

import cyclopts

from crispseg.datasets import open_writer, read_dataset


def main(data: Path, out: Path) -> None:
    dataset = read_dataset(data)
    photos = [sample for sample in dataset.samples if sample.details.get("complete")]
    with open_writer(
        "coco", out, dataset.classes, dataset.category_ids, copy_photos=True
    ) as writer:
        for split, samples in (("train", photos), ("val", photos[::10])):
            for sample in samples:
                writer.add(sample, split)


if __name__ == "__main__":
    cyclopts.run(main)
