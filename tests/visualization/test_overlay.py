from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image
from scipy import ndimage

from crispseg.errors import CrispsegError
from crispseg.structures import Instances, Mask
from crispseg.visualization import overlay
from crispseg.visualization.label_placement import draw_labels
from crispseg.visualization.text import can_render_text, render_text


def objects(boxes, size=(480, 640), name="cat"):
    masks = [Mask.from_crop(np.ones((y1 - y0, x1 - x0)), y0, x0, size) for x0, y0, x1, y1 in boxes]
    black = np.zeros((*size, 3), np.uint8)
    return Instances(boxes, [0.9] * len(boxes), [0] * len(boxes), masks, [name], size, black)


@pytest.fixture
def no_labels(monkeypatch):
    monkeypatch.setattr(overlay, "draw_labels", lambda *_: None)


@given(arrays(bool, (8, 9)))
def test_paint_covers_the_mask_and_nothing_else(full):
    # The photo is too small for a tag.
    instances = replace(objects([(0, 0, 0, 0)], full.shape), masks=[Mask.from_array(full)])
    paint = np.asarray(instances.draw()).max(axis=2)
    assert np.array_equal(paint > 0, full)
    assert not instances.source.any()


def test_outline_is_solid_and_fill_translucent(no_labels):
    drawn = np.asarray(objects([(100, 100, 200, 200)]).draw())
    color = np.array(overlay.PALETTE[0])
    assert np.allclose(drawn[150, 100], color, atol=2)
    assert np.allclose(drawn[150, 199], color, atol=2)
    assert np.allclose(drawn[150, 150], color * overlay.FILL_OPACITY, atol=2)


def test_a_small_object_is_drawn_over_a_large_one(no_labels):
    drawn = np.asarray(objects([(150, 150, 160, 160), (100, 100, 300, 300)]).draw())
    assert np.allclose(drawn[155, 150], overlay.PALETTE[1], atol=2)


def test_neighbours_differ_in_colour_after_the_palette_wraps(no_labels):
    others = [(40 * index, 300, 40 * index + 30, 330) for index in range(len(overlay.PALETTE) - 1)]
    drawn = np.asarray(objects([(0, 0, 100, 100), *others, (100, 0, 120, 20)]).draw())
    assert np.abs(drawn[10, 99].astype(int) - drawn[10, 100]).max() > 50


def test_an_object_without_a_mask_gets_its_box(no_labels):
    instances = replace(objects([(0, 0, 0, 0)]), boxes=[[100, 100, 200, 200]])
    painted = np.asarray(instances.draw()).any(axis=2)
    assert painted[150, [99, 100, 150, 199, 200]].tolist() == [False, True, False, True, False]


@given(st.lists(st.tuples(st.integers(0, 195), st.integers(0, 95)), min_size=1, max_size=12))
def test_tags_are_whole_and_apart(corners):
    instances = replace(
        objects([(x, y, x + 5, y + 5) for x, y in corners], (100, 200)), scores=[1] * len(corners)
    )

    def tag_shapes(instances):
        canvas = Image.new("RGB", (200, 100))
        draw_labels(
            canvas, instances, list(instances.masks), [(255, 255, 255)] * len(instances), 12
        )
        blobs = ndimage.label(np.asarray(canvas).any(axis=2))[0]
        return {blobs[window].shape for window in ndimage.find_objects(blobs)}

    alone = replace(objects([(100, 50, 105, 55)], (100, 200)), scores=[1])
    assert len(tag_shapes(alone)) == len(tag_shapes(instances[0])) == 1
    assert tag_shapes(instances) <= tag_shapes(alone)


@pytest.mark.parametrize(
    ("count", "side", "tracked", "tags"),
    [(10, 8, False, 11), (20, 8, False, 2), (20, 60, False, 21), (20, 8, True, 21)],
)
def test_a_swarm_of_small_objects_is_named_once_and_a_rare_class_too(count, side, tracked, tags):
    corners = [(50 + 120 * (index % 7), 40 + 130 * (index // 7)) for index in range(count + 1)]
    instances = replace(
        objects([(x, y, x + side, y + side) for x, y in corners], (480, 900)),
        labels=[0] * count + [1],
        classes=["cell", "dust"],
        track_ids=np.arange(count + 1) if tracked else None,
    )
    canvas = Image.new("RGB", (900, 480))
    draw_labels(canvas, instances, list(instances.masks), [(255, 255, 255)] * len(instances), 12)
    assert ndimage.label(np.asarray(canvas).any(axis=2))[1] == tags


def test_tags_grow_with_the_photo():
    def tag_height(zoom):
        instances = objects(
            [(300 * zoom, 200 * zoom, 305 * zoom, 205 * zoom)], (480 * zoom, 640 * zoom)
        )
        return np.asarray(instances.draw())[: 200 * zoom].any(axis=(1, 2)).sum()

    assert tag_height(3) == pytest.approx(3 * tag_height(1), abs=2)


def test_letters_beyond_ascii_are_really_drawn():
    pictures = {render_text(letter, 20).tobytes() for letter in "éñжя?"}
    assert len(pictures) == 5
    assert can_render_text("Äpfel, яблоки")


@pytest.mark.parametrize("name", ["\U0010fff0", "\udcff", ""])
def test_a_name_that_no_font_has_becomes_the_class_number(name):
    box = [(300, 200, 320, 220)]
    assert objects(box, name=name).draw() == objects(box, name="class 0").draw()


@pytest.mark.parametrize("size", [(1, 1), (4000, 17), (17, 4000)])
def test_odd_photos_and_no_objects(size):
    assert objects([(0, 0, 1, 1)], size).draw().getpixel((0, 0)) != (0, 0, 0)
    assert objects([], size).draw() == Image.new("RGB", size[::-1])


def test_the_photo_is_read_again_from_its_path(tmp_path):
    Image.new("RGB", (64, 48), (9, 8, 7)).save(tmp_path / "a.png")
    instances = replace(objects([], (48, 64)), source=tmp_path / "a.png")
    assert instances.draw().getpixel((0, 0)) == (9, 8, 7)
    with pytest.raises(CrispsegError, match="same photo"):
        instances.draw(Image.new("RGB", (48, 64)))
    with pytest.raises(CrispsegError, match="pass it"):
        replace(instances, source=None).draw()


def test_cutouts_hold_the_object_and_nothing_of_its_surroundings():
    photo = np.random.default_rng(0).integers(1, 256, (8, 9, 3), np.uint8)
    crop = np.tri(3, dtype=bool)
    masks = [Mask.from_crop(crop, 2, 4, (8, 9)), Mask.from_array(np.zeros((8, 9)))]
    cutout, empty = replace(objects([(0, 0, 1, 1)] * 2, (8, 9)), masks=masks).cutouts(photo)
    expected = np.dstack((photo[2:5, 4:7], np.full((3, 3), 255))) * crop[..., None]
    assert np.array_equal(cutout, expected)
    assert np.asarray(empty).tolist() == [[[0, 0, 0, 0]]]


def test_tags_stay_small_among_the_small_objects_of_a_huge_photo():
    size = (5000, 6000)
    mask = Mask.from_crop(np.ones((60, 60)), 2000, 2000, size)
    instances = Instances([mask.box], [1], [0], [mask], ("cell",), size)
    _, top, _, bottom = instances.draw(np.zeros((*size, 3), np.uint8)).getbbox()
    assert 60 + 64 < bottom - top < 60 + 2 * 64
