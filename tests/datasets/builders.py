"""Tiny datasets in each format, written without the package's own writers."""

import json
import zlib
from itertools import batched, groupby
from pathlib import Path

import numpy as np
from PIL import Image
from pycocotools import mask as coco_mask

from crispseg.datasets import read_dataset

SIZE = (20, 30)
SQUARE = [2.6, 2.6, 7.6, 2.6, 7.6, 7.6, 2.6, 7.6]
TRIANGLE = [12, 3, 26, 5, 15, 17]


def photo(path, size=SIZE, orientation=1):
    """Noise that depends on the last two parts of the path, stored at `size`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(zlib.crc32("/".join(path.parts[-2:]).encode()))
    exif = Image.Exif()
    exif[0x0112] = orientation
    image = Image.fromarray(random.integers(256, size=(*size, 3), dtype=np.uint8))
    image.save(path, **({"exif": exif} if orientation > 1 else {}))
    return path


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, np.ndarray):
        Image.fromarray(content).save(path)
    else:
        text = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
        path.write_bytes(text.encode())
    return path


def oracle(*rings, size=SIZE):
    """What pycocotools makes of the rings."""
    rles = coco_mask.frPyObjects([[float(v) for v in ring] for ring in rings], *size)
    return coco_mask.decode(coco_mask.merge(rles)).astype(bool)


def rle_of(pixels):
    rle = coco_mask.encode(np.asfortranarray(pixels, np.uint8))
    return {"size": rle["size"], "counts": rle["counts"].decode()}


def pairs(ring):
    return np.reshape(ring, (-1, 2)).tolist()


def coco_file(objects, name="a.jpg", size=SIZE, classes=None, **image):
    return {
        "images": [{"id": 1, "file_name": name, "height": size[0], "width": size[1]} | image],
        "categories": [{"id": id, "name": n} for id, n in (classes or {1: "cat"}).items()],
        "annotations": [
            {"id": id, "image_id": image.get("id", 1), "category_id": 1} | entry
            for id, entry in enumerate(objects, 1)
        ],
    }


def coco(folder, objects, size=SIZE, **options):
    photo(folder / "a.jpg", size)
    return put(folder / "labels.json", coco_file(objects, size=size, **options))


def labelme_file(shapes, name="a.jpg", size=SIZE, **fields):
    shapes = [{"label": "cat", "shape_type": "polygon", "group_id": None} | s for s in shapes]
    top = {"imagePath": name, "imageData": None, "imageHeight": size[0], "imageWidth": size[1]}
    return {"shapes": shapes} | top | fields


def via_region(ring, **attributes):
    shape = {"name": "polygon", "all_points_x": ring[::2], "all_points_y": ring[1::2]}
    return {"shape_attributes": shape, "region_attributes": attributes}


def via_file(regions, name="a.jpg"):
    return {f"{name}123": {"filename": name, "size": 123, "regions": regions}}


def yolo_row(ring, label=0, size=SIZE):
    return " ".join(map(str, [label, *(np.reshape(ring, (-1, 2)) / size[::-1]).ravel()]))


def voc_file(objects, size=SIZE):
    body = "".join(f"\n<object>{entry}</object>" for entry in objects)
    sides = f"<size><width>{size[1]}</width><height>{size[0]}</height></size>"
    return f"<annotation><filename>a.jpg</filename>{sides}{body}\n</annotation>"


def voc_box(name, *edges):
    tags = zip(("xmin", "ymin", "xmax", "ymax"), edges, strict=True)
    return f"<name>{name}</name><bndbox>{''.join(f'<{t}>{v}</{t}>' for t, v in tags)}</bndbox>"


def cvat_file(shapes, name="a.jpg", size=SIZE):
    image = f'<image id="0" name="{name}" width="{size[1]}" height="{size[0]}">'
    return "\n".join(["<annotations>", image, *shapes, "</image>", "</annotations>"])


def cvat_polygon(ring, name="cat", attributes=""):
    points = ";".join(f"{x},{y}" for x, y in pairs(ring))
    return f'<polygon label="{name}" points="{points}" {attributes}/>'


def cvat_mask(crop, left, top):
    lengths = [len(list(run)) for _, run in groupby([False, *crop.ravel()])]
    lengths[0] -= 1
    box = f'left="{left}" top="{top}" width="{crop.shape[1]}" height="{crop.shape[0]}"'
    return f'<mask label="cat" rle="{", ".join(map(str, lengths))}" {box}/>'


def label_studio_result(value, size=SIZE, **fields):
    return {"original_height": size[0], "original_width": size[1], "value": value} | fields


def label_studio_polygon(ring, name="cat", size=SIZE):
    points = (np.reshape(ring, (-1, 2)) * 100 / size[::-1]).tolist()
    return label_studio_result({"points": points, "polygonlabels": [name]}, size)


def label_studio_brush(alpha, use_literals=False):
    """Encode red strokes with that alpha, in repeat chunks or in literal chunks of up to 7."""
    values = np.dstack([alpha * 0 + 255, alpha * 0, alpha * 0, alpha]).ravel().tolist()
    bits = f"{len(values):032b}{7:05b}" + "".join(f"{width - 1:04b}" for width in (3, 4, 8, 16))
    if use_literals:
        for chunk in batched(values, 7, strict=False):
            bits += f"000{len(chunk) - 1:03b}" + "".join(f"{value:08b}" for value in chunk)
    else:
        bits += "".join(f"111{len(list(run)) - 1:016b}{x:08b}" for x, run in groupby(values))
    rle = np.packbits([int(bit) for bit in bits]).tolist()
    return label_studio_result({"format": "rle", "rle": rle, "brushlabels": ["cat"]}, alpha.shape)


def label_studio_task(results, image="/data/upload/1/a.jpg"):
    return {"data": {"image": image}, "annotations": [{"result": results}]}


def geojson_feature(*rings, name="cat", **properties):
    geometry = {"type": "Polygon", "coordinates": [pairs([*x, *x[:2]]) for x in rings]}
    properties |= {"classification": {"name": name}} if name else {}
    return {"type": "Feature", "geometry": geometry, "properties": properties}


def one_polygon(format: str, folder: Path, ring=SQUARE, name="cat", size=SIZE) -> Path:
    """Write one photo with one object, and return the file that holds the object's class."""
    photo(folder / "images" / "a.jpg", size)
    if format == "coco":
        top = coco_file([{"segmentation": [ring]}], size=size, classes={1: name})
        return put(folder / "labels.json", top)
    if format == "labelme":
        top = labelme_file([{"label": name, "points": pairs(ring)}], size=size)
        return put(folder / "images" / "a.json", top)
    if format == "via":
        return put(folder / "via.json", via_file([via_region(ring, name=name)]))
    if format == "voc":
        points = "".join(
            f"<{'xy'[n % 2]}{n // 2 + 1}>{v}</{'xy'[n % 2]}{n // 2 + 1}>"
            for n, v in enumerate(ring)
        )
        entry = f"<name>{name}</name><polygon>{points}</polygon>"
        return put(folder / "images" / "a.xml", voc_file([entry], size))
    if format == "yolo":
        put(folder / "labels" / "a.txt", yolo_row(ring, size=size) + "\n")
        return put(folder / "data.yaml", f"train: images\nnames:\n  - {name}\n")
    if format == "cvat":
        return put(folder / "annotations.xml", cvat_file([cvat_polygon(ring, name)], size=size))
    if format == "label-studio":
        task = label_studio_task([label_studio_polygon(ring, name, size)])
        return put(folder / "export.json", [task])
    if format == "geojson":
        top = {"type": "FeatureCollection", "features": [geojson_feature(ring, name=name)]}
        return put(folder / "images" / "a.geojson", top)
    if format == "voc-masks":
        colors = oracle(ring, size=size)[..., None] * np.uint8([250, 50, 83])
        put(folder / "SegmentationClass" / "a.png", colors)
        return put(folder / "labelmap.txt", f"background:0,0,0::\n{name}:250,50,83::\n")
    assert format == "png"
    put(folder / "masks" / "a.png", oracle(ring, size=size).astype(np.uint8))
    return put(folder / "masks" / "a.json", {"instances": {"1": {"label": name}}})


TEXT_FORMATS = ("coco", "labelme", "via", "voc", "yolo", "png")
TEXT_FORMATS += ("cvat", "label-studio", "geojson", "voc-masks")


def objects_of(path):
    return [found for sample in read_dataset(path).samples for found in sample.objects]


def list_objects(path):
    """Return the sorted (class name, area) of every object. A void region's name is None."""
    dataset = read_dataset(path)
    objects = [x for sample in dataset.samples for x in sample.objects]
    named = [(None if x.is_void else dataset.classes[x.label], x.mask().area) for x in objects]
    return sorted(named, key=lambda pair: (pair[0] or "~", pair[1]))


def masks_of(path):
    return [found.mask().to_array() for found in objects_of(path)]


def same(found, expected):
    return len(found) == len(expected) and all(map(np.array_equal, found, expected, strict=True))


def count(dataset, words):
    """Count the findings that mention `words`, in a dataset or a report."""
    return sum(words in finding.what for finding in dataset.findings)
