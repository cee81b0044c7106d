import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from crispseg.models.detectors.fcos import Dense
from crispseg.models.layers import cell_centres
from crispseg.models.networks import make_network
from crispseg.options import ARCHITECTURES, RefineMaskOptions
from crispseg.structures import Mask
from crispseg.training.batches import Batch
from crispseg.training.losses import LOSSES
from crispseg.training.losses.condinst import choose_masks, semantic_loss
from crispseg.training.losses.fcos import assign, centreness, fcos_losses
from crispseg.training.losses.rcnn import (
    IGNORED,
    NEGATIVE,
    Rois,
    _sample,
    coverage_iou,
    mask_targets,
    match,
)
from crispseg.training.losses.refinemask import stage_losses
from crispseg.training.losses.terms import dice
from tests.training.scenes import targets_of

NO_MASK = Mask.from_crop([[]], 0, 0, (64, 64))


def locations(side=256):
    strides = (8, 16, 32, 64, 128)
    points = [cell_centres(torch.zeros(1, 1, side // s, side // s), s) for s in strides]
    levels = [torch.full((len(p),), float(s)) for p, s in zip(points, strides, strict=True)]
    return torch.cat(points), torch.cat(levels)


def blank_dense(points, strides):
    zeros = torch.zeros(1, len(points), 4)
    return Dense(zeros[..., :1], zeros + 1, zeros[..., 0], zeros, points, strides)


def test_dice():
    loss = dice(torch.tensor([[0.5, 0.5]]), torch.tensor([[1.0, 0]]))
    assert loss.item() == pytest.approx(1 / 3, abs=1e-5)


def test_centreness():
    assert centreness(torch.tensor([10.0, 20, 30, 20])).item() == pytest.approx(math.sqrt(1 / 3))


def test_the_focal_loss_of_an_undecided_positive():
    dense = blank_dense(torch.tensor([[4.0, 4]]), torch.tensor([8.0]))
    losses = fcos_losses(dense, torch.tensor([[0]]), [targets_of([(0, 0, 8, 8)])])
    assert losses["class"].item() == pytest.approx(math.log(2) / 16)


def test_a_crowd_region_is_no_background():
    crowd = targets_of([], ignored=torch.ones(256, 256, dtype=torch.bool))
    dense = blank_dense(*locations())
    nobody = torch.full((1, len(dense.points)), -1)
    assert fcos_losses(dense, nobody, [crowd])["class"] == 0
    assert fcos_losses(dense, nobody, [targets_of([])])["class"] > 0
    kinds, boxes = torch.tensor([NEGATIVE]), torch.tensor([[0.0, 0, 9, 9]])
    assert [len(_sample(kinds, boxes, t, 4, 0.5)[1]) for t in (crowd, targets_of([]))] == [0, 1]


def test_positives_surround_the_masks_centroid_on_the_level_of_its_size():
    corner = np.zeros((60, 60))
    corner[:24, :24] = corner[-1, -1] = 1
    targets = targets_of([(0, 0, 60, 60)], masks=[Mask.from_crop(corner, 0, 0, (256, 256))])
    points, strides = locations()
    positive = assign(points, strides, targets) == 0
    assert set(strides[positive].tolist()) == {8}
    assert points[positive].tolist() == [[x, y] for y in (4, 12, 20) for x in (4, 12, 20)]


def test_the_smallest_box_wins_a_location():
    points, strides = locations()
    assigned = assign(points, strides, targets_of([(70, 70, 130, 130), (90, 90, 110, 110)]))
    assert assigned[(points == 100).all(1)].tolist() == [1]


def test_ranked_sampling_shares_the_masks_between_objects():
    dense, targets = blank_dense(*locations()), targets_of([(0, 0, 9, 9)] * 2)
    dense = replace(dense, centre_logits=torch.linspace(0, 1, len(dense.points))[None])
    assigned = torch.full((1, len(dense.points)), -1)
    assigned[0, :10], assigned[0, 10:700] = 0, 1
    _, places = choose_masks(dense, assigned, [targets], "ranked")
    assert sorted(places.tolist()) == [*range(10), *range(700 - 54, 700)]
    assert len(choose_masks(dense, assigned, [targets], "random")[1]) == 500


def test_the_semantic_target_is_the_smallest_masks_class():
    targets = targets_of([(0, 0, 8, 8), (0, 0, 16, 8)], (8, 24))
    targets = replace(targets, labels=torch.tensor([1, 0]))
    right = 30 * torch.tensor([[[[-1.0, 1, -1]], [[1, -1, -1]]]])
    assert semantic_loss(right, [targets]) < 1e-6 < 1 < semantic_loss(right.flip(1), [targets])


@given(st.integers(0, 999), st.sampled_from([2, 4, 8]))
def test_a_crop_is_sampled_as_the_whole_mask_would_be(seed, stride):
    random = np.random.default_rng(seed)
    crop = random.random(random.integers(1, 30, 2)) > 0.5
    mask = Mask.from_crop(crop, *random.integers(0, 60, 2), (64, 64))
    grid = targets_of([(0, 0, 1, 1)], (64, 64), [mask]).sampled(0, stride)
    assert (grid == mask.to_array()[stride // 2 :: stride, stride // 2 :: stride]).all()


@pytest.mark.parametrize(
    ("right", "weight", "expected"), [(8, 1, 0.8), (8, 2, 2 / 3), (12.5, 1, 0.8), (12.5, 2, 0.8)]
)
def test_the_coverage_iou_punishes_only_missed_area(right, weight, expected):
    truth, candidate = torch.tensor([[0.0, 0, 10, 10]]), torch.tensor([[0.0, 0, right, 10]])
    assert coverage_iou(truth, candidate, weight).item() == pytest.approx(expected)


def test_an_objects_best_anchor_is_positive_unless_it_is_poor():
    overlaps = torch.tensor([[0.8, 0.6, 0.0, 0.1, 0.0], [0, 0, 0.4, 0, 0], [0, 0, 0, 0, 0.2]])
    assert match(overlaps, 0.7, 0.3).tolist() == [0, IGNORED, 1, NEGATIVE, NEGATIVE]


def test_a_mask_target_is_the_object_in_its_proposal():
    rois = Rois(torch.tensor([[0.0, 10, 20, 50, 60]]), torch.tensor([0]), torch.tensor([0]))
    (grid,) = mask_targets(rois, [targets_of([(20, 20, 40, 50)])], 4)[0]
    assert grid.int().tolist() == [[0, 1, 1, 0]] * 3 + [[0] * 4]


@pytest.mark.parametrize("refining", [True, False])
def test_later_stages_learn_only_along_outlines(refining):
    network = make_network(RefineMaskOptions(boundary_refinement=refining), 1)
    truth = [torch.ones(1, 1, 14 << k, 14 << k, dtype=torch.bool) for k in range(4)]
    stages = [torch.ones(t.shape, requires_grad=True) for t in truth]
    loss = stage_losses(network, stages, truth)
    loss.backward()
    assert loss.item() == pytest.approx(2.5 * math.log(1 + 1 / math.e))
    assert [bool(z.grad[0, 0, len(z[0, 0]) // 2].all()) for z in stages] == [
        True,
        True,
        *[not refining] * 2,
    ]
    assert all(z.grad[0, 0, 0].all() for z in stages)


VARIANTS = [
    *((arch, {}) for arch in ARCHITECTURES),
    ("condinst", {"semantic_loss": True, "mask_sampling": "ranked", "upsampling": 4}),
    ("condinst", {"coordinates": "none", "head_depth": 1, "branch_depth": 0, "upsampling": 1}),
    ("refinemask", {"stages": 1, "dilations": (2,), "two_sided": False, "agnostic_last": True}),
]


@pytest.mark.parametrize(("arch", "knobs"), VARIANTS)
@pytest.mark.parametrize(
    ("boxes", "masks"),
    [([], None), ([(8, 8, 50, 50)], [NO_MASK]), ([(30, 4, 31, 60), (8, 8, 50, 50)], None)],
    ids=["empty", "box alone", "one pixel wide"],
)
def test_every_weight_gets_a_finite_gradient(arch, knobs, boxes, masks):
    """Distributed training hangs if one process leaves a weight out."""
    torch.manual_seed(0)
    network = make_network(ARCHITECTURES[arch](**knobs), 2, pretrained=True)
    network.backbone.eval().requires_grad_(False)
    batch = Batch(255 * torch.rand(1, 64, 64, 3), [targets_of(boxes, (64, 64), masks)], ["a"])
    losses = LOSSES[arch](network, batch)
    sum(losses.values()).backward()
    assert all(loss.isfinite() for loss in losses.values())
    assert (losses["mask"] > 0) == (bool(boxes) and masks is None)
    for name, weight in network.named_parameters():
        assert not weight.requires_grad or weight.grad.isfinite().all(), name
    assert all(buffer.isfinite().all() for buffer in network.buffers())
