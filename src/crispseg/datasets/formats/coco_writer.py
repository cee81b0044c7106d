"""Writing COCO files one image at a time, and merging predictions with an earlier run's."""

import itertools
import json
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from crispseg.datasets.output import GENERATOR, PREDICTION, PREDICTIONS_FILE
from crispseg.datasets.sample import Sample
from crispseg.datasets.shapes import Annotation, Id
from crispseg.datasets.splits import UNSPLIT
from crispseg.datasets.writer import Writer

_SECTIONS = ("images", "annotations", "unlabeled_images")
Entry = dict[str, Any]


class CocoWriter(Writer):
    """Writes `predictions.json`; or, with the photos, `annotations/instances_SPLIT.json`.

    Predictions that an earlier run saved for other images are kept. Unlabeled samples go in
    `unlabeled_images`, because other tools take every entry of `images` as annotated.
    """

    def start(self) -> None:
        self.info: Entry = {"generator": GENERATOR}
        """The file's `info` object."""
        self._spools: dict[str, IO[bytes]] = {}
        self._objects = self._last_image_id = self._last_annotation_id = 0
        self._image_keys: set[tuple[str, int | None]] = set()
        if not self.copy_photos:
            self.out.reserve(PREDICTIONS_FILE)

    def _name(self, split: str) -> str:
        whole = f"annotations/instances_{split or UNSPLIT}.json"
        return whole if self.copy_photos else PREDICTIONS_FILE

    def write(self, sample: Sample, stem: str, split: str) -> None:
        folder = f"images/{split}"
        is_copied = self.copies_images or sample.embedded
        seen_from = folder if self.copy_photos else ""
        image = sample.details | {
            "id": self._last_image_id + 1 if sample.id is None else sample.id,
            "file_name": self.place_photo(sample, folder, stem, seen_from)
            if is_copied
            else self.get_relative_path(sample),
            "height": sample.size[0],
            "width": sample.size[1],
        }
        image.pop("split", None)
        if split and not self.copy_photos:
            image["split"] = split
        if sample.page is not None:
            image["page"] = sample.page
            if is_copied:  # The copy holds that page alone.
                del image["page"]
        if sample.negative is not None:
            image["neg_category_ids"] = [self.category_ids[n] for n in sample.negative]
            partly = [self.category_ids[n] for n in sample.not_exhaustive]
            image["not_exhaustive_category_ids"] = partly
        objects = [self._entry(found, image["id"]) for found in sample.objects]
        self._last_image_id = _get_highest_id(self._last_image_id, image["id"])
        self._image_keys.add(_get_image_key(image))
        if sample.is_labeled:
            self._spool(self._name(split), [image], objects, [])
        else:
            self._spool(self._name(split), [], [], [image])

    def get_in_place_path(self, sample: Sample) -> None:
        return None  # One file holds every image.

    def _spool(self, name: str, *sections: list[Entry]) -> None:
        with self.out.reporting(name):
            if name not in self._spools:
                self.out.reserve(name)
                self._spools[name] = tempfile.TemporaryFile(dir=self.out.path)  # noqa: SIM115
            # One write a photo, so that Ctrl-C cannot part a photo from its objects.
            line = "\t".join(_json(entries)[1:-1] for entries in sections)
            self._spools[name].write(f"{line}\n".encode())

    def _entry(self, found: Annotation, image_id: Id) -> Entry:
        self._objects += 1
        id = self._objects if found.id is None else found.id
        self._last_annotation_id = _get_highest_id(self._last_annotation_id, id)
        return {"id": id, "image_id": image_id} | describe_object(found, self.category_ids)

    def finish(self) -> None:
        columns = zip(self.category_ids, self.classes, self.categories, strict=True)
        categories = [{"id": id, "name": name} | details for id, name, details in columns]
        if not self._spools:
            self._spool(self._name(""), [], [], [])
        if self.out.owner == PREDICTION and (self.out.path / PREDICTIONS_FILE).exists():
            self.out.reserve(PREDICTIONS_FILE)
            with self.out.reporting(PREDICTIONS_FILE):
                self._merge_earlier_run(self.out.path / PREDICTIONS_FILE, categories)
        head = f'{{"info":{_json(self.info)},"licenses":[],"categories":{_json(categories)}'
        for name, spool in self._spools.items():
            with self.out.file(name) as scratch, spool, scratch.open("wb") as stream:
                stream.write(head.encode())
                for column, key in enumerate(_SECTIONS):
                    spool.seek(0)
                    entries = filter(None, (line[:-1].split(b"\t")[column] for line in spool))
                    if (first := next(entries, b"")) or key != "unlabeled_images":
                        stream.write(b',\n"%s":[\n%s' % (key.encode(), first))
                        stream.writelines(b",\n" + entry for entry in entries)
                        stream.write(b"\n]")
                stream.write(b"}\n")

    def _merge_earlier_run(self, file: Path, categories: list[Entry]) -> None:
        """Append the results in `file` of other images, with new ids. Classes match by name."""
        head = read_head(file)
        earlier_categories = {category["id"]: category for category in head["categories"]}
        category_ids = {category["name"]: category["id"] for category in categories}
        image_ids: dict[Id, int] = {}
        for section, entries in _read_sections(file):
            if section == "images" and _get_image_key(entries[0]) not in self._image_keys:
                self._last_image_id += 1
                image_ids[entries[0]["id"]] = self._last_image_id
                self._spool(PREDICTIONS_FILE, [entries[0] | {"id": self._last_image_id}], [], [])
            elif section == "annotations" and entries[0]["image_id"] in image_ids:
                for entry in entries:
                    category = earlier_categories[entry["category_id"]]
                    if category["name"] not in category_ids:
                        taken = {str(id) for id in category_ids.values()}
                        free = itertools.chain([category["id"]], itertools.count(1))
                        category_ids[category["name"]] = next(
                            x for x in free if str(x) not in taken
                        )
                        categories.append(category | {"id": category_ids[category["name"]]})
                    self._last_annotation_id += 1
                    entry["id"] = self._last_annotation_id
                    entry["image_id"] = image_ids[entry["image_id"]]
                    entry["category_id"] = category_ids[category["name"]]
                self._spool(PREDICTIONS_FILE, [], entries, [])
        if image_ids and "confidence_threshold" in head["info"]:
            thresholds = (x.get("confidence_threshold", 0) for x in (self.info, head["info"]))
            self.info["confidence_threshold"] = max(thresholds)


