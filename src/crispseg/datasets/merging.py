"""Ids for one COCO file that holds several splits, each of which may have counted from 1."""

from collections import Counter

from msgspec import structs

from crispseg.datasets.dataset import Dataset
from crispseg.datasets.sample import Sample
from crispseg.datasets.shapes import Id
from crispseg.progress import console


class Merger:
    """Keeps each id at its first use. A repeat, or none, becomes one that the dataset lacks."""

    def __init__(self, dataset: Dataset) -> None:
        samples = dataset.samples
        ids = {
            "image": [sample.id for sample in samples],
            "annotation": [found.id for sample in samples for found in sample.objects],
        }
        self._last = {
            kind: max((int(str(id)) for id in own if str(id).isdecimal()), default=0)
            for kind, own in ids.items()
        }
        self._seen: set[tuple[str, str]] = set()
        self._replaced: Counter[str] = Counter()

    def distinct(self, sample: Sample) -> Sample:
        objects = [structs.replace(x, id=self._id("annotation", x.id)) for x in sample.objects]
        return structs.replace(sample, id=self._id("image", sample.id), objects=objects)

    def _id(self, kind: str, id: Id | None) -> Id:
        if id is not None and (kind, str(id)) not in self._seen:
            self._seen.add((kind, str(id)))
            return id
        self._replaced[kind] += id is not None
        self._last[kind] += 1
        return self._last[kind]

    def report(self) -> None:
        for kind, count in (+self._replaced).items():
            console.print(
                f"predictions.json: a repeated {kind} id was replaced (×{count:,}); "
                "--split or --format coco keeps each split's own"
            )
