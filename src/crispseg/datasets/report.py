"""The result of a check, as data and as text."""

import os
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from crispseg.datasets.dataset import Dataset, Split
from crispseg.datasets.findings import Finding, group
from crispseg.datasets.output import OutputFolder
from crispseg.datasets.sample import Sample
from crispseg.datasets.sheet import draw_contact_sheet
from crispseg.errors import CrispsegError, one_line
from crispseg.visualization.tables import format_table

SHEET = "contact-sheet.jpg"
FULL_TEXT = "report.txt"
_BRIEF_LIMITS = {"classes": 20, "problem": 20, "warning": 5, "repair": 3}
_COLUMNS: tuple[str, ...] = ("photos", "unlabeled", "empty", "objects", "box_only", "ignored")
_COLUMNS += ("small", "medium", "large")


@dataclass(frozen=True, repr=False)
class Report:
    dataset: Dataset
    findings: list[Finding]
    readable: list[Sample]
    """The samples that are labeled and whose images decode."""

    @property
    def problems(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.level == "problem"]

    def raise_problems(self) -> None:
        """Raise the first problem, if there is one."""
        if problems := self.problems:
            count = f" (the first of {len(problems):,} problems)" if problems[1:] else ""
            raise CrispsegError(f"{problems[0]}{count}")

    def to_dict(self) -> dict[str, Any]:
        """Return everything as plain data, ready for JSON."""
        return self._summary | {
            "findings": [
                {"level": f.level, "what": f.what, "file": str(f.file), "where": f.where}
                for f in self.findings
            ]
        }

    @cached_property
    def _summary(self) -> dict[str, Any]:
        dataset = self.dataset
        counts = {
            name: Counter(x.label for sample in split for x in sample.objects if not x.is_void)
            for name, split in dataset.splits.items()
        }
        held_out = None
        if "val" not in dataset.splits:
            with suppress(CrispsegError):  # A single image cannot be split.
                paths = [str(sample.path) for sample in dataset.with_validation().splits["val"]]
                held_out = {"seed": 0, "photos": paths}
        return {
            "path": str(dataset.path),
            "format": dataset.format,
            "ok": not self.problems,
            "splits": {
                name: _compute_split_statistics(split) for name, split in dataset.splits.items()
            },
            "classes": [
                {"name": name, "id": id, "objects": {s: c[label] for s, c in counts.items()}}
                for label, (name, id) in enumerate(
                    zip(dataset.classes, dataset.category_ids, strict=True)
                )
            ],
            "held_out": held_out,
        }

    def text(self, *, full: bool = False) -> str:
        """Return the report for a terminal. Unless `full`, long lists are cut short."""
        summary = self._summary
        lines = [f"{summary['path']}: {summary['format']} labels", ""]
        splits = summary["splits"]
        header = ["split", *(column.replace("_", " ") for column in _COLUMNS)]
        rows = [[name, *(f"{split[key]:,}" for key in _COLUMNS)] for name, split in splits.items()]
        lines += [*format_table([header, *rows]), ""]
        for name, split in splits.items():
            if split["object_side"]:
                lines.append(
                    f"{name}: photos {_format_range(split['photo_side'])} px on the long side; "
                    f"objects {_format_range(split['object_side'])} px across, "
                    f"up to {split['most_objects']} a photo"
                )
        if summary["held_out"]:
            count = len(summary["held_out"]["photos"])
            lines.append(f"No val split: seed 0 holds out {count:,} of the photos to make one.")
        lines += ["", *_format_class_table(summary, None if full else _BRIEF_LIMITS["classes"]), ""]
        for (level, message), findings in group(self.findings).items():
            shown = findings if full else findings[: _BRIEF_LIMITS[level]]
            lines.append(f"{level}: {message} (×{len(findings):,})")
            lines += [f"  {': '.join(filter(None, (str(f.file), f.where)))}" for f in shown]
            if len(shown) < len(findings):
                lines.append(f"  and {len(findings) - len(shown):,} more")
        levels = Counter(finding.level for finding in self.findings)
        lines.append(", ".join(f"{k}s: {levels[k]:,}" for k in ("problem", "warning", "repair")))
        return "\n".join(map(one_line, lines))

    __repr__ = text

    def save(self, out_dir: str | os.PathLike[str]) -> list[Path]:
        """Write the full text and the contact sheet, and return their paths."""
        out = OutputFolder(Path(out_dir))
        out.write(FULL_TEXT, self.text(full=True) + "\n")
        with out.file(SHEET) as temporary_path:
            draw_contact_sheet(self.readable, self.dataset.classes).save(temporary_path, quality=90)
        return [out.path / FULL_TEXT, out.path / SHEET]


def _compute_split_statistics(split: Split) -> dict[str, Any]:
    objects = [annotation for sample in split for annotation in sample.objects]
    object_sizes = np.sqrt([annotation.area for annotation in objects if not annotation.crowd])
    small, medium, large = np.histogram(object_sizes, [0, 32, 96, np.inf])[
        0
    ].tolist()  # COCO's ranges.
    return {
        "photos": len(split),
        "unlabeled": split.unlabeled_count,
        "empty": sum(sample.is_labeled and not sample.objects for sample in split),
        "objects": len(objects),
        "box_only": sum(not annotation.has_mask for annotation in objects),
        "ignored": len(objects) - len(object_sizes),
        "small": small,
        "medium": medium,
        "large": large,
        "most_objects": max((len(sample.objects) for sample in split), default=0),
        "photo_side": _compute_range([max(sample.size) for sample in split]),
        "object_side": _compute_range(object_sizes),
    }


def _compute_range(values: Any) -> dict[str, int] | None:
    if not len(values):
        return None
    points = np.percentile(values, [0, 50, 100]).round().astype(int).tolist()
    return dict(zip(("min", "median", "max"), points, strict=True))


def _format_range(statistics: dict[str, int]) -> str:
    return "{min:,} to {max:,} (median {median:,})".format(**statistics)


def _format_class_table(summary: dict[str, Any], limit: int | None) -> list[str]:
    ranked = sorted(summary["classes"], key=lambda entry: -sum(entry["objects"].values()))
    used = [entry for entry in ranked if any(entry["objects"].values())]
    shown = used[:limit] if limit else ranked
    rows = [[x["name"], str(x["id"]), *(f"{n:,}" for n in x["objects"].values())] for x in shown]
    lines = format_table([["class", "id", *summary["splits"]], *rows])
    if len(shown) < len(ranked):
        unused = len(ranked) - len(used)
        lines.append(f"and {len(ranked) - len(shown):,} more, {unused:,} of them with no objects")
    return lines
