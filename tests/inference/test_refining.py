import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from crispseg import CrispsegError, Instances, Mask, Model
from crispseg.inference import load_refiner, refining
from crispseg.inference.pyramid import Pyramid
from crispseg.inference.runtimes import Runtime
from crispseg.inference.runtimes.graph import Graph
from crispseg.inference.views import View, Viewer
from tests.samples import COFFEE
from tests.stubs import blob_model

SIZE = (300, 400)


@pytest.fixture(scope="module")
def refiner():
    return load_refiner(device="cpu")


def star(size=SIZE, radius=110, centre=(170, 140)):
    angles = np.linspace(0, 2 * np.pi, 400, endpoint=False)
    radii = radius * (0.85 + 0.15 * np.sin(7 * angles))
    return Mask.from_polygons(
        [np.c_[radii * np.cos(angles), radii * np.sin(angles)] + centre], size
    )


def photo_of(*masks):
    pixels = np.empty((*masks[0].size, 3), np.uint8)
    pixels[:] = (70, 120, 90)
    for mask in masks:
        pixels[mask.window][mask.crop] = (200, 80, 60)
    return pixels + np.random.default_rng(0).integers(0, 12, pixels.shape, np.uint8)


def stepped(mask, side=12):
    cells = cv2.resize(mask.crop.astype(np.float32), (side, side), interpolation=cv2.INTER_AREA)
    crop = cv2.resize(cells, mask.crop.shape[::-1], interpolation=cv2.INTER_NEAREST_EXACT) > 0.5
    return Mask.from_crop(crop, mask.top, mask.left, mask.size)


def test_a_box_or_a_rough_mask_becomes_the_object_and_a_right_mask_stays(refiner):
    truth, photo = star(), photo_of(star())
    holed = truth.to_array()
    holed[130:140, 160:172] = False
    masks = [np.zeros(SIZE), stepped(truth), holed, truth]
    found = refiner.refine(photo, boxes=[truth.box] * 4, masks=masks)
    assert stepped(truth).iou(truth) < 0.92
    assert all(mask.iou(truth) > 0.97 for mask in found.masks)
    assert found.masks[2].to_array()[130:140, 160:172].all()
    assert found.masks[3] is truth
    assert found.draw().size == SIZE[::-1]


def test_small_objects_in_a_large_photo_are_seen_close_up(refiner):
    size, centres = (2400, 3200), [(40, 50), (1601, 1190), (3150, 2360)]
    truths = [star(size, 35, centre) for centre in centres]
    found = refiner.refine(photo_of(*truths), boxes=[truth.box for truth in truths])
    assert all(mask.iou(truth) > 0.93 for mask, truth in zip(found.masks, truths, strict=True))


