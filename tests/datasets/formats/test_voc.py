import numpy as np
import pytest

from crispseg.datasets import read_dataset
from crispseg.errors import CrispsegError
from tests.datasets.builders import SIZE, masks_of, objects_of, photo, put, same, voc_box, voc_file

CAT, DOG = voc_box("cat", 3, 2, 6, 5), voc_box("dog", 21, 11, 30, 20)
IDS = np.zeros(SIZE, np.uint8)
IDS[:6, 1:7], IDS[1:5, 2:6], IDS[10:, 20:] = 255, 1, 2


def voc(folder, objects, ids=None, stem="a"):
    photo(folder / f"JPEGImages/{stem}.jpg")
    if ids is not None:
        put(folder / f"SegmentationObject/{stem}.png", ids)
        put(folder / f"SegmentationClass/{stem}.png", ids)
    return put(folder / f"Annotations/{stem}.xml", voc_file(objects))


def test_boxes_count_from_one_and_parts_are_not_objects(tmp_path):
    part = f"<part>{voc_box('head', 3, 2, 4, 3)}</part>"
    cat, dog = objects_of(voc(tmp_path, [part + CAT, DOG + "<difficult>1</difficult>"]))
    assert (cat.box, cat.has_mask, cat.crowd) == ((2, 1, 6, 5), False, False)
    assert (dog.box, dog.crowd) == ((20, 10, 30, 20), True)


def test_masks_follow_the_order_of_objects_and_void_is_ignored(tmp_path):
    voc(tmp_path, [CAT, DOG], IDS)
    assert same(masks_of(tmp_path), [IDS == 1, IDS == 2, IDS == 255])
    assert [(x.crowd, x.is_void) for x in objects_of(tmp_path)][1:] == [
        (False, False),
        (True, True),
    ]
    assert len(read_dataset(tmp_path).samples) == 1


@pytest.mark.parametrize(
    ("objects", "words"), [([DOG, CAT], "outside its box"), ([CAT], "up to 2")]
)
def test_masks_that_do_not_match_the_objects_are_refused(tmp_path, objects, words):
    with pytest.raises(CrispsegError, match=words):
        read_dataset(voc(tmp_path, objects, IDS))


def test_image_sets_give_the_splits(tmp_path):
    for stem in "abc":
        voc(tmp_path, [CAT], stem=stem)
    for name, stems in {"train": "b", "val": "a", "trainval": "a\nb"}.items():
        put(tmp_path / f"ImageSets/Segmentation/{name}.txt", stems)
    splits = {
        name: [s.stem for s in split] for name, split in read_dataset(tmp_path).splits.items()
    }
    assert splits == {"train": ["b"], "val": ["a"], "other": ["c"]}


def test_entities_neither_read_files_nor_run_away(tmp_path):
    secret = put(tmp_path / "secret", "hidden")
    laughs = "".join(f'<!ENTITY e{n} "{f"&e{n + 1};" * 10}">' for n in range(12))
    for entities in (f'<!ENTITY e0 SYSTEM "{secret.as_uri()}">', laughs + '<!ENTITY e12 "ha">'):
        file = voc(tmp_path, [voc_box("&e0;", 3, 2, 6, 5)])
        put(file, f"<!DOCTYPE annotation [{entities}]>{file.read_text()}")
        with pytest.raises(CrispsegError, match="not valid XML"):
            read_dataset(tmp_path)
