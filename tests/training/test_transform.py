import re

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from crispseg import CrispsegError, train_transform
from crispseg.media import read_image
from crispseg.media.kernels import blurred, gaussian
from crispseg.media.sharpness import blur_level, edge_shifts
from crispseg.models.transformation import Transformation
from crispseg.training import styling
from crispseg.training.blurring import TRANSFORM_FILE, Blurs, transformed
from crispseg.training.config import Config
from crispseg.training.launch import run
from crispseg.training.run_folder import read_checkpoint
from tests.samples import COFFEE
from tests.stubs import command
from tests.training.scenes import TINY

PHOTO = read_image(COFFEE)


@pytest.fixture(autouse=True)
def short_fit(monkeypatch):
    monkeypatch.setattr(styling, "STEPS", 2)
    monkeypatch.setattr(styling, "STYLE_BATCHES", 2)


def test_the_measures_see_blur_and_shifts():
    levels = [blur_level(x) for x in (PHOTO, *(blurred(PHOTO, gaussian(s)) for s in (1, 3)))]
    assert levels == sorted(levels) and levels[2] > levels[0] + 0.3
    assert np.median(edge_shifts(PHOTO, np.roll(PHOTO, 1, 1))) == pytest.approx(1, abs=0.1)
    assert np.median(edge_shifts(PHOTO, blurred(PHOTO, gaussian(2)))) < 0.2


@pytest.mark.parametrize(
    ("size", "interior"), [((1, 1), np.s_[:]), ((37, 90), np.s_[12:-12, 12:-12])]
)
def test_any_weights_preserve_a_linear_ramp(size, interior):
    torch.manual_seed(0)
    network = Transformation().eval().requires_grad_(False)
    network.free.normal_(0, 4)
    network.shapes.normal_()
    ramp = (4 + 2 * np.indices(size).sum(0)).astype(np.uint8)[..., None].repeat(3, 2)
    output = transformed(network, ramp)
    assert output.shape == ramp.shape and ramp[interior].size
    assert np.array_equal(output[interior], ramp[interior])
    assert blur_level(transformed(network, PHOTO)) > blur_level(PHOTO) + 0.1


def test_the_command_learns_its_styles_blur_and_training_uses_it(
    tmp_path, monkeypatch, capsys, two_photos
):
    monkeypatch.setattr(styling, "STEPS", 30)
    monkeypatch.setattr(styling, "STYLE_BATCHES", 8)
    for name, pixels in (("sharp", PHOTO), ("soft", blurred(PHOTO, gaussian(3)))):
        (tmp_path / name).mkdir()
        Image.fromarray(pixels).save(tmp_path / name / "a.png")
    line = (
        "transform",
        tmp_path / "sharp",
        "--style",
        tmp_path / "soft",
        "--out",
        tmp_path / "net",
    )
    assert command(*line) == 0
    photos, style, output, shift = map(float, re.findall(r"\d\.\d\d", capsys.readouterr().out)[:4])
    assert abs(output - style) < 0.2 * (style - photos) and shift < 0.3
    assert [path.name for path in (tmp_path / "net").glob("[!.]*")] == [TRANSFORM_FILE]
    assert "not an empty folder" in command(*line)

    knobs = TINY | {"arch": "condinst", "steps": 1, "style": str(tmp_path / "net")}
    checkpoint = read_checkpoint(run(two_photos, knobs, out=tmp_path / "run", device="cpu").folder)
    stored = load_file(tmp_path / "net" / TRANSFORM_FILE)
    assert checkpoint["knobs"]["transform"] == 0.3
    assert torch.equal(checkpoint["transform"]["sizes"], stored["sizes"])


def test_examples_are_written_on_request_and_only_outside_the_network_directory(tmp_path):
    (images := tmp_path / "images").mkdir()
    Image.fromarray(PHOTO).save(images / "a.png")
    train_transform(images, out=tmp_path / "net", examples=tmp_path / "preview")
    path = tmp_path / "preview/examples.jpg"
    assert list(tmp_path.rglob("*.jpg")) == [path]
    assert read_image(path).std() > 10
    with pytest.raises(CrispsegError, match="shares no image"):
        train_transform(images, out=tmp_path / "other", examples=tmp_path / "other/preview")
    path.write_text("the user's file")
    with pytest.raises(CrispsegError, match="was kept"):
        train_transform(images, out=tmp_path / "other", examples=path.parent)


def test_a_folder_that_cannot_be_written_is_refused_before_training(tmp_path, monkeypatch):
    monkeypatch.setattr("crispseg.training.transforming.fit_transformation", None)
    Image.fromarray(PHOTO).save(tmp_path / "a.png")
    assert "cannot write" in command("transform", tmp_path, "--out", tmp_path / "a.png/net")


def test_each_photo_gets_at_most_one_blur():
    random, photo = np.random.default_rng(0), PHOTO[100:140, 200:240]
    blurs = Blurs(0.2, 0.3, network=torch.zeros_like)
    made = [blurs(photo, random, 7) for _ in range(400)]
    assert np.mean([not x.any() for x in made]) == pytest.approx(0.3, abs=0.06)
    assert np.mean([x is photo for x in made]) == pytest.approx(0.5, abs=0.06)


def test_only_the_papers_architecture_has_the_network_by_default():
    for preset in ("small", "paper"):
        assert Config.of({"arch": "maskrcnn-crf", "preset": preset}).schedule.transform == 0.3
        assert Config.of({"arch": "maskrcnn", "preset": preset}).schedule.transform == 0


def test_mistakes_are_named(tmp_path, two_photos):
    assert "no photos in" in command("transform", tmp_path / "nothing")
    with pytest.raises(CrispsegError, match="over 1"):
        Config.of({"blur": 0.6, "transform": 0.6})
    with pytest.raises(CrispsegError, match="does not exist"):
        run(two_photos, {"style": str(tmp_path / "nothing")}, out=tmp_path / "run")
