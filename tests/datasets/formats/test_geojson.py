import pytest

from crispseg.datasets import read_dataset
from crispseg.errors import CrispsegError
from tests.datasets.builders import (
    SQUARE,
    TRIANGLE,
    geojson_feature,
    list_objects,
    masks_of,
    oracle,
    photo,
    put,
    same,
)

OUTER = [1, 1, 29, 1, 29, 19, 1, 19]


def write_features(directory, top):
    photo(directory / "a.png")
    return put(directory / "a.geojson", top)


@pytest.mark.parametrize(
    ("image", "file"),
    [
        ("a.ome.tif", "a.geojson"),
        ("a.png", "a.png.geojson"),
        ("images/a.png", "annotations/a.json"),
    ],
)
@pytest.mark.parametrize("container", ["collection", "array", "feature"])
def test_names_and_containers(tmp_path, image, file, container):
    feature = geojson_feature(SQUARE)
    collection = {"type": "FeatureCollection", "features": [feature]}
    photo(tmp_path / image)
    put(tmp_path / file, {"collection": collection, "array": [feature]}.get(container, feature))
    assert list_objects(tmp_path) == [("cat", 25)]


def test_a_multipolygon_with_an_island_in_its_hole_is_one_object(tmp_path):
    island = [4, 4, 6, 4, 6, 6, 4, 6]
    parts = [geojson_feature(island), geojson_feature(OUTER, SQUARE, TRIANGLE)]
    geometry = {
        "type": "MultiPolygon",
        "coordinates": [x["geometry"]["coordinates"] for x in parts],
    }
    file = write_features(tmp_path, [parts[0] | {"geometry": geometry}])
    assert same(masks_of(file), [oracle(OUTER) & ~oracle(SQUARE, TRIANGLE) | oracle(island)])


def test_qupath_classes_and_hierarchy(tmp_path):
    cell = geojson_feature(SQUARE, name=None, objectType="cell")
    features = [
        geojson_feature(OUTER, name=None, objectType="annotation", childObjects=[cell]),
        geojson_feature(OUTER, name="Region*"),
        geojson_feature(SQUARE, name="Ignore*"),
        geojson_feature(SQUARE, name=None, classification={"names": ["Tumor", "Positive"]}),
        cell | {"geometry": {"type": "Point", "coordinates": [1, 2]}},
    ]
    expected = [("Tumor: Positive", 25), ("object", 25), (None, 25)]
    assert list_objects(write_features(tmp_path, features)) == expected


def test_an_empty_export_is_a_negative(tmp_path):
    [sample] = read_dataset(write_features(tmp_path, [])).samples
    assert (sample.is_labeled, sample.objects) == (True, [])


@pytest.mark.parametrize(
    "ring", [[13.4, 12.5, 13.41, 12.5, 13.41, 12.51], [v + 5e5 for v in SQUARE]]
)
def test_geographic_coordinates_are_refused(tmp_path, ring):
    with pytest.raises(CrispsegError, match="not geographic"):
        read_dataset(write_features(tmp_path, [geojson_feature(ring)]))
