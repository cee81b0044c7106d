"""Export a model in each format and precision, and score each export beside its source.

    python benchmarks/export.py DATA OUT [--model M] [--int8 PHOTOS] --photos 24

The source runs in PyTorch. Each is scored at two input sizes, and counts what it finds in a sky.
"""

from dataclasses import replace
from pathlib import Path

import cyclopts
import numpy as np

import crispseg
from crispseg.datasets.dataset import Split
from crispseg.inference.finding import find_folder
from crispseg.inference.loading import assemble
from crispseg.inference.runtimes import Runtime

SKY = np.linspace((90, 150, 230), (200, 220, 245), 360)[:, None].repeat(480, 1).astype(np.uint8)
SMALLER = 0.75


def main(
    data: Path, out: Path, *, model: str | None = None, int8: Path | None = None, photos: int = 24
) -> None:
    """Score on `photos` of DATA's validation split. `int8` is by default DATA's training split."""
    dataset = crispseg.read_dataset(data)
    whole = dataset.validation
    some = whole[:: max(len(whole) // photos, 1)][:photos]
    subset = replace(dataset, splits={"val": Split(some, whole.labels_by_id)})
    folder = find_folder(model)
    size = getattr(folder.settings, "options", folder.settings).size
    sizes = size, round(SMALLER * size)
    print(f"{len(some)} of {len(whole)} photos, sizes {sizes}")

    def report(name: str, models: list[crispseg.Model]) -> None:
        aps = [crispseg.evaluate(x, subset, kinds=["mask"]).mask.ap for x in models]
        seen = [len(x.predict(SKY)) for x in models]
        print(f"{name}: mask AP {aps[0]:.2f} and {aps[1]:.2f}; in the sky {seen}", flush=True)

    report("source", [assemble(folder, Runtime("cpu", "float32", True), size) for size in sizes])
    for precision, calibration in ("float32", None), ("int8", int8 or data):
        for format in "onnx", "openvino":
            name = f"{format}-{precision}"
            try:
                crispseg.export(model, format=format, out=out / name, int8=calibration)
            except crispseg.CrispsegError as error:
                print(f"{name}: {error}")
            else:
                report(name, [crispseg.load(out / name, size=size) for size in sizes])


if __name__ == "__main__":
    cyclopts.run(main)
