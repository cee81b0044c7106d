"""A damaged label file gives a dataset that works, or our own one-line error."""

import base64
import contextlib
import json
import os
import random
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile

from crispseg.datasets import WRITERS, check_dataset, read_dataset, write_dataset
from crispseg.errors import CrispsegError
from tests.datasets import builders as make

ROUNDS = int(os.environ.get("CRISPSEG_MUTATIONS", "120"))
VALUES = [
    *("null", "true", "0", "-1", "0.5", "7", "255", "1e9", "-1e308", "1e999", "NaN", "9" * 30),
    *(
        '""',
        '" "',
        '"7"',
        '"nan"',
        '"inf"',
        '"../x"',
        '"."',
        '"/"',
        '"a\\n\\u0000"',
        '"\\ud800"',
        f'"{"x" * 300}"',
    ),
    *(
        "[]",
        "[[]]",
        "[1]",
        "[[1, 2]]",
        "[null]",
        "{}",
        '{"a": 1}',
        '"mask"',
        '"circle"',
        '"rectangle"',
    ),
]


def rich_coco(folder):
    entries = [
        {"segmentation": [make.SQUARE, make.TRIANGLE], "bbox": [3, 3, 23, 14], "area": 120},
        {"segmentation": make.rle_of(make.oracle(make.SQUARE)), "score": 0.5, "bbox": [3, 3, 5, 5]},
        {"segmentation": {"size": make.SIZE, "counts": [25, 3, 572]}, "iscrowd": 1},
        {"bbox": [1, 2, 3, 4], "area": 12, "score": 1},
    ]
    return make.coco(folder, entries, neg_category_ids=[1], coco_url="x/y")


def rich_labelme(folder):
    image = make.put(folder / "a.png", np.ones(make.SIZE, np.uint8))
    data = base64.b64encode(image.read_bytes()).decode()
    shapes = [
        {"points": make.pairs(make.SQUARE), "group_id": 1},
        {"points": [[1, 1], [30, 20]], "shape_type": "mask", "mask": data, "group_id": 1},
        {"points": [[9, 9], [12, 9]], "shape_type": "circle", "score": 0.5},
        {"points": [[9, 9], [12, 19]], "shape_type": "rectangle", "flags": {"box_only": True}},
    ]
    return make.put(folder / "a.json", make.labelme_file(shapes, "a.png", imageData=data))


def rich_via(folder):
    oval = {"name": "ellipse", "cx": 9, "cy": 9, "rx": 4, "ry": 2, "theta": 1}
    regions = [make.via_region(make.SQUARE, name="cat"), {"shape_attributes": oval}]
    regions[1]["region_attributes"] = {"name": {"dog": True}}
    return make.put(make.one_polygon("via", folder), make.via_file(regions))


def via_csv(folder):
    make.photo(folder / "a.jpg")
    shape = json.dumps(make.via_region(make.SQUARE)["shape_attributes"]).replace('"', '""')
    header = "filename,region_shape_attributes,region_attributes"
    return make.put(folder / "via.csv", f'{header}\na.jpg,"{shape}","{{}}"\n')


def rich_voc(folder):
    file = make.one_polygon("voc", folder)
    box = f"<object>{make.voc_box('dog', 2, 3, 9, 9)}</object></annotation>"
    return make.put(file, file.read_text().replace("</annotation>", box))


def inner(format, name):
    return lambda folder: make.one_polygon(format, folder) and folder / name


def yolo_yaml(folder):
    config = "path: .\ntrain: images\nval: [images]\nnc: 1\nnames:\n  0: cat\n"
    return make.put(make.one_polygon("yolo", folder), config)


def write_cvat(folder):
    shapes = [
        make.cvat_polygon(make.SQUARE, attributes='group_id="1"'),
        make.cvat_mask(np.eye(3, dtype=bool), 4, 5).replace("<mask", '<mask group_id="1"'),
        '<box label="dog" xtl="1" ytl="2" xbr="9" ybr="8" rotation="30"/>',
        '<box label="dog" xtl="1" ytl="2" xbr="9" ybr="8"/>',
        '<ellipse label="dog" cx="9" cy="9" rx="4" ry="2" rotation="10"/>',
    ]
    return make.put(make.one_polygon("cvat", folder), make.cvat_file(shapes))


def write_label_studio(folder):
    box = {"x": 10, "y": 10, "rotation": 30, "labels": ["dog"]}
    results = [
        make.label_studio_polygon(make.SQUARE),
        make.label_studio_result(box | {"width": 20, "height": 30}, id="r"),
        make.label_studio_result(box | {"radiusX": 20, "radiusY": 30}),
        # An opaque image of 20×30 pixels.
        make.label_studio_result({"rle": [0, 0, 9, 96, 57, 27, 255, 132, 175, 255, 128]}),
    ]
    return make.put(make.one_polygon("label-studio", folder), [make.label_studio_task(results)])


