"""Labelled photos, read from and written to the formats that labelling tools use."""

from crispseg.datasets.check import check_dataset
from crispseg.datasets.conversion import write_dataset
from crispseg.datasets.dataset import Dataset, Split
from crispseg.datasets.findings import Finding, summarise
from crispseg.datasets.formats import WRITERS, open_writer
from crispseg.datasets.recognise import read_dataset
from crispseg.datasets.report import Report
from crispseg.datasets.sample import Sample
from crispseg.datasets.shapes import Annotation
from crispseg.datasets.writer import Writer

__all__ = [
    "WRITERS",
    "Annotation",
    "Dataset",
    "Finding",
    "Report",
    "Sample",
    "Split",
    "Writer",
    "check_dataset",
    "open_writer",
    "read_dataset",
    "summarise",
    "write_dataset",
]
