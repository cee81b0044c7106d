import json
import os
import subprocess
import sys
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import crispseg
import crispseg.inference
from crispseg.background import in_background
from crispseg.inference import Job, RefineJob
from tests.clips import picture, write_clip
from tests.stubs import Blobs, BoxFiller, blob_model, command

ROOT = Path(__file__).parents[2]
PREDICT = "predict in --format csv,yolo,cutouts"


@pytest.fixture(autouse=True)
def pipeline(tmp_path, monkeypatch):
    """Seven photos in `in`, and the pipeline that every command gets."""
    blobs = Blobs()
    for module in crispseg, crispseg.inference:
        monkeypatch.setattr(module, "load", lambda *_, **__: blob_model(blobs))
    monkeypatch.setattr(crispseg.inference, "load_refiner", lambda *_, **__: BoxFiller())
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    Path("in").mkdir()
    for number in range(7):
        Image.fromarray(picture(number)).save(f"in/{number}.png")
    return blobs


def run(line):
    return command(*line.split())


def files(folder):
    visible = (x for x in Path(folder).rglob("*") if x.is_file() and ".crispseg" not in str(x))
    return {path.relative_to(folder): path.read_bytes() for path in visible}


def stop_after(count, results):
    for _ in range(count):
        next(results)
    results.close()


def test_two_processes_give_the_files_of_one(tmp_path):
    assert run("predict in --no-overlay --out labels") == 0
    write_clip(tmp_path / "in/a.mp4")
    Path("in/1_empty.png").touch()  # It falls to the second process.
    Path("in/0_empty.png").touch()
    lines = [
        PREDICT + " --out {}/found",
        "refine labels --from boxes --format coco,csv --out {}/refined",
        "eval {}/refined --tile 32 --out {}/scores",
    ]
    assert [run(line.replace("{}", "one")) for line in lines] == [1, 0, 0]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    both = [*torchrun, *local, "-m", "tests.stubs", *(x.replace("{}", "two") for x in lines)]
    printed = subprocess.run(both, capture_output=True, text=True, timeout=240, check=True).stdout
    assert (printed.count("status 1"), printed.count("status 0")) == (1, 5)
    assert [printed.count(x) for x in ("in/3.png:", "refined from a box: 12", "AP50")] == [1] * 3
    assert len(list(Path("two").glob("*/.crispseg-job/*.log"))) == 4
    assert files("one") == files("two")
    assert 0 < json.loads(Path("two/scores/scores.json").read_text())["mask"]["ap"] < 100


def test_a_killed_job_continues_and_one_process_needs_no_pytorch(pipeline):
    script = [sys.executable, "-m", "tests.stubs", f"{PREDICT} --out o --resume"]
    assert subprocess.run(script, env=os.environ | {"KILL_AT": "6"}).returncode == -9
    (log,) = Path("o/.crispseg-job").glob("*.log")
    log.write_bytes(log.read_bytes()[:-9])  # As if the kill came in the middle of a line.
    Path("o/overlays/.crispseg-scratch-a.jpg").touch()
    printed = subprocess.run(script, capture_output=True, text=True).stdout
    assert [line[:4] for line in printed.splitlines()[:-3]] == ["in/3", "in/4", "in/5", "in/6"]
    assert printed.endswith("status 0\ntorch False\n")
    assert run(f"{PREDICT} --out whole") == 0
    assert files("o") == files("whole")


def test_resuming_does_what_is_new_changed_or_failed(pipeline, capsys):
    Path("in/2.png").write_bytes(b"")
    assert run(f"{PREDICT} --out o") == 1
    for name, index in ("2", 2), ("4", 9), ("10", 1):
        Image.fromarray(picture(index)).save(f"in/{name}.png")
    pipeline.calls = 0
    assert run(f"{PREDICT} --out o --resume") == run(f"{PREDICT} --out o --resume") == 0
    assert pipeline.calls == 3
    assert run(f"{PREDICT} --out whole") == 0
    assert files("o") == files("whole")


