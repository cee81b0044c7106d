import os

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

from crispseg.datasets import check_dataset, read_dataset, write_dataset
from crispseg.errors import CrispsegError
from tests.datasets.builders import SIZE, count, list_objects, masks_of, photo, put, same

IDS = np.zeros(SIZE, np.uint8)
IDS[2:6, 3:9], IDS[10:, 20:] = 1, 255
BOTH = [IDS == 1, IDS == 255]


@pytest.mark.parametrize(
    ("image", "labels"),
    [
        ("images/a.jpg", "masks/a.png"),
        ("PNGImages/a.png", "PedMasks/a_mask.png"),
        ("a.tif", "a_masks.tif"),
        ("images/train/a.png", "labels/train/a.png"),
        ("a_img.tif", "a_masks.tif"),
        ("a.tif", "a_cp_masks.png"),
        ("images/image_01.png", "masks/mask_01.png"),
        ("scene/image.jpg", "scene/mask.png"),
        ("images/a.jpg", "masks/a.jpg.png"),
    ],
)
def test_layouts(tmp_path, image, labels):
    photo(tmp_path / image)
    put(tmp_path / labels, IDS)
    assert [sample.path for sample in read_dataset(tmp_path).samples] == [tmp_path / image]
    assert same(masks_of(tmp_path), BOTH)


def test_a_palettes_indices_are_the_ids_even_where_colours_repeat(tmp_path):
    photo(tmp_path / "a.jpg")
    image = Image.fromarray(IDS)
    image.putpalette([200, 30, 30] * 256)
    image.save(tmp_path / "a_mask.png")
    assert same(masks_of(tmp_path), BOTH)


@pytest.mark.parametrize("channels", [(IDS, IDS, IDS), (IDS * 0, IDS, IDS * 0)])
def test_labels_saved_as_rgb(tmp_path, channels):
    photo(tmp_path / "a.jpg")
    put(tmp_path / "a_mask.png", np.dstack(channels))
    assert same(masks_of(tmp_path), BOTH)


