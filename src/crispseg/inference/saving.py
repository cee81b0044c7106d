"""What is written for photos: each one's labels, overlay and cut-outs; then the job's files."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from crispseg.datasets import WRITERS, Sample, open_writer
from crispseg.datasets.formats.coco_writer import CocoWriter, read_head
from crispseg.datasets.output import PREDICTIONS_FILE, OutputFolder, ProtectedFileError
from crispseg.datasets.shapes import Id
from crispseg.errors import CrispsegError
from crispseg.inference.journal import Record
from crispseg.media import make_results_folder, safe_stem
from crispseg.media.table import COLUMNS, Row, format_image_name, open_rows, read_rows, table_rows
from crispseg.progress import console
from crispseg.structures import Instances

FORMATS = (*WRITERS, "cutouts", "csv")
LONGEST_JPEG = 65_500
_TABLE = "objects.csv"


def checked_formats(formats: str | Collection[str]) -> list[str]:
    formats = [formats] if isinstance(formats, str) else list(dict.fromkeys(formats))
    if unknown := [format for format in formats if format not in FORMATS]:
        raise CrispsegError(f"cannot write {unknown[0]!r}; choose from {', '.join(FORMATS)}")
    return formats


def report_losses(name: str, lost: Mapping[str, int]) -> None:
    for what, times in lost.items():
        console.print(f"{name}: {what} (×{times:,})")


class ImageResult(NamedTuple):
    sample: Sample
    split: str
    display_name: str
    record: Record


class Saver:
    """Any process may `save` a photo, and one then calls `finish`.

    A user's file in the way of `finish` is refused at once. `source` is the `Writer`'s: without
    it the results are predictions, which are merged with those of earlier runs.
    """

    def __init__(
        self,
        out: Path,
        classes: Sequence[str],
        category_ids: Sequence[Id],
        formats: Collection[str],
        overlay: bool,
        categories: Sequence[dict[str, Any]] | None = None,
        *,
        source: str | None = None,
        has_pages: bool = False,
        copies_images: bool = False,
    ) -> None:
        self.folder, self.formats, self.overlay = OutputFolder(out), formats, overlay
        self.category_ids = category_ids
        self._whole = CocoWriter(out, classes, category_ids, categories=categories, source=source)
        self._whole.copies_images = copies_images
        self.info = self._whole.info
        """The `info` object of `predictions.json`."""
        self._writers = {
            name: open_writer(name, out, classes, category_ids, categories=categories)
            for name in formats
            if name in WRITERS and name != "coco"
        }
        self._has_pages = has_pages
        # An earlier run's table is kept in step with predictions.json.
        self._merges_table = source is None and self.folder.wrote(out / _TABLE)
        self._has_table = "csv" in formats or self._merges_table
        if self._has_table:
            self.folder.reserve(_TABLE)

    def save(
        self, sample: Sample, found: Instances, display_name: str
    ) -> tuple[Record, CrispsegError | None]:
        """Write a photo's own files, and return what `finish` needs of it.

        An annotation file that is protected is left as it is, and noted in the record. If another
        file cannot be written, the run can go on: the reason is returned too.
        """
        record: Record = {"lost": {}}
        if self._has_table:
            page = [] if sample.page is None else [sample.page]
            record["rows"] = [[*row, *page] for row in table_rows(display_name, found)]
        try:
            for name, writer in self._writers.items():
                record["lost"][name] = writer.lost = Counter()
                try:
                    writer.add(sample)
                except ProtectedFileError:
                    record["is_annotated"] = True
            if self.overlay:
                self._save_overlay(sample.stem, found)
            if "cutouts" in self.formats:
                self._save_cutouts(sample.stem, found)
        except CrispsegError as error:
            return record, error
        finally:
            record["files"] = self.pop_written_names()
        return record, None

    def pop_written_names(self) -> list[str]:
        """Return the files written since the last call. Resuming checks that they still exist."""
        names = []
        for output in self.folder, *(writer.out for writer in self._writers.values()):
            names += output.written_names
            output.written_names.clear()
        return names

    def has_complete_results(self) -> bool:
        """Whether the directory holds the `predictions.json` of a job that ran to its end."""
        file = self.folder.path / PREDICTIONS_FILE
        return self.folder.wrote(file) and read_head(file)["info"].get("is_complete", True)

    def finish(self, results: Iterable[ImageResult]) -> int:
        """Write the files of the whole job, and return the number of its photos."""
        results = iter(results)
        if (first := next(results, None)) is None:  # A run with no results replaces none.
            return 0
        lost: dict[str, Counter[str]] = {name: Counter() for name in self._writers}
        earlier_table = self.folder.path / _TABLE
        earlier_rows = read_rows(earlier_table) if self._merges_table else iter(())
        has_pages = "page" in next(earlier_rows, ()) or self._has_pages
        columns = [*COLUMNS, *["page"] * has_pages]
        replaced_images: set[tuple[object, object]] = set()

        def pad_row(row: Row) -> Row:
            return [*row, ""][: len(columns)]

        with ExitStack() as files:
            if self._has_table:
                table = files.enter_context(self.folder.file(_TABLE))
                add_rows = files.enter_context(open_rows(table, columns))
            for sample, split, display_name, record in chain([first], results):
                self._whole.add(sample, split)
                if self._has_table:
                    add_rows(map(pad_row, record.get("rows", [])))
                    page = "" if sample.page is None else sample.page
                    replaced_images.add((format_image_name(display_name), page))
                for name, counts in record.get("lost", {}).items():
                    lost[name].update(counts)
            for row in earlier_rows:
                if (row[0], [*row, ""][len(COLUMNS)]) not in replaced_images:
                    add_rows([pad_row(row)])
            # Not as context managers: an interrupted merge must leave the earlier files whole.
            for writer in self._whole, *self._writers.values():
                writer.finish()
        for name, counts in ({"coco": self._whole.lost} | lost).items():
            report_losses(name, counts)
        return self._whole.photos

    def marked(self, folder: str) -> str:
        """Make a folder whose files later commands will not take for photos or videos."""
        with self.folder.reporting(folder), suppress(FileExistsError):
            make_results_folder(self.folder.path / folder)
        return folder

    def own_folders(self) -> Iterator[Path]:
        """The folders below the job's own in which photos and videos have files."""
        for pattern in "overlays", "frames", "labels", "masks", "cutouts/*":
            yield from self.folder.path.glob(pattern)

    def _save_overlay(self, stem: str, found: Instances) -> None:
        suffix = "jpg" if max(found.size) <= LONGEST_JPEG else "png"
        with self.folder.file(f"{self.marked('overlays')}/{stem}.{suffix}") as scratch:
            found.draw().save(scratch, quality=92, subsampling=0)

    def _save_cutouts(self, stem: str, found: Instances) -> None:
        folder = f"{self.marked('cutouts')}/{stem}"
        with self.folder.reporting(folder):
            for earlier in list((self.folder.path / folder).glob("*.png")):
                if self.folder.wrote(earlier):  # Or it would pass for one of this run's objects.
                    earlier.unlink()
        for number, (name, cutout) in enumerate(zip(found.names, found.cutouts(), strict=True), 1):
            with self.folder.file(f"{folder}/{number}_{safe_stem(name)}.png") as scratch:
                cutout.save(scratch, compress_level=1)