class Maps(Graph):
    def __call__(self, pixels):
        height, width = pixels.shape[1:3]
        return [np.zeros((1, 1, height // n, width // n), np.float32) for n in (4, 8, 16)]


class Whiteness(Graph):
    """A head that answers with its window's pixels."""

    batch = 4

    def __call__(self, fine, middle, deep, pixels, *rest):
        return [pixels[..., 0] / np.float32(32) - 4, np.ones(len(pixels), np.float32)]


@given(st.integers(200, 2000), st.floats(0, 1), st.floats(0, 1), st.integers(12, 50))
def test_mirrored_and_close_up_views_land_on_the_object(side, x, y, length):
    left, top = round(x * (side - length)), round(y * (200 - length))
    truth = Mask.from_crop(np.tri(length), top, left, (200, side))
    pixels = np.zeros((*truth.size, 3), np.uint8)
    pixels[truth.window][truth.crop] = 255
    views = [View(64, mirrored=True), View(96)]
    (patch,) = Viewer(Maps(), Whiteness())(Pyramid(pixels), np.float32([truth.box]), views, 0)
    assert patch.to_mask(truth.size).iou(truth) > 0.85


@given(st.lists(st.floats(0, 20), min_size=4, max_size=4), st.integers(0, 9))
def test_a_mask_from_a_box_is_inside_it_and_never_empty(edges, seed):
    (left, right), (top, bottom) = sorted(edges[:2]), sorted(edges[2:])
    mask = Mask.from_crop(np.random.default_rng(seed).random((9, 9)) < 0.5, seed, 5, (20, 20))
    kept = refining._within(mask, np.float32([left, top, right, bottom]))
    assert kept.area
    assert kept == Mask.from_array(kept.to_array())
    assert (np.subtract(kept.box, (left, top, right, bottom)) * (-1, -1, 1, 1) <= 1.5).all()


def test_any_model_refines_and_keeps_the_other_columns():
    pipeline = SimpleNamespace(classes=("cell",), conf=0.5, size=64, category_ids=(7,))
    model, truth = Model(pipeline, Runtime.choose("cpu", None)), star()
    objects = Instances([[1, 2, 300, 280]], [0.25], [1], [stepped(truth)], ("a", "b"), SIZE)
    found = model.refine(photo_of(truth), objects)
    assert (found.names, found.scores, found.boxes.tolist()) == ("b", 0.25, [[1, 2, 300, 280]])
    assert found.masks[0].iou(truth) > 0.97


def test_masks_come_in_many_types(refiner):
    photo, rough = photo_of(star()), stepped(star())
    array = rough.to_array()
    expected = refiner.refine(photo, masks=rough)
    assert expected.boxes.tolist() == [list(expected.masks[0].box)]
    chances = torch.tensor(0.1 + 0.8 * array, requires_grad=True)[None, None]
    for masks in (array, 255 * array.astype(np.uint8)[None], [rough.to_rle()], chances):
        assert refiner.refine(photo, masks=masks).masks == expected.masks


@pytest.mark.parametrize("size", [(1, 1), (17, 4000), (333, 2)])
def test_odd_photos_and_boxes(refiner, size):
    boxes = [[-5, -5, 9000, 9000], [0, 0, 1, 1], [0, 0, 0, 0], [5000, 0, 5010, 9]]
    found = refiner.refine(np.zeros((*size, 3), np.uint8), boxes=boxes)
    assert (found.areas > 0).tolist() == [True, True, False, False]
    again = refiner.refine(np.zeros((*size, 3), np.uint8), masks=found.masks)
    assert (again.areas > 0).tolist() == [True, True, False, False]


def test_no_objects(refiner):
    for nothing in ({"boxes": []}, {"masks": []}, {"masks": np.zeros((0, 9, 9))}):
        assert not refiner.refine(COFFEE, **nothing)


def test_threads_and_batches_do_not_change_the_masks(refiner, monkeypatch):
    photo, masks = photo_of(star()), [stepped(star(), side) for side in (8, 12, 16)]
    together = refiner.refine(photo, masks=masks).masks
    monkeypatch.setattr(refining, "AT_ONCE", 2)
    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(lambda _: refiner.refine(photo, masks=masks).masks == together, "ab"))


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ({}, "pass either"),
        ({"objects": [[1, 2, 3, 4]]}, "name it as boxes="),
        ({"objects": Instances([], [], [], [], [], (5, 5))}, "the same photo"),
        ({"boxes": [[1, 2, 3]]}, "N rows of left"),
        ({"boxes": [[1, 2, 3, 4], [1]]}, "rows of one length"),
        ({"boxes": "a box"}, "must be numbers"),
        ({"boxes": [[1, 2, np.nan, 4]]}, "not finite"),
        ({"boxes": [[50, 50, 20, 20]]}, "not a width"),
        ({"boxes": [[0.1, 0.1, 0.5, 0.9]]}, "in pixels"),
        ({"masks": np.ones((1, 160, 160))}, "retina_masks"),
        ({"masks": 3}, "a list or an array"),
        ({"masks": [None]}, "must be numbers"),
        ({"masks": [star()], "boxes": np.ones((2, 4))}, "a box for each"),
    ],
)
def test_bad_input_says_what_to_do(refiner, arguments, advice):
    with pytest.raises(CrispsegError, match=advice):
        refiner.refine(np.zeros((*SIZE, 3), np.uint8), **arguments)


def test_once_compiled_it_needs_no_pytorch_and_no_detector(refiner):
    refiner.refine(COFFEE, boxes=[[9, 9, 90, 90]])
    code = (
        "import sys; from crispseg.inference import load_refiner; "
        f"load_refiner(device='cpu').refine({str(COFFEE)!r}, boxes=[[9, 9, 90, 90]]); "
        "assert not {'torch', 'transformers', 'supervision'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_convcrf_is_a_small_last_step(refiner):
    plain, smoothed = (
        refiner.refine(COFFEE, boxes=[[172, 18, 410, 300]], crf=crf).masks[0]
        for crf in (False, True)
    )
    assert 0.97 < plain.iou(smoothed) < 1


@pytest.mark.parametrize("orientation", [3, 6])
def test_prompts_on_a_pil_image_share_its_frame(refiner, tmp_path, orientation):
    expected = star((90, 140), 30, (40, 35))
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    Image.fromarray(photo_of(expected)).save(tmp_path / "a.png", exif=exif)
    image = Image.open(tmp_path / "a.png").convert("RGB")
    refined = refiner.refine(image, boxes=[expected.box])
    assert refined.size == (90, 140) and refined.masks[0].iou(expected) > 0.85
    upright = blob_model().predict(image, classes="red")
    assert upright.masks[0].box != expected.box
    for instances in refined, upright:
        assert np.array_equal(refiner.refine(image, instances).source, instances.source)
        assert instances.draw(image) == instances.draw()
