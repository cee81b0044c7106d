"""Random masks and layouts, against plain references."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from crispseg.datasets import read_dataset
from crispseg.datasets.image_groups import ImageGroup
from crispseg.datasets.outlines import trace
from crispseg.datasets.regions import encode_values, split_components
from crispseg.errors import CrispsegError
from crispseg.structures import Mask
from tests.datasets import builders as make

seeded = settings(max_examples=40, derandomize=True, deadline=None, database=None)
label_arrays = arrays(np.uint8, st.tuples(*[st.integers(1, 7)] * 2), elements=st.integers(0, 3))


def flood_fill(mask):
    """Return the 8-connected components as sets of (row, column)."""
    remaining, components = set(map(tuple, np.argwhere(mask).tolist())), set()
    while remaining:
        component = [remaining.pop()]
        for y, x in component:
            neighbors = remaining & {(y + dy, x + dx) for dy in (-1, 0, 1) for dx in (-1, 0, 1)}
            remaining -= neighbors
            component.extend(sorted(neighbors))
        components.add(frozenset(component))
    return components


@seeded
@given(label_arrays)
def test_runs_and_components_equal_the_references(values):
    masks = encode_values(values)
    assert masks == {x: make.rle_of(values == x)["counts"] for x in set(values.flat) - {0}}
    for value, counts in masks.items():
        components = split_components(counts, values.shape)
        decoded = [Mask.from_rle({"size": values.shape, "counts": x}) for x in components]
        pixels = {frozenset(map(tuple, np.argwhere(x.to_array()).tolist())) for x in decoded}
        assert pixels == flood_fill(values == value)


def write_masks(format, directory, values):
    masks = [values == value for value in np.unique(values[values > 0])]
    if format == "cvat":
        crops = map(Mask.from_array, masks)
        shapes = [make.cvat_mask(mask.crop, mask.left, mask.top) for mask in crops]
        make.put(directory / "annotations.xml", make.cvat_file(shapes, size=values.shape))
    elif format == "label-studio":
        alphas = (mask * np.uint8(255) for mask in masks)
        results = [make.label_studio_brush(x, index % 2) for index, x in enumerate(alphas)]
        make.put(directory / "export.json", [make.label_studio_task(results)])
    elif format == "geojson":
        features = []
        for mask in masks:
            parts = [
                make.geojson_feature(x.ravel())["geometry"] for x in trace(Mask.from_array(mask))
            ]
            features.append({"geometry": {"type": "GeometryCollection", "geometries": parts}})
        make.put(directory / "a.geojson", features)
    elif format == "voc-masks":
        make.put(directory / "SegmentationObject/a.png", values)
        make.put(directory / "SegmentationClass/a.png", values.clip(0, 1))
    else:
        (directory / "masks").mkdir()
        np.save(directory / "masks/a.npy", np.stack([values < 0] * 2 + masks))
    return masks


@pytest.mark.parametrize("format", ["cvat", "label-studio", "geojson", "voc-masks", "png"])
@settings(seeded, max_examples=20)
@given(values=label_arrays)
def test_any_mask_is_read_exactly(tmp_path_factory, format, values):
    directory = tmp_path_factory.mktemp("masks")
    make.photo(directory / "a.jpg", values.shape)
    expected = write_masks(format, directory, values)
    assert make.same(make.masks_of(directory), expected)


directories = st.lists(st.sampled_from("abc"), max_size=4)


@seeded
@given(st.lists(directories, min_size=1, max_size=8), st.lists(directories, max_size=4))
def test_indexed_selection_equals_ranking_every_image(locations, queries):
    def count_common(first, second):
        return max(n for n in range(min(len(first), len(second)) + 1) if first[:n] == second[:n])

    group = ImageGroup(Path(*parts, "image.jpg") for parts in locations)
    for query in queries:
        for select, step in ((group.select_longest_prefix, 1), (group.select_longest_suffix, -1)):
            ranks = [count_common(query[::step], parts[::step]) for parts in locations]
            assert select(query) == [
                x for x, n in zip(group, ranks, strict=True) if n == max(ranks)
            ]


@pytest.mark.parametrize("format", ["cvat", "label-studio", "geojson", "voc-masks", "voc"])
def test_an_oversized_file_is_refused_unread(tmp_path, format, monkeypatch):
    file = make.one_polygon(format, tmp_path)
    real_stat = Path.stat

    def report_huge_size(path, **options):
        status = real_stat(path, **options)
        return type(status)((*status[:6], 5 * 2**30, *status[7:])) if path == file else status

    monkeypatch.setattr(Path, "stat", report_huge_size)
    with pytest.raises(CrispsegError, match=rf"{file.name}: the file is over the limit of \d GiB"):
        read_dataset(tmp_path)
