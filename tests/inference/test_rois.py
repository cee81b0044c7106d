import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F
from torchvision import ops
from torchvision.models.detection.roi_heads import paste_masks_in_image

from benchmarks import reference
from crispseg.inference import rois
from crispseg.inference.resampling import aligned, half, read_rows
from crispseg.models.layers import aligned_upsample, corner_double, double
from crispseg.structures.boxes import pyramid_levels

seeds = st.integers(0, 2**32 - 1)


def line(*values):
    return torch.tensor(values, dtype=torch.float32).view(1, 1, 1, -1)


def random_boxes(random, count, reach):
    corners = random.uniform(-0.1, 1, (count, 2)) * reach
    return np.hstack(
        [corners, corners + reach * random.uniform(0.01, 0.8, (count, 2)) ** 2]
    ).astype(np.float32)


def test_the_three_resizes_by_two():
    assert double(line(0, 4))[0, 0, 0].tolist() == [0, 1, 3, 4]
    assert corner_double(line(0, 4))[0, 0, 0].tolist() == pytest.approx([0, 4 / 3, 8 / 3, 4])
    assert aligned_upsample(line(0, 4), 2)[0, 0, 0].tolist() == [0, 0, 2, 4]
    assert read_rows(np.array([[0.0], [4]]), half(2, 4)).ravel().tolist() == [0, 1, 3, 4]


def test_the_aligned_resize_by_four():
    assert aligned_upsample(line(0, 8), 4)[0, 0, 0].tolist() == [0, 0, 0, 2, 4, 6, 8, 8]


@given(seeds, st.integers(1, 9), st.integers(1, 8))
def test_the_driver_and_the_network_align_alike(seed, cells, factor):
    values = np.random.default_rng(seed).normal(size=(cells, 1)).astype(np.float32)
    expected = aligned_upsample(torch.from_numpy(values)[None, None], factor)[0, 0, :, :1]
    np.testing.assert_allclose(read_rows(values, aligned(cells, factor)), expected, atol=1e-5)


def test_roi_align_of_a_ramp():
    ramp = np.broadcast_to(np.arange(8, dtype=np.float32)[:, None], (8, 8, 1)).copy()
    (crop,) = rois.roi_align(ramp, np.array([[1.0, 1, 5, 5]]), 2)
    assert crop[0, :, 0].tolist() == [1.5, 3.5]


@given(seeds, st.integers(1, 30), st.integers(1, 30), st.sampled_from([2, 7, 14]), st.booleans())
def test_roi_align_equals_torchvisions(seed, height, width, side, exact):
    random = np.random.default_rng(seed)
    level = random.normal(size=(height, width, 3)).astype(np.float32)
    boxes = random_boxes(random, 5, max(height, width))
    expected = ops.roi_align(
        *reference.convert_to_tensors([level]),
        [torch.from_numpy(boxes)],
        side,
        1,
        -1 if exact else 2,
        exact,
    )
    crops = rois.roi_align(level, boxes, side, exact)
    np.testing.assert_allclose(crops, expected.permute(0, 2, 3, 1), atol=1e-4)


def test_a_box_goes_to_the_level_of_its_size():
    sides = np.array([1, 56, 111.9, 112, 223, 224, 447, 448, 5000])
    boxes = np.stack([0 * sides, 0 * sides, sides, sides], 1)
    assert pyramid_levels(boxes).tolist() == [0, 0, 0, 1, 1, 2, 2, 3, 3]


def test_pasting_fades_to_zero_beyond_the_grid():
    crop, top, left = rois.paste(np.ones((1, 2), np.float32), (0, 0, 4, 1), (1, 9))
    assert (top, left, crop.tolist()) == (0, 0, [[0.75, 1, 1, 0.75]])
    # Past the box the value is under a half, so that pixel is never computed. A box that ends
    # just inside it shows the value.
    crop, *_ = rois.paste(np.ones((1, 2), np.float32), (0, 0, 4 + 1e-9, 1), (1, 9))
    assert crop[0].tolist() == pytest.approx([0.75, 1, 1, 0.75, 0.25])


@given(seeds)
def test_pasting_equals_grid_sampling(seed):
    random = np.random.default_rng(seed)
    grid, box = random.random((7, 7), np.float32), random_boxes(random, 1, 40)[0].clip(0, 39)
    box = (*box[:2].tolist(), *(box[2:] + 0.5).tolist())
    crop, top, left = rois.paste(grid, box, (45, 41))
    expected, (rows, columns) = reference.paste(torch.from_numpy(grid), box, (45, 41))
    assert (top, left) == (rows.start, columns.start)
    np.testing.assert_allclose(crop, expected, atol=1e-4)


@given(seeds)
def test_a_snapped_box_pastes_as_torchvision_does(seed):
    random = np.random.default_rng(seed)
    grid = F.interpolate(torch.rand(1, 1, 4, 4, generator=torch.manual_seed(seed)), 28)
    boxes = random_boxes(random, 1, 90).clip(0, 90) + np.float32([0, 0, 3, 3])
    crop, top, left = rois.paste(grid[0, 0].numpy(), rois.snapped(boxes, 28)[0], (100, 100))
    ours = np.zeros((100, 100))
    ours[top : top + crop.shape[0], left : left + crop.shape[1]] = crop
    theirs = paste_masks_in_image(grid, torch.from_numpy(boxes), (100, 100))[0, 0].numpy()
    np.testing.assert_allclose(ours.clip(min=0.5), theirs.clip(min=0.5), atol=1e-4)


@given(seeds, st.integers(0, 60))
def test_suppression_equals_torchvisions(seed, count):
    random = np.random.default_rng(seed)
    boxes = random_boxes(random, count, 20) + np.float32([0, 0, 30, 30])
    columns = boxes, random.normal(size=count).astype(np.float32), random.integers(3, size=count)
    expected = ops.batched_nms(*map(torch.from_numpy, columns), 0.5)
    assert rois.suppress(*columns, 0.5).tolist() == expected.tolist()
