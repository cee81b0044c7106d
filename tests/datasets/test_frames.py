import numpy as np
import pytest
from PIL import Image, ImageOps

from crispseg.datasets import read_dataset
from crispseg.errors import CrispsegError
from tests.datasets.builders import SIZE, TRIANGLE, coco, count, one_polygon, oracle, photo


def as_viewers_show(stored, orientation):
    image = Image.fromarray(stored)
    image.getexif()[0x0112] = orientation
    return np.asarray(ImageOps.exif_transpose(image))


@pytest.mark.parametrize("format", ["coco", "labelme", "voc", "png"])
@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_labels_on_unrotated_pixels_are_turned(tmp_path, format, orientation):
    one_polygon(format, tmp_path, TRIANGLE)
    photo(tmp_path / "images/a.jpg", SIZE, orientation)
    dataset = read_dataset(tmp_path)
    [sample] = dataset.samples
    mask = sample.objects[0].mask()
    assert sample.size == sample.pixels().shape[:2] == SIZE[::-1]
    assert np.array_equal(mask.to_array(), as_viewers_show(oracle(TRIANGLE), orientation))
    assert sample.objects[0].box == mask.box
    assert count(dataset, "turned upright") == 1


@pytest.mark.parametrize("format", ["coco", "labelme", "via", "yolo"])
@pytest.mark.parametrize("orientation", [3, 6])
def test_labels_on_the_upright_photo_stay(tmp_path, format, orientation):
    one_polygon(format, tmp_path, TRIANGLE)
    photo(tmp_path / "images/a.jpg", SIZE[::-1] if orientation == 6 else SIZE, orientation)
    dataset = read_dataset(tmp_path)
    assert np.array_equal(dataset.samples[0].objects[0].mask().to_array(), oracle(TRIANGLE))
    assert count(dataset, "cannot tell") == (orientation == 3)


@pytest.mark.parametrize("size", [(10, 15), SIZE[::-1]])
def test_a_photo_of_another_size_is_refused(tmp_path, size):
    coco(tmp_path, [])
    photo(tmp_path / "a.jpg", size)
    with pytest.raises(CrispsegError, match=r"labels\.json: a\.jpg: .*drawn on 30×20"):
        read_dataset(tmp_path).splits["all"][0]