def write_geojson(folder):
    cell = make.geojson_feature(make.TRIANGLE, objectType="cell")
    outer = [0, 0, 29, 0, 29, 19, 0, 19]
    features = [
        make.geojson_feature(outer, make.SQUARE),
        make.geojson_feature(outer, name=None, childObjects=[cell]),
        make.geojson_feature(make.SQUARE, name="Ignore*"),
    ]
    return make.put(make.one_polygon("geojson", folder), features)


def write_semantic_mask(folder):
    make.photo(folder / "a.jpg")
    make.put(folder / "a_mask.png", make.oracle(make.SQUARE) * np.uint8(2))
    return make.put(folder / "_classes.csv", "Value, Class\n0, background\n1, dog\n2, cat\n")


def write_cellpose(folder):
    make.photo(folder / "a.jpg", (2, 3))
    np.save(folder / "a_seg.npy", {"masks": np.eye(2, 3, dtype=np.uint16)})
    return folder / "a_seg.npy"


def write_mask_pages(folder):
    make.photo(folder / "a.jpg", (4, 5))
    tifffile.imwrite(folder / "a_masks.tif", np.ones((2, 4, 5), np.uint8), photometric="minisblack")
    return folder / "a_masks.tif"


def write_zip(folder):
    make.one_polygon("geojson", folder.with_name("unzipped"), size=(8, 8))
    return Path(shutil.make_archive(folder, "zip", folder.with_name("unzipped")))


SMALL_SAMPLES = {
    "cvat": write_cvat,
    "label-studio": write_label_studio,
    "geojson": write_geojson,
    "voc-masks": inner("voc-masks", "labelmap.txt"),
    "class-list": write_semantic_mask,
    "cellpose": write_cellpose,
    "mask-pages": write_mask_pages,
    "zip": write_zip,
}
"""These get a quarter of the rounds, to bound the suite's time."""
SAMPLES = SMALL_SAMPLES | {
    "coco": rich_coco,
    "labelme": rich_labelme,
    "labelme-plain": inner("labelme", "images/a.json"),
    "via": rich_via,
    "via-csv": via_csv,
    "voc": rich_voc,
    "yolo-yaml": yolo_yaml,
    "yolo-rows": inner("yolo", "labels/a.txt"),
    "png": inner("png", "masks/a.png"),
    "png-legend": inner("png", "masks/a.json"),
}


def mutate(data, rng):
    """Mostly swap one word, list or map for another value; sometimes damage the bytes."""
    if rng.random() < 0.8:
        pattern = rng.choice(
            [rb'"[^"]*"(?!:)|[-\w.]+(?![\w"])', rb"[-\d.]+", rb"\[[^][]*\]|\{[^{}]*\}"]
        )
        if matches := list(re.finditer(pattern, data)):
            match, value = rng.choice(matches), rng.choice(VALUES).encode()
            return (
                data[: match.start()]
                + (value if b'"' in data else value.strip(b'"'))
                + data[match.end() :]
            )
    at = rng.randrange(len(data) + 1)
    return data[:at] + rng.choice(
        [b"", rng.randbytes(1) + data[at + 1 :], data[at + rng.randrange(30) :]]
    )


@pytest.mark.parametrize("kind", SAMPLES)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_mutated_files(tmp_path, kind):
    file = SAMPLES[kind](tmp_path / "in")
    source = file if kind == "zip" else tmp_path / "in"
    round_count = ROUNDS // 4 if kind in SMALL_SAMPLES else ROUNDS
    clean, rng, outcomes = file.read_bytes(), random.Random(kind), set()
    for round in range(round_count):
        data = clean
        for _ in range(rng.choice([1, 1, 2]) if round else 0):
            data = mutate(data, rng)
        file.write_bytes(data)
        try:
            dataset = read_dataset(source)
            for sample in dataset.samples:
                assert all(found.mask().size == sample.size for found in sample.objects)
            outcomes.add("read")
        except CrispsegError as error:
            assert len(str(error).splitlines()) == 1
            outcomes.add("read error")
        else:
            # The first round is unmodified, so every writer must accept it.
            for name in [rng.choice(list(WRITERS))] if round else WRITERS:
                try:
                    write_dataset(dataset, name, tmp_path / f"{round}-{name}")
                except CrispsegError as error:
                    assert round and len(str(error).splitlines()) == 1
        with contextlib.suppress(CrispsegError):
            report = check_dataset(source)
            json.dumps(report.to_dict(), allow_nan=False)
            if ROUNDS > 120 or round % 4 == 0:  # Rendering its tables is slow.
                report.text().encode()
            if ROUNDS > 120 or round % 20 == 0:
                report.save(tmp_path / "report")
    assert outcomes == {"read", "read error"}