def read_head(file: Path) -> Entry:
    """Return `info` and `categories` of an unmodified file that `CocoWriter` wrote."""
    with file.open("rb") as stream:
        line = stream.readline().rstrip()
    return dict(json.loads(line[:-1] + b"}" if line.endswith(b",") else line))


def _read_sections(file: Path) -> Iterator[tuple[str, list[Entry]]]:
    """Yield each line of such a file, which holds one image or its annotations, with its key."""
    section = ""
    with file.open("rb") as stream:
        for line in itertools.islice(stream, 1, None):
            if line.startswith(b'"'):
                section = line.split(b'"')[1].decode()
            elif line.startswith(b"{"):
                yield section, json.loads(b"[%s]" % line.rstrip().removesuffix(b","))


def _get_image_key(image: Entry) -> tuple[str, int | None]:
    return image["file_name"], image.get("page")


def _get_highest_id(highest: int, id: Id) -> int:
    return max(highest, int(id)) if str(id).isdecimal() and len(str(id)) < 20 else highest


def describe_object(found: Annotation, category_ids: Sequence[Id]) -> dict[str, Any]:
    """A COCO annotation, less its own id and its image's."""
    x0, y0, x1, y1 = found.box
    rings = [ring.ravel().tolist() for ring in found.rings]
    entry = {
        "category_id": category_ids[found.label],
        "bbox": [round(value, 3) for value in (x0, y0, x1 - x0, y1 - y0)],
        "area": found.area,
        "iscrowd": int(found.crowd),
        "segmentation": found.rle() if isinstance(found.shape, str) else rings,
    }
    if found.is_void:
        entry["is_void"] = True
    return entry if found.score is None else entry | {"score": round(found.score, 6)}


def _json(value: Any) -> str:
    """ASCII, because pycocotools opens a file in the computer's own encoding."""
    return json.dumps(value, separators=(",", ":"))
