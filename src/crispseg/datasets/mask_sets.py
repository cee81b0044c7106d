"""Interpreting a dataset's mask files together: one file cannot tell ids from a binary mask."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from crispseg.datasets.antialiasing import threshold_soft_edges
from crispseg.datasets.class_maps import VOID, VOID_INDEX, ClassMap, find_class_file, read_class_map
from crispseg.datasets.classes import DEFAULT_CLASS
from crispseg.datasets.label_images import MAX_OBJECTS, LabelImage, read_label_pages
from crispseg.datasets.mask_objects import add_components, encode_classes
from crispseg.datasets.reading import NO_PIXEL, Reading
from crispseg.datasets.regions import encode_values
from crispseg.datasets.sample import Sample
from crispseg.errors import CrispsegError
from crispseg.media import read_header

_WHITE_VALUES = (255, 65_535)


@dataclass
class _MaskFile:
    """A file of one page, without a legend or a list of several classes."""

    file: Path
    sample: Sample
    name: str
    masks: dict[int, str]
    has_void: bool
    """Whether its class list has indices or a background entry, so that 255 may be void."""


@dataclass
class MaskSet:
    """Collects mask files. Call `finish` after the last, to add those that depend on the others."""

    reading: Reading
    _pending: list[_MaskFile] = field(default_factory=list)
    _class_maps: dict[Path, ClassMap | None] = field(default_factory=dict)
    _directory_maps: dict[Path, ClassMap | None] = field(default_factory=dict)
    _used_classes: dict[Path, set[str]] = field(default_factory=dict)

    def add_image(self, image: Path, files: dict[Path, str | None], is_per_object: bool) -> None:
        """Add an image and its mask files, each with the class that its directory names, if any."""
        sample = None
        for file, name in files.items():
            with self.reading.log.about(file):
                pages = read_label_pages(file)
                first_page, second_page = next(pages), next(pages, None)
                split = self.reading.listing.split_of(image)
                sample = sample or self.reading.photo(image, file, split, first_page.size)
                if second_page is None and not is_per_object:
                    self._add_page(_check_size(first_page, sample), sample, file, name)
                    continue
                if second_page and read_header(image).page_count > 1:
                    raise CrispsegError("3D masks are not supported; save each plane as a file")
                all_pages = chain([first_page], [second_page] if second_page else [], pages)
                self._add_objects(all_pages, sample, file, name)

    def _add_objects(
        self, pages: Iterable[LabelImage], sample: Sample, file: Path, name: str | None
    ) -> None:
        """Add each page's object, which may have separate parts and overlap others."""
        class_map, object_count = self._load_class_map(file.parent), 0
        classes = class_map.classes if class_map else []
        for number, page in enumerate(pages, 1):
            page = self._remove_soft_edges(_check_size(page, sample), file)
            masks = encode_values(page.values)
            if (object_count := object_count + len(masks)) > MAX_OBJECTS:
                raise CrispsegError(f"over the limit of {MAX_OBJECTS:,} objects")
            if not masks:
                self.reading.log.repair(NO_PIXEL, file, f"page {number}")
            names = dict.fromkeys(
                masks, name or (classes[0] if len(classes) == 1 else DEFAULT_CLASS)
            )
            if class_map and len(classes) > 1 and not name:
                names = self._get_page_classes(page, masks, class_map)
            for value, counts in masks.items():
                label = self.reading.classes.label(names[value], file)
                self.reading.add(sample, f"page {number}", label, counts)

    def _get_page_classes(
        self, page: LabelImage, masks: dict[int, str], class_map: ClassMap
    ) -> dict[int, str]:
        names = class_map.get_names(page, masks)
        if not set(names.values()) <= set(class_map.classes):
            raise CrispsegError(
                f"{class_map.file.name} lists several classes, but this mask's values name none; "
                "use the class index as the value, or remove that file"
            )
        self._used_classes.setdefault(class_map.file, set()).update(names.values())
        return names

    def _add_page(self, page: LabelImage, sample: Sample, file: Path, name: str | None) -> None:
        class_map = self._load_class_map(file.parent)
        is_semantic = class_map and (len(class_map.classes) > 1 or class_map.names_by_color)
        if class_map and is_semantic and not name:
            regions = encode_classes(page, class_map)
            self._used_classes.setdefault(class_map.file, set()).update(x for x, _ in regions)
            for class_name, counts in regions:
                add_components(self.reading, sample, file, class_name, counts)
            return
        name = name or (class_map.classes[0] if class_map and class_map.classes else DEFAULT_CLASS)
        has_void = class_map is not None and not class_map.is_offset_assumed
        is_trimap = has_void and ((page.values <= 1) | (page.values == VOID_INDEX)).all()
        page = page if is_trimap else self._remove_soft_edges(page, file)
        if page.is_color:
            self.reading.log.repair("a color image was read as labels, one object a color", file)
        self._pending.append(_MaskFile(file, sample, name, encode_values(page.values), has_void))

    def _remove_soft_edges(self, page: LabelImage, file: Path) -> LabelImage:
        if binary := threshold_soft_edges(page):
            self.reading.log.repair("an anti-aliased mask was thresholded at half its peak", file)
        return binary or page

    def _load_class_map(self, directory: Path) -> ClassMap | None:
        if directory not in self._directory_maps:
            file = find_class_file(directory, self.reading.listing.root)
            if file and file not in self._class_maps:
                self._class_maps[file] = None
                with self.reading.log.about(file):
                    class_map = self._class_maps[file] = read_class_map(file)
                    for name in class_map.classes:
                        self.reading.classes.declare(name, file)
            self._directory_maps[directory] = self._class_maps[file] if file else None
        return self._directory_maps[directory]

    def finish(self) -> None:
        self._check_class_maps()
        values = {value for entry in self._pending for value in entry.masks}
        is_255_void = values == {1, VOID_INDEX} and all(x.has_void for x in self._pending)
        has_ids = not is_255_void and any(len(entry.masks) > 1 for entry in self._pending)
        for entry in self._pending:
            with self.reading.log.about(entry.file):
                for value, counts in entry.masks.items():
                    is_white = len(entry.masks) == 1 and value in _WHITE_VALUES
                    if has_ids and not is_white:
                        label = self.reading.classes.label(entry.name, entry.file)
                        self.reading.add(entry.sample, f"id {value}", label, counts)
                    else:
                        name = VOID if is_255_void and value == VOID_INDEX else entry.name
                        add_components(self.reading, entry.sample, entry.file, name, counts)

    def _check_class_maps(self) -> None:
        for file, names in self._used_classes.items():
            class_map = self._class_maps[file]
            if names == {VOID}:
                what = "the masks hold only 0 and 255, which tell no class; list one class here"
                self.reading.log.problem(what, file)
            elif (
                class_map
                and class_map.is_offset_assumed
                and names
                and class_map.classes[-1] not in names
            ):
                first_name = class_map.classes[0]
                self.reading.log.problem(
                    f"the masks do not show whether {first_name!r} is value 0 or 1; for 1, add a "
                    f"first line `background`; for 0, number the lines as `0 {first_name}`",
                    file,
                )


def _check_size(page: LabelImage, sample: Sample) -> LabelImage:
    if page.size != sample.size:
        raise CrispsegError(f"its size is not that of {sample.source}; export the masks again")
    return page