def test_ids_above_255_survive(tmp_path):
    ids = (np.arange(600).reshape(SIZE) // 2 * 200 + 1).astype(np.uint16)
    photo(tmp_path / "a.jpg")
    put(tmp_path / "a_mask.png", ids)
    assert same(masks_of(tmp_path), [ids == value for value in range(1, 60_000, 200)])


def test_a_mask_without_a_photo_stops_the_read(tmp_path):
    photo(tmp_path / "images/a.jpg")
    for stem in "ab":
        put(tmp_path / f"masks/{stem}.png", IDS)
    with pytest.raises(CrispsegError, match=r"b\.png: its photo was not found"):
        read_dataset(tmp_path)


def test_a_list_of_one_class_names_every_object(tmp_path):
    photo(tmp_path / "a.jpg")
    put(tmp_path / "a_mask.png", IDS)
    put(tmp_path / "class_names.txt", "nucleus\n")
    assert read_dataset(tmp_path).classes == ("nucleus",)


CLASSES = np.zeros(SIZE, np.uint8)
CLASSES[1:3, 1:4], CLASSES[5:9, 1:4], CLASSES[5:9, 4:9] = 1, 1, 2
SEMANTIC_OBJECTS = [("leaf", 6), ("leaf", 12), ("stone", 20)]
# The first has two parts, and the second overlaps it.
STACK = np.zeros((5, *SIZE), np.uint8)
STACK[0, 1:4, 1:4] = STACK[0, 8:10, 1:4] = STACK[1, 2:6, 2:6] = 255
STACK[2, 12:, :5] = STACK[3, :4, 20:] = STACK[4, 9:, 25:] = 255


def write_mask(directory, values, name="masks/a.png"):
    photo(directory / "images/a.jpg", values.shape[:2])
    return put(directory / name, values)


@pytest.mark.parametrize(
    "foreground",
    [
        True,
        np.uint8(255),
        np.uint8(1),
        np.uint16(65535),
        np.uint8([200, 0, 0]),
        np.uint8([0, 0, 0, 255]),
    ],
)
def test_a_binary_mask_has_one_object_per_component(tmp_path, foreground):
    write_mask(tmp_path, np.multiply.outer(IDS > 0, foreground))
    assert same(masks_of(tmp_path), BOTH)
    assert count(read_dataset(tmp_path), "per connected component") == 1


def test_an_occluded_object_stays_whole_in_a_dataset_of_ids(tmp_path):
    write_mask(tmp_path, (IDS > 0).astype(np.uint8))
    photo(tmp_path / "images/b.jpg")
    put(tmp_path / "masks/b.png", CLASSES)
    assert [len(sample.objects) for sample in read_dataset(tmp_path).samples] == [1, 2]


@pytest.mark.parametrize("sigma", [0.5, 1, 3])
@pytest.mark.parametrize("encoding", ["gray", "red", "alpha", "16-bit", "float", "jpeg"])
def test_soft_edges_are_thresholded(tmp_path, sigma, encoding):
    sharp = np.zeros((80, 120), np.uint8)
    cv2.circle(sharp, (30, 40), 18, 255, -1)
    sharp[20:60, 70:100] = 255
    soft = cv2.GaussianBlur(sharp, (0, 0), sigma)
    values = {
        "red": np.dstack([soft, soft * 0, soft * 0]),
        "alpha": np.dstack([soft * 0 + 255] * 3 + [soft]),
        "16-bit": soft * np.uint16(257),
        "float": soft / np.float32(255),
    }.get(encoding, soft)
    suffix = {"float": "tif", "jpeg": "jpg"}.get(encoding, "png")
    write_mask(tmp_path, values, f"masks/a.{suffix}")
    masks = masks_of(tmp_path)
    assert len(masks) == 2
    assert np.count_nonzero((masks[0] | masks[1]) != (soft > 127)) <= 40 * (encoding == "jpeg")


def test_tiny_objects_are_not_soft_edges(tmp_path):
    ids = np.random.default_rng(0).permutation(256).astype(np.uint8).reshape(16, 16)
    write_mask(tmp_path, ids.repeat(2, 0).repeat(2, 1))
    assert len(masks_of(tmp_path)) == 255


def test_blended_colors_are_refused(tmp_path):
    colors = np.zeros((60, 90, 3), np.uint8)
    cv2.circle(colors, (25, 30), 18, (255, 0, 0), -1, cv2.LINE_AA)
    cv2.circle(colors, (65, 30), 18, (0, 255, 0), -1, cv2.LINE_AA)
    write_mask(tmp_path, colors)
    with pytest.raises(CrispsegError, match="without anti-aliasing"):
        read_dataset(tmp_path)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("classes.txt", "leaf\nstone\n"),
        ("masks/classes.txt", "Background\nleaf\nstone\n"),
        ("class_names.txt", "__ignore__\n_background_\nleaf\nstone\n"),
        ("labels.txt", "2 stone\n1 leaf\n"),
        ("labels.txt", "leaf: 1\nstone: 2\n"),
        ("labelmap.txt", "# label:color\nbackground:0,0,0::\nleaf:9,9,0::\nstone:0,9,9::\n"),
        ("_classes.csv", "Pixel Value, Class\n0, background\n1, leaf\n2, stone"),
        ("classes.csv", 'sep=;\nMy classes;;\n"name";"id";\n"leaf";1;\n;;\n"stone";2;\n'),
        ("classes.csv", "id,name,status\n1,leaf,checked\n2,stone,checked\n"),
        ("id2label.json", '{"0": "unlabeled", "1": "leaf", "2": "stone"}'),
        ("classes.json", '{"leaf": 1, "stone": 2}'),
    ],
)
def test_a_semantic_mask_has_one_object_per_component_of_each_class(tmp_path, name, text):
    values = CLASSES.copy()
    values[-1] = 255
    write_mask(tmp_path, values)
    put(tmp_path / name, text)
    assert list_objects(tmp_path) == [*SEMANTIC_OBJECTS, (None, 30)]


def test_semantic_colors(tmp_path):
    write_mask(tmp_path, np.uint8([[9, 9, 200], [0, 0, 0], [255, 255, 255]])[CLASSES])
    rows = "name,r,g,b\nstone,255,255,255\nleaf,0,0,0\nbackground,9,9,200\n"
    put(tmp_path / "class_dict.csv", rows)
    assert list_objects(tmp_path) == SEMANTIC_OBJECTS


