import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from msgspec.structs import replace

from crispseg.datasets import Annotation, label_images, read_dataset, shapes
from crispseg.datasets.outlines import join, trace
from crispseg.datasets.regions import encode_values
from crispseg.errors import CrispsegError
from crispseg.structures import Mask
from tests.datasets.builders import SIZE, SQUARE, coco, coco_file, one_polygon, oracle, put, rle_of


def random_object(random):
    """Rings that may cross themselves, overlap or leave the photo, with a careless box and area."""
    rings = []
    for _ in range(random.choice([1, 1, 1, 2])):
        count = random.integers(3, 12)
        angles = np.sort(random.uniform(0, 2 * np.pi * random.choice([1, 1, 1, 2]), count))
        reach = np.exp(random.uniform(-1, 4, 2)) * random.uniform(0.6, 1, (count, 1))
        rings.append(random.uniform(0, 200, 2) + reach * np.c_[np.cos(angles), np.sin(angles)])
    points = np.concatenate(rings)
    box = np.r_[points.min(0), points.max(0)] + random.normal(0, random.choice([0, 0, 4]), 4)
    area = sum(abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2 for x, y in map(np.transpose, rings))
    packed = shapes.pack_rings([ring.ravel().tolist() for ring in rings])
    return Annotation(0, (200, 200), packed, tuple(box), area * random.choice([1, 1, 1.1, 2]))


def test_the_batch_test_passes_only_what_the_exact_one_leaves_alone():
    random = np.random.default_rng(0)
    objects = [random_object(random) for _ in range(3000)]
    sound = shapes.plainly_sound(objects)
    assert 200 < sound.sum() < 2000
    for found in np.array(objects)[sound]:
        settled, repairs = replace(found), []
        assert shapes.settle(settled, repairs.append)
        assert (settled, repairs) == (found, [])


def test_shapes_that_cover_no_pixel_are_skipped_and_counted(tmp_path):
    rings = [[1, 1, 9, 9, 5, 5], [40, 1, 50, 1, 50, 9], [3.6, 1, 4.2, 1, 4.2, 9, 3.6, 9], SQUARE]
    entries = [{"segmentation": [ring]} for ring in rings] + [{"bbox": [4, 4, 0, 3]}]
    dataset = read_dataset(coco(tmp_path, entries))
    assert [found.id for found in dataset.samples[0].objects] == [4]
    assert [finding.where[-1] for finding in dataset.findings] == ["1", "2", "3", "5"]


@given(arrays(bool, st.tuples(st.integers(1, 14), st.integers(1, 14)), fill=st.nothing()))
def test_outlines_are_exact_with_holes_and_parts(pixels):
    rings = trace(Mask.from_array(pixels))
    assert bool(rings) == pixels.any()
    if rings:
        assert np.array_equal(oracle(*(r.ravel() for r in rings), size=pixels.shape), pixels)
        assert np.array_equal(oracle(join(rings).ravel(), size=pixels.shape), pixels)


@given(ids=arrays(np.uint16, (7, 9), elements=st.sampled_from([0, 1, 2, 300, 65535])))
def test_label_images_equal_one_comparison_an_id(tmp_path_factory, ids):
    file = put(tmp_path_factory.getbasetemp() / "ids.png", ids)
    plain = {value: rle_of(ids == value)["counts"] for value in np.unique(ids) if value}
    assert encode_values(label_images.read_label_image(file).values) == plain


@pytest.mark.parametrize(
    ("top", "words"),
    [
        (lambda: coco_file([], size=(20_000, 20_000)), "300 megapixels"),
        (lambda: coco_file([], size=(-5, 20)), "300 megapixels"),
        (lambda: coco_file([{"segmentation": [[1] * 2_000_002]}]), "1,000,000 vertices"),
        (lambda: coco_file([{"segmentation": [[0, 0, 1e9, 0, 0, 1e9]]}]), "10,000,000"),
        (
            lambda: coco_file([{"segmentation": {"size": SIZE, "counts": "0" * 20_000_001}}]),
            "20,000,000",
        ),
        (lambda: '{"images": ' + "[" * 5_000_000, "nested too deeply"),
    ],
)
def test_limits(tmp_path, top, words):
    with pytest.raises(CrispsegError, match=words):
        read_dataset(put(tmp_path / "x.json", top()))


def test_deep_yaml_is_refused(tmp_path):
    with pytest.raises(CrispsegError, match="nested too deeply"):
        read_dataset(put(one_polygon("yolo", tmp_path), "names: " + "[" * 200))


def test_a_photo_given_as_a_label_image_is_refused(tmp_path):
    ids = np.arange(300 * 300, dtype=np.int32).reshape(300, 300)
    with pytest.raises(CrispsegError, match="65,535 objects"):
        encode_values(label_images.read_label_image(put(tmp_path / "ids.tif", ids)).values)
