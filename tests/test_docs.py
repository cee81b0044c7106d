"""The manual's examples run on small datasets, and its options, links and tables are current."""

import csv
import json
import re
import shlex
import shutil
from contextlib import chdir
from functools import partial
from pathlib import Path

import pytest
from PIL import Image

import crispseg
from crispseg.cli import app
from crispseg.cli.train import train
from crispseg.datasets import Sample, open_writer
from crispseg.exporting import writing
from crispseg.media import read_image
from crispseg.training import launch
from crispseg.training.config import Config, gather_knobs, overruled
from tests import hyperparameter_tables
from tests.clips import write_clip
from tests.samples import COFFEE
from tests.stubs import command
from tests.training.scenes import TINY

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "recipes/README.md"])
TINY_NETWORK = TINY | {"arch": "condinst", "backbone": "test_resnet", "pretrained": False}

# For each page with Python examples: a line that they print, and the files that they write.
EXPECTED_RESULTS = {
    "README.md": (r"^\[\d+\]$", ["overlay.jpg"]),
    "api.md": (r"^mask +[1-9]", ["overlay.jpg"]),
    "datasets.md": (None, ["out/train/coffee.json", "out/val/cup.json", "out/predictions.json"]),
    "deployment.md": (r"^0 0\.0 ", ["overlay.mp4"]),
    "evaluation.md": (r"^mask +[1-9]", ["results/report.html"]),
    "export.md": (None, ["my-onnx/export.json", "my-onnx/graphs/*.onnx"]),
    "images.md": (r"^0 .*1 cup", ["objects.csv"]),
    "predict.md": (r"^\[.*'cup'", ["results/objects.csv", "results/overlays/coffee.jpg"]),
    "refine.md": (None, ["overlay.jpg"]),
    "training.md": (r"^mask +\d", ["my-model/model.safetensors", "my-model/report.html"]),
}

pytestmark = pytest.mark.xdist_group("exports")


def read_code_blocks(page, *languages):
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)
    return [text for language, text in blocks if language in languages]


def read_commands(page):
    """Return the arguments of each `crispseg` command, without any output redirection."""
    lines = "".join(read_code_blocks(page, "sh", "")).replace("\\\n", "").splitlines()
    commands = (
        shlex.split(line.partition(" > ")[0], comments=True)
        for line in lines
        if "crispseg " in line
    )
    return [words[words.index("crispseg") + 1 :] for words in commands if "crispseg" in words]


