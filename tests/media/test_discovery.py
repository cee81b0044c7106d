import unicodedata
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from crispseg.media import find_images, output_stems


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return [folder / name for name in names]


def test_folders_give_their_photos_in_order_and_no_junk(tmp_path):
    photos = touch(tmp_path, "a b.JPG", "a.jpg", "a.png", "sub/a.jpg", "z.heic", "사진.webp")
    touch(tmp_path, ".DS_Store", "._a.jpg", "Thumbs.db", "a.txt", ".git/a.jpg", "__MACOSX/a.jpg")
    assert find_images(tmp_path) == photos


def test_named_files_stay_even_if_missing_but_come_once(tmp_path):
    photo, junk = touch(tmp_path, "a.jpg", "Thumbs.db")
    gone = tmp_path / "gone.jpg"
    assert find_images([gone, str(photo), junk, tmp_path]) == [gone, photo]


def test_linked_folders_are_followed_without_looping(tmp_path):
    touch(tmp_path, "photos/a.jpg", "elsewhere/b.jpg")
    (tmp_path / "photos/loop").symlink_to(tmp_path / "photos")
    (tmp_path / "photos/more").symlink_to(tmp_path / "elsewhere")
    assert [path.name for path in find_images(tmp_path / "photos")] == ["a.jpg", "b.jpg"]


@pytest.mark.parametrize(
    ("names", "stems"),
    [
        (["x/사진 1.jpg", "y/b.v2.jpg"], ["사진 1", "b.v2"]),
        (["a.jpg", "a.png", "a_png.jpg"], ["a_jpg", "a_png_2", "a_png"]),
        (["set/day1/a.jpg", "set/day2/a.jpg"], ["day1_a", "day2_a"]),
        (["A.jpg", "a.jpg"], ["A_jpg", "a_jpg_2"]),
        (["con.jpg", "..\\a:b.jpg"], ["_con", "_._a_b"]),
    ],
)
def test_stems_stay_readable(names, stems):
    assert output_stems([Path(name) for name in names]) == stems


parts = st.sampled_from(
    ["a", "A", "a_2", "a_a", "a_jpg", "é", "e\u0301", "..", "\udcff", "가" * 90]
)
paths = st.builds(
    lambda names, suffix: Path("/".join(names) + suffix),
    st.lists(parts, min_size=1, max_size=3),
    st.sampled_from([".jpg", ".JPG", ".png"]),
)


@given(st.lists(paths, max_size=25))
def test_stems_never_collide_or_leave_the_folder(paths):
    stems = output_stems(paths)
    assert len({unicodedata.normalize("NFC", stem).lower() for stem in stems}) == len(paths)
    assert all("/" not in stem and stem[0] != "." and len(stem.encode()) < 200 for stem in stems)
