import numpy as np
import pytest

from crispseg.datasets import read_dataset
from tests.datasets.builders import SIZE, count, photo, put


@pytest.mark.parametrize("named", [".", "gtFine", "gtFine/val"])
def test_instances_groups_and_stuff(tmp_path, named):
    ids = np.full(SIZE, 7, np.uint16)  # Road.
    ids[0], ids[1], ids[2], ids[3], ids[4] = 24, 24000, 26000, 26001, 29000
    ids[5], ids[-1] = 9, 1  # Parking and the ego vehicle.
    for split in ("train", "val"):
        stem = f"{split}/ulm/ulm_{len(split):06d}_000019"
        photo(tmp_path / f"leftImg8bit/{stem}_leftImg8bit.png")
        put(tmp_path / f"gtFine/{stem}_gtFine_instanceIds.png", ids)
        put(tmp_path / f"gtFine/{stem}_gtFine_labelIds.png", ids // 1000)
        put(tmp_path / f"gtFine/{stem}_gtFine_polygons.json", {"objects": []})
    dataset = read_dataset(tmp_path / named)
    [sample] = dataset.splits["val"]
    *objects, void = sample.objects
    assert void.is_void
    assert np.array_equal(void.mask(), np.isin(ids, (29000, 9, 1)))
    assert [(dataset.classes[o.label], o.crowd, o.box[1]) for o in objects] == [
        ("person", True, 0),
        ("person", False, 1),
        ("car", False, 2),
        ("car", False, 3),
    ]
    assert dataset.category_ids == (24, 25, 26, 27, 28, 31, 32, 33)
    assert count(dataset, "outside the eight") == len(dataset.samples)


def test_the_placeholder_annotations_of_the_test_split_are_unlabeled(tmp_path):
    photo(tmp_path / "leftImg8bit/test/ulm/ulm_0_1_leftImg8bit.png")
    put(tmp_path / "gtFine/test/ulm/ulm_0_1_gtFine_instanceIds.png", np.ones(SIZE, np.uint16))
    assert [sample.is_labeled for sample in read_dataset(tmp_path).samples] == [False]
