import os
import time

from crispseg.files import SCRATCH, atomic


def test_a_write_clears_old_scratch_but_not_a_live_writers_or_a_users_files(tmp_path):
    abandoned, live, users = f"{SCRATCH}0.blob", f"{SCRATCH}1.blob", f".{'0' * 32}.jpg"
    for name, hours in (abandoned, 25), (live, 1), (users, 25):
        (tmp_path / name).touch()
        os.utime(tmp_path / name, (time.time() - 3600 * hours,) * 2)
    with atomic(tmp_path / "new") as scratch:
        scratch.touch()
    assert {file.name for file in tmp_path.iterdir()} == {live, users, "new"}
