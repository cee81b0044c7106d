import os
import shutil
import subprocess
import sys
import tempfile
import zipfile

import pytest

from crispseg.datasets import archives, check_dataset, read_dataset
from crispseg.errors import CrispsegError
from tests.datasets.builders import TEXT_FORMATS, list_objects, one_polygon, put


@pytest.fixture(autouse=True)
def temporary_directory(tmp_path, monkeypatch):
    (directory := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(directory))
    return directory


def write_zip(path, entries):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in entries.items():
            archive.writestr(name, data)
    return path


@pytest.mark.parametrize("format", TEXT_FORMATS)
def test_a_zipped_directory_reads_as_the_directory(tmp_path, format):
    one_polygon(format, tmp_path / "in/export")
    put(tmp_path / "in/__MACOSX/export/._a.json", "\0")
    path = shutil.make_archive(tmp_path / "data", "zip", tmp_path / "in")
    assert list_objects(path) == [("cat", 25)]
    report = check_dataset(path)
    assert (str(report.dataset.path), report.problems, len(report.readable)) == (path, [], 1)


def test_backslashes_separate_directories(tmp_path):
    file = one_polygon("geojson", tmp_path)
    entries = {f"val\\{x.name}": x.read_bytes() for x in file.parent.iterdir()}
    assert list(read_dataset(write_zip(tmp_path / "data.zip", entries)).splits) == ["val"]


@pytest.mark.parametrize(
    "name", ["../x", "a/../../../x", "..\\x", "C:x", "{directory}/x", "a/.. /x"]
)
def test_no_entry_is_written_outside(tmp_path, temporary_directory, name):
    path = write_zip(tmp_path / "data.zip", {"a.txt": "", name.format(directory=tmp_path): "x"})
    with pytest.raises(CrispsegError, match="points outside the archive"):
        read_dataset(path)
    assert sorted(tmp_path.rglob("*")) == [path, temporary_directory]


@pytest.mark.parametrize("limit", ["MAX_EXTRACTED_BYTES", "MAX_ENTRY_COUNT", "RATIO_EXEMPT_BYTES"])
def test_limits_apply_before_extraction(tmp_path, temporary_directory, monkeypatch, limit):
    monkeypatch.setattr(archives, limit, 1)
    with pytest.raises(CrispsegError, match=r"data\.zip: .*over the limit"):
        read_dataset(write_zip(tmp_path / "data.zip", {"a": bytes(10**6), "b": ""}))
    assert not any(temporary_directory.iterdir())


def test_a_failed_extraction_leaves_nothing(tmp_path, temporary_directory):
    with pytest.raises(CrispsegError, match="two entries have the path"):
        read_dataset(write_zip(tmp_path / "data.zip", {"a": "", "a/b": ""}))
    assert not any(temporary_directory.iterdir())


def test_the_extracted_copy_is_removed_at_exit(tmp_path, temporary_directory):
    one_polygon("geojson", tmp_path / "in")
    path = shutil.make_archive(tmp_path / "data", "zip", tmp_path / "in")
    code = f"import crispseg; print(crispseg.read_dataset({path!r}).extracted_directory)"
    environment = os.environ | {"TMPDIR": str(temporary_directory)}
    output = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert output.startswith(str(temporary_directory))
    assert not any(temporary_directory.iterdir())
