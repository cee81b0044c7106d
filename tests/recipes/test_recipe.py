import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from crispseg.structures import Mask
from recipes import scenes, train
from recipes.labels import Label, Source, read_shard, write_shard
from recipes.prompts import draw_prompts
from recipes.store import Store
from recipes.tiles import boundary, draw_tiles


@pytest.fixture
def data(tmp_path):
    """One black photo with a white, lopsided object, and its label in the cache."""
    mask = Mask.from_polygons([[60, 40, 250, 70, 140, 110, 120, 200]], (240, 320))
    (tmp_path / "images").mkdir()
    Image.fromarray(mask.to_array()).convert("RGB").save(tmp_path / "images/a.png")
    coco = {"images": [{"id": 1, "file_name": "a.png"}], "annotations": []}
    (tmp_path / "annotations.json").write_text(json.dumps(coco))
    write_shard(tmp_path / "labels/0.npz", [Label(0, Source.TEACHER_ON_DETECTION, 1, mask)])
    return tmp_path


@given(seed=st.integers(0, 999))
def test_shards_keep_every_pixel(seed, tmp_path_factory):
    rng = np.random.default_rng(seed)
    labels = [
        Label(n, Source(n % 4), n, Mask.from_crop(rng.random((3, n + 1)) < 0.7, 2, n, (9, 20)))
        for n in range(5)
    ]
    write_shard(path := tmp_path_factory.mktemp("shard") / "a.npz", labels)
    assert read_shard(path) == labels


def test_targets_lie_on_their_pixels_after_augmentation(data, monkeypatch):
    monkeypatch.setattr(scenes, "_recoloured", lambda pixels: pixels)
    monkeypatch.setattr(scenes, "_blurred", lambda pixels: pixels)
    torch.manual_seed(0)
    store = Store(data, data, "cpu")
    drawn = scenes.compose(store, store.weights, 12)
    asked = draw_prompts(store, store.weights, drawn, 1, noise=1)
    pixels, _, targets, _ = draw_tiles(store, drawn, asked, 12 * asked.targets - 6, 1)
    alone = ~drawn.present[:, 1:].any(1)  # Elsewhere other copies of the object are white too.
    assert 0 < alone.sum() < 12
    for colours, truth in ((asked.pixels, asked.targets[:, 0]), (pixels, targets)):
        white, inside = colours[..., 0] > 128, truth > 0.5
        assert (inside & ~white).sum() < 0.02 * inside.sum()
        assert (white & ~inside)[alone].sum() < 0.02 * inside[alone].sum()


def test_the_band_lies_on_both_sides_of_an_outline():
    square = torch.zeros(1, 1, 7, 7)
    square[..., 2:5, 2:5] = 1
    assert boundary(square, 1).sum() == 24


def test_training_saves_and_resumes(data, monkeypatch):
    monkeypatch.setattr(train, "held_out_iou", lambda *_: [0] * 4)
    monkeypatch.setattr(train, "OBJECTS_A_SCENE", 2)
    train.main(data, minutes=1e-6, batch=1, cache=data)
    first = torch.load(data / "detr.pt")
    train.main(data, minutes=first["seconds"] / 60 + 1e-6, batch=1, cache=data)
    second = torch.load(data / "detr.pt")
    assert (first["steps"], second["steps"]) == (1, 2)
    counter = "refiner.to_half.norm.num_batches_tracked"
    assert second["weights"][counter] > first["weights"][counter]
