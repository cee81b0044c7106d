"""The worked numbers of the three papers' parts."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from crispseg.errors import CrispsegError
from crispseg.inference.pipelines.condinst import Axis, enlarge
from crispseg.models.backbones.pretrained import TimmBackbone
from crispseg.models.detectors.rcnn import Rpn
from crispseg.models.heads.condinst import DynamicHead, relative_coordinates
from crispseg.models.heads.refinemask import boundary, merge
from crispseg.models.layers import aligned_upsample
from crispseg.models.networks import make_network
from crispseg.options import CondInstOptions, RefineMaskOptions


@pytest.mark.parametrize(
    ("knobs", "count"),
    [
        ({}, 169),
        ({"coordinates": "none"}, 153),
        ({"mask_channels": 16}, 233),
        ({"head_depth": 1}, 11),
    ],
)
def test_the_controller_gives_each_weight_of_the_dynamic_head(knobs, count):
    assert make_network(CondInstOptions(**knobs), 1).fcos.controller.out_channels == count


def test_relative_coordinates_follow_the_objects_level():
    found = relative_coordinates(*map(torch.tensor, ([[4.0, 12]], [[24.0, 40]], [16.0])))
    assert found.flatten().tolist() == [0.15625, 0.21875]


def test_absolute_coordinates_are_one_grid_for_all_objects():
    head, only_x = DynamicHead(1, 8, 1, "absolute"), torch.tensor([[1.0, 0, 0, 0]] * 2)
    logits = head(torch.zeros(2, 1, 2, 3), only_x, 50 * torch.rand(2, 2), torch.tensor([8.0, 16]))
    assert logits[:, 0].tolist() == [[[-1, 0, 1]] * 2] * 2


@given(st.integers(0, 9999), st.sampled_from([1, 2, 4]), st.sampled_from([0, -2, -9]))
def test_enlarging_around_a_mask_equals_enlarging_the_frame(seed, factor, shift):
    random = np.random.default_rng(seed)
    logits = 5 * random.normal(shift, 1, (12, 8)).astype(np.float32)
    height, width, *photo = (
        *random.integers((1, 1), (97, 65)).tolist(),
        *random.integers(1, 200, 2).tolist(),
    )
    whole = aligned_upsample(torch.tensor(logits)[None, None], factor).sigmoid()
    whole = aligned_upsample(whole, 8 // factor)[..., :height, :width]
    whole = F.interpolate(whole, photo, mode="bilinear")[0, 0].numpy()
    mask = enlarge(logits, Axis(factor, 12, height, photo[0]), Axis(factor, 8, width, photo[1]))
    assert (mask.to_array() == (whole > 0.5))[abs(whole - 0.5) > 1e-4].all()


def square(side, canvas):
    return F.pad(torch.ones(1, 1, side, side), [(canvas - side) // 2] * 4)


@pytest.mark.parametrize(
    ("mask", "width", "two_sided", "count"),
    [
        (square(3, 7), 1, True, 24),
        (square(3, 7), 1, False, 8),
        (square(3, 7), 2, True, 37),
        (square(1, 5), 1, True, 9),
        (square(1, 5), 2, True, 1),
        (square(4, 4), 1, True, 12),
    ],
)
def test_the_bands_pixels(mask, width, two_sided, count):
    assert boundary(mask > 0, width, two_sided).sum() == count


def test_a_finer_stage_counts_only_in_the_band():
    coarse, band = torch.tensor([[[[-3.0, -3, 3, 3]]]]), torch.tensor([[[[0.0, 1, 1, 0]]]])
    merged = merge(coarse, band, torch.full((1, 1, 2, 8), 9.0))
    assert merged[0, 0, 0].tolist() == pytest.approx([-3, -3, 9, 9, 9, 9, 3, 3])


def test_refinemasks_stages_have_the_papers_shapes():
    network = make_network(RefineMaskOptions(channels=256, mask_width=256, agnostic_last=True), 3)
    fine = [torch.zeros(1, c + 1, s, s) for c, s in ((256, 14), (128, 28), (64, 56))]
    stages = network.head(torch.zeros(1, 256, 14, 14), torch.tensor([2]), fine)
    assert [z.shape[-1] for z in stages] == [14, 28, 56, 112]
    assert network.head.last.weight.shape == (1, 32)


def test_anchors_are_a_tenth_larger():
    levels = Rpn(8, 1.1, exact=True)([torch.zeros(1, 8, 2, 2)] * 5)
    sides = [math.sqrt((x.anchors[0, 2:] - x.anchors[0, :2]).prod()) for x in levels]
    assert sides == pytest.approx([35.2, 70.4, 140.8, 281.6, 563.2])


@pytest.mark.parametrize(
    "name",
    ["resnet10t", "convnext_atto", "test_vit", "swin_tiny_patch4_window7_224", "inception_v3"],
)
def test_any_kind_of_timm_model_gives_the_four_strides(name):
    backbone = TimmBackbone(name, pretrained=False)
    shapes = [tuple(level.shape[1:]) for level in backbone(torch.zeros(1, 96, 192, 3))]
    strides = zip(backbone.channels, (4, 8, 16, 32), strict=True)
    assert shapes == [(channels, 96 // s, 192 // s) for channels, s in strides]


@pytest.mark.parametrize("name", ["resnet5000", "hf-hub:someone/model", "resnet18.no_such_tag"])
def test_an_unknown_backbone_is_named(name):
    with pytest.raises(CrispsegError, match=name):
        TimmBackbone(name, pretrained=False)