@pytest.mark.parametrize(
    ("values", "text", "message"),
    [
        (CLASSES, "soil\nleaf\nstone\n", "whether 'soil' is value 0 or 1"),
        (CLASSES * 3, "leaf\nstone\n", "value 3 has no class in classes.txt"),
        (STACK[0], "leaf\nstone\n", "only 0 and 255"),
        (CLASSES, "1 leaf\n1 stone\n", "one index"),
        (CLASSES, "leaf\n" * 65_536, "limit of 65,535 lines"),
    ],
    ids=range(5),
)
def test_a_class_list_that_does_not_fit_is_refused(tmp_path, values, text, message):
    write_mask(tmp_path, values)
    put(tmp_path / "classes.txt", text)
    with pytest.raises(CrispsegError, match=message):
        read_dataset(tmp_path)


def test_one_directory_per_class(tmp_path):
    for value, name in enumerate(("leaf", "stone"), 1):
        write_mask(tmp_path, value == CLASSES, f"masks/{name}/a.png")
    assert list_objects(tmp_path) == SEMANTIC_OBJECTS
    assert len(read_dataset(tmp_path).samples) == 1


@pytest.mark.parametrize("page_count", [2, 3, 4, 5])
@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_one_mask_per_page(tmp_path, page_count, dtype):
    photo(tmp_path / "a.jpg")
    options = {"photometric": "rgb", "planarconfig": "separate"}
    is_planar = page_count in (3, 4) and dtype is not bool
    stack = STACK[:page_count].astype(dtype)
    tifffile.imwrite(tmp_path / "a_masks.tif", stack, **(options if is_planar else {}))
    assert same(masks_of(tmp_path), stack > 0)


def test_the_masks_of_a_volume_are_refused(tmp_path):
    for name in ("a.tif", "a_masks.tif"):
        tifffile.imwrite(tmp_path / name, STACK, imagej=True, metadata={"axes": "ZYX"})
    with pytest.raises(CrispsegError, match="3D masks"):
        read_dataset(tmp_path)


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{stem}/images/{stem}.png", "{stem}/masks/{index}.png"),
        ("scene{stem}/image.jpg", "scene{stem}/masks/object{index}.png"),
        ("images/{stem}.jpg", "masks/{stem}/{index}.png"),
        ("images/{stem}.jpg", "masks/{stem}_{index}.png"),
        ("{stem}.png", "{stem}_mask_{index}.png"),
    ],
)
def test_one_mask_per_file(tmp_path, image, mask):
    # The stems are also the names of masks, as in datasets that number both.
    for stem, pages in {"1": STACK[:3], "2": STACK[:1]}.items():
        photo(tmp_path / image.format(stem=stem))
        for index, page in enumerate(pages):
            put(tmp_path / mask.format(stem=stem, index=index), page)
    assert same(masks_of(tmp_path), STACK[[0, 1, 2, 0]] > 0)
    report = check_dataset(tmp_path)
    assert (len(report.dataset.samples), report.findings) == (2, [])


@pytest.mark.parametrize("other", ["masks/a_2.png", "labels/a.png"])
def test_two_masks_of_one_image_are_refused(tmp_path, other):
    write_mask(tmp_path, IDS)
    put(tmp_path / other, IDS)
    with pytest.raises(CrispsegError, match=r"both match a\.jpg"):
        read_dataset(tmp_path)


def test_cellpose_outputs_are_not_images(tmp_path):
    photo(tmp_path / "a.tif")
    put(tmp_path / "a_masks.tif", IDS)
    put(tmp_path / "a_cp_masks.png", CLASSES)
    photo(tmp_path / "a_cp_output.png")
    tifffile.imwrite(tmp_path / "a_flows.tif", STACK / 255)
    report = check_dataset(tmp_path)
    assert (len(report.dataset.samples), report.findings) == (1, [])
    assert same(masks_of(tmp_path), BOTH)


def test_a_cellpose_pickle_is_read_but_not_run(tmp_path):
    class MakesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    photo(tmp_path / "a.tif")
    entries = {"flows": [STACK / 255], "diameter": np.float64(3), "other": MakesDirectory()}
    np.save(tmp_path / "a_seg.npy", entries | {"masks": np.asfortranarray(IDS, np.uint16)})
    assert same(masks_of(tmp_path), BOTH)
    assert not (tmp_path / "ran").exists()


def test_void_survives_conversion(tmp_path):
    write_mask(tmp_path / "in", IDS)
    put(tmp_path / "in/classes.txt", "background\nleaf\n")
    write_dataset(read_dataset(tmp_path / "in"), "png", tmp_path / "out")
    assert list_objects(tmp_path / "out") == [("leaf", 24), (None, 100)]