def parametrize_pages(condition):
    pages = [page for page in PAGES if condition(page)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def validate_command(arguments):
    """Raise for an unknown option. `train` parses any flag, and leaves validation to `Config`."""
    function, bound, _ = app.parse_args(arguments, exit_on_error=False, print_error=False)
    if function is train:
        options = bound.arguments
        settings = {
            name: options.get(name)
            for name in ("arch", "minutes", "epochs", "backbone", "preset", "seed")
        }
        # A configuration file is read only if it is the repository's, and not the reader's own.
        file = (
            ROOT / options["config"] if "recipes" in Path(options.get("config", "")).parts else None
        )
        Config.of(gather_knobs(file, settings | options.get("settings", {})))


def find_missing_files(patterns):
    return [pattern for pattern in patterns if not any(Path().glob(pattern))]


@pytest.fixture(scope="module")
def example_inputs(tmp_path_factory, model):
    """A directory with the inputs that the examples name, and the predictions for COFFEE."""
    instances = model.predict(COFFEE)
    with chdir(directory := tmp_path_factory.mktemp("docs")):
        for name in ("examples", "my-images"):
            shutil.copytree(ROOT / "examples", name)
        for name in ("street.jpg", "aerial.tif"):
            shutil.copy(COFFEE, name)
        write_clip(directory / "street.mp4", times=[0])
        for split in ("my-data/train", "my-boxes"):
            with open_writer("coco", split, instances.classes) as writer:
                Path(split).mkdir(parents=True, exist_ok=True)
                image_path = Path(shutil.copy(COFFEE, split))
                writer.add(Sample.from_instances(instances, image_path, "coffee"))
        # Evaluation excludes training images, so validation needs another one.
        Path("my-data/val").mkdir()
        Image.fromarray(read_image(COFFEE)[:, :400]).save(cropped := Path("my-data/val/cup.jpg"))
        val_sample = Sample.from_instances(model.predict(cropped), cropped, "cup")
        for split in ("my-data/val", "."):  # The second writes the examples' predictions.json.
            with open_writer("coco", split, instances.classes) as writer:
                writer.add(val_sample)
    return directory, instances


@pytest.fixture
def training_configs(monkeypatch, skip_compilation):
    """Record each run's documented configuration, and run it for one step.

    A tiny network replaces the defaults, but not a setting that the example gives.
    """
    configs = []
    skip_compilation()

    def run_one_step(data, settings, run=launch.run, **options):
        configs.append(Config.of(settings))
        return run(data, overruled(TINY_NETWORK | settings, {"steps": 1}), **options)

    monkeypatch.setattr(launch, "run", run_one_step)
    return configs


@pytest.fixture
def namespace(tmp_path, monkeypatch, model, example_inputs):
    """Enter a copy of the inputs, and return the variables that the examples assume."""
    directory, instances = example_inputs
    monkeypatch.chdir(shutil.copytree(directory, tmp_path, dirs_exist_ok=True))
    monkeypatch.setattr(crispseg, "load", partial(crispseg.load, device="cpu"), raising=False)
    return {
        "crispseg": crispseg,
        "model": model,
        "instances": instances,
        "image": read_image(COFFEE),
    }


@parametrize_pages(lambda page: read_code_blocks(page, "python"))
def test_python_examples_give_their_results(
    page, namespace, training_configs, tiny, exported, monkeypatch, capsys
):
    if page.name == "export.md":
        shutil.copytree(tiny("condinst"), "my-model")
        # The export tests convert the same model.
        copy_export = partial(shutil.copytree, exported("condinst", "onnx"), dirs_exist_ok=True)
        monkeypatch.setattr(writing, "write_export", lambda *arguments: copy_export(arguments[3]))
    for block in read_code_blocks(page, "python"):
        if "ultralytics" not in block:  # It is not a dependency.
            exec(block, namespace)
    expected_line, expected_files = EXPECTED_RESULTS[page.name]
    if expected_line:
        assert re.search(expected_line, capsys.readouterr().out, re.MULTILINE)
    assert find_missing_files(expected_files) == []
    expected_minutes = [5] if page.name == "training.md" else []
    assert [config.schedule.minutes for config in training_configs] == expected_minutes


def test_readme_commands_give_their_results(namespace, training_configs):
    assert [line for line in read_commands(ROOT / "README.md") if command(*line)] == []
    assert [(config.options.arch, config.schedule.minutes) for config in training_configs] == [
        ("crisp", 5)
    ]
    rows = Path("runs/predict/objects.csv").read_text("utf-8-sig").splitlines()[1:]
    assert [row[1] for row in csv.reader(rows)] == ["cup"]
    assert json.loads(Path("my-export/export.json").read_text())["format"] == "openvino"
    expected_files = [
        "runs/predict/cutouts/coffee/1_cup.png",
        "runs/predict-2/frames/street.jsonl",
        "runs/refine/coco/annotations/*.json",
        "my-model/model.safetensors",
    ]
    assert find_missing_files(expected_files) == []


@parametrize_pages(read_commands)
def test_commands_use_only_existing_options(page):
    for arguments in read_commands(page):
        validate_command(arguments)


@pytest.mark.parametrize(
    "options", ["--minuets 5", "--batch many", "--arch maskrcnn --judge false"]
)
def test_an_invalid_train_option_is_detected(options):
    with pytest.raises(crispseg.CrispsegError, match=r"minuets|batch|judge"):
        validate_command(["train", "my-data/", *options.split()])


def test_hyperparameter_tables_match_the_options():
    assert hyperparameter_tables.PAGE.read_text("utf-8") == hyperparameter_tables.generate_page()


def test_source_files_named_in_the_docs_exist():
    text = "".join(page.read_text("utf-8") for page in ROOT.glob("docs/*.md"))
    paths = set(re.findall(r"(?<![\w/])\w+/[\w/]+\.py\b", text))
    assert len(paths) > 20
    roots = (ROOT, ROOT / "src/crispseg")
    assert {path for path in paths if not any((root / path).exists() for root in roots)} == set()


@parametrize_pages(lambda page: "](" in page.read_text("utf-8"))
def test_links_resolve(page):
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text("utf-8")):
        path, _, anchor = target.partition("#")
        file = page.parent / path if path else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text("utf-8"), re.MULTILINE)
            slugs = {re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings}
            assert anchor in slugs, target
