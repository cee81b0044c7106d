import json

import pytest

import crispseg
from crispseg.cli import main
from tests.evaluation.scenes import WhiteFinder, photo_set, square, write


def run(*arguments):
    """Return the exit status: 0, or the error's line."""
    with pytest.raises(SystemExit) as stop:
        main(["eval", *map(str, arguments)])
    return stop.value.code or 0


def test_a_model_gets_its_options_and_a_table_is_printed(tmp_path, monkeypatch, capsys):
    model, calls = WhiteFinder(), []
    monkeypatch.setattr(
        crispseg, "load", lambda *a, **k: calls.append((a, k)) or model, raising=False
    )
    assert run(photo_set(tmp_path), "--model", "m", "--size", 320, "--conf", 0.2) == 0
    assert calls == [(("m",), {"detector": None, "size": 320, "device": None, "precision": None})]
    assert model.confs == [0.2, 0.2]
    assert "mask      100.0" in capsys.readouterr().out


def test_val_of_unsplit_data_is_what_train_holds_out(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(crispseg, "load", lambda *a, **k: WhiteFinder(), raising=False)
    assert run(photo_set(tmp_path), "--model", "m", "--json", "--split", "val") == 0
    assert json.loads(capsys.readouterr().out)["images"] == 1


def test_json_is_printed_alone_and_saved(tmp_path, capsys):
    results = write(tmp_path / "results.json", [square(score=0.9)])
    data = photo_set(tmp_path / "data")
    assert run(data, "--predictions", results, "--json", "--out", tmp_path / "out") == 0
    report = json.loads(capsys.readouterr().out)
    assert report["boundary"]["per_class"] == {"cat": pytest.approx(100 * 51 / 101)}
    assert report == json.loads((tmp_path / "out/scores.json").read_text())


def test_blur_adds_a_table_figures_and_a_plot(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(crispseg, "load", lambda *a, **k: WhiteFinder(), raising=False)
    data, out = photo_set(tmp_path / "data"), tmp_path / "out"
    assert run(data, "--blur", "--photos", 1, "--out", out) == 0
    saved = json.loads((out / "scores.json").read_text())
    assert (saved["images"], saved["mask"]["ap"]) == (1, 100)
    assert capsys.readouterr().out.endswith(f" {saved['blur']['mask']['kept']:.0f}%\n")
    assert "Under blur" in (out / "report.html").read_text("utf-8")
    assert "drop --predictions and --against" in run(data, "--blur", "--against", "default")
    assert "go with --blur" in run(data, "--seed", 1)


def test_a_baseline_file_gives_a_comparison_and_a_report(tmp_path, capsys):
    data, out = photo_set(tmp_path / "data"), tmp_path / "out"
    both = write(tmp_path / "both.json", [square(score=0.9), square(2, x=40, score=0.9)])
    write(tmp_path / "earlier/predictions.json", [square(score=0.9)])
    options = [data, "--predictions", both, "--against", tmp_path / "earlier", "--out", out]
    assert run(*options) == 0
    assert "mask      100.0    50.5       +49.5" in capsys.readouterr().out
    assert run(*options, "--json") == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed == json.loads((out / "comparison.json").read_text())
    assert printed["first"] == json.loads((out / "scores.json").read_text())
    assert "Images that gained most" in (out / "report.html").read_text("utf-8")


@pytest.mark.parametrize(("against", "source"), [("default", None), ("hf:a/b", "hf:a/b")])
def test_a_baseline_model_shares_only_the_device(tmp_path, monkeypatch, against, source):
    calls = []
    monkeypatch.setattr(
        crispseg, "load", lambda *a, **k: calls.append((a, k)) or WhiteFinder(), raising=False
    )
    data, results = photo_set(tmp_path / "data"), write(tmp_path / "results.json", [])
    assert run(data, "--size", 320, "--against", against, "--device", "cpu") == 0
    assert run(data, "--predictions", results, "--against", against, "--device", "cpu") == 0
    assert calls[1:] == [((source,), {"device": "cpu"})] * 2


@pytest.mark.parametrize("name", ["report.html", "scores.json"])
def test_a_users_file_stops_the_run_before_a_model_is_loaded(tmp_path, monkeypatch, name):
    monkeypatch.setattr(crispseg, "load", None, raising=False)
    mine = write(tmp_path / "out" / name, "mine")
    assert "was kept" in run(photo_set(tmp_path / "data"), "--out", mine.parent)
    assert mine.read_text() == '"mine"'


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "gone.json"),
        (["--model", "m"], "runs no model"),
        (["--conf", 5], "from 0 to 1"),
        (["--against", "typo.json"], "no file"),
    ],
)
def test_mistakes_give_one_line(tmp_path, options, message):
    status = run(photo_set(tmp_path), "--predictions", tmp_path / "gone.json", *options)
    assert message in status
    assert "\n" not in status