@pytest.mark.parametrize(
    "change",
    ["--conf 0.6", "--classes red", "--tile 32", "--no-overlay", "--format png", "--model m"],
)
def test_changed_options_are_refused_and_nothing_is_lost(change, pipeline):
    stop_after(3, Job("in", "o").run(blob_model()))
    before = files("o")
    assert change.split()[0].split("-")[-1] in run(f"predict in --out o --resume {change}")
    assert files("o") == before
    assert (run("predict in --out o --resume"), pipeline.calls) == (0, 4)


def test_a_model_that_was_trained_again_is_another():
    Path("m").mkdir()
    Path("m/model.safetensors").write_text("first")
    assert run("predict in --model m --out o") == 0
    Path("m/model.safetensors").write_text("second")
    assert "started with model" in run("predict in --model m --out o --resume")


def test_forgetting_to_resume_loses_nothing_but_other_options_start_again(pipeline):
    for count in 5, 1:
        stop_after(count, Job("in", "o").run(blob_model()))
    assert (run("predict in --out o --resume"), pipeline.calls) == (0, 2)
    for conf in 0.6, None:
        stop_after(1, Job("in", "o").run(blob_model(), conf))
    assert (run("predict in --out o --resume"), pipeline.calls) == (0, 2 + 6)


def test_refining_resumes_to_the_same_datasets():
    assert run("predict in --no-overlay --out labels") == 0
    stop_after(4, RefineJob("labels", "o", "yolo", start="boxes").run(BoxFiller()))
    assert "started with crf" in run(
        "refine labels --from boxes --format yolo --out o --resume --crf"
    )
    job, refiner = RefineJob("labels", "o", "yolo", start="boxes", resume=True), BoxFiller()
    assert len(list(job.run(refiner))) == refiner.calls == 3
    assert job.tally == {"refined from a box": 12}
    assert run("refine labels --from boxes --format yolo --out whole") == 0
    assert files("o") == files("whole")


def test_a_folder_takes_one_job_at_a_time_and_resuming_needs_one():
    running = Job("in", "o").run(blob_model())
    next(running)
    assert "another job" in run("predict in --out o")
    running.close()
    assert "needs --out" in run("predict in --resume")
    assert run("predict gone.png") == 1
    assert not Path("runs/predict").exists()


def test_memory_does_not_follow_the_results(monkeypatch):
    # Without threads, whose chance overlaps would move the peak.
    monkeypatch.setattr("crispseg.inference.jobs.in_background", lambda do, xs: (do(x) for x in xs))
    rows = np.random.default_rng(0).random((200, 200)) < 0.8
    Image.fromarray(255 * rows.astype(np.uint8)).save("noise.png")
    peaks = []
    for count in 5, 5, 35:
        for number in range(count):
            Path(f"in/{number}.png").write_bytes(Path("noise.png").read_bytes())
        job = Job([f"in/{n}.png" for n in range(count)], "o", overlay=False)
        results = job.run(blob_model(), classes="red")
        tracemalloc.start()
        assert sum(1 for _ in results) == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 0.6 * Path("o/predictions.json").stat().st_size


def test_background_work_overlaps_the_next_item_and_runs_no_further_ahead():
    meeting, drawn = threading.Barrier(2, timeout=20), []

    def items():
        for item in range(9):
            drawn.append(item)
            if item == 1:
                meeting.wait()
            yield item

    results = in_background(lambda item: item or meeting.wait() * 0, items())
    assert (next(results), drawn) == (0, [0, 1])
    assert list(results) == list(range(1, 9))


def test_the_last_line_counts_the_failures(pipeline, capsys):
    Path("in/2.png").write_bytes(b"")
    assert run(f"{PREDICT} --out o") == 1
    assert capsys.readouterr().out.endswith(" in o; 1 failed, as named above\n")
