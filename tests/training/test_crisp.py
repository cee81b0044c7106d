"""What is `crisp`'s own: its detector, its judge, its cached features and the folded norms."""

import copy
import math
from itertools import repeat
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.ops import box_iou

from crispseg.datasets import Sample
from crispseg.inference.pipelines.crisp import Crisp, judged_pixels
from crispseg.inference.pyramid import Pyramid
from crispseg.media import read_image
from crispseg.media.kernels import blurred, streak
from crispseg.model_folder import FORMAT_VERSION, Trained
from crispseg.models.detectors.quality import QualityDetector
from crispseg.models.networks import make_network
from crispseg.options import CrispOptions
from crispseg.training.batches import Batch
from crispseg.training.blurring import Blurs
from crispseg.training.folding import fold_while_training
from crispseg.training.judging import fit_judge, logistic_fit, rare_first
from crispseg.training.losses.quality import LOCATIONS, assign, quality_losses
from crispseg.training.muon import Muon
from crispseg.training.schedule import Schedule
from crispseg.training.suggestions import mostly_sharp
from crispseg.training.validation import graphs_of
from crispseg.training.warming import FeatureCache, warm_up
from tests.samples import COFFEE
from tests.training.scenes import CLASSES, SIZE, annotation, draw, targets_of, write_sample


@pytest.fixture(scope="module")
def guesses():
    """An untrained detector's, for one photo of 256×256."""
    torch.manual_seed(0)
    maps = [torch.randn(1, 8, side, side) for side in (32, 16, 8)]
    with torch.no_grad():
        return QualityDetector((8, 8, 8), 8, 1)(maps)


@pytest.fixture
def network():
    return make_network(CrispOptions(), 2, pretrained=True).eval()


@given(*[st.integers(0, 200)] * 2, *[st.integers(1, 56)] * 2)
def test_an_object_of_any_size_and_place_is_assigned(guesses, left, top, width, height):
    box = (left, top, left + width, top + height)
    rows, ious = assign(guesses, 0, targets_of([box]))
    assert 1 <= (rows == 0).sum() <= LOCATIONS
    assert (ious[rows < 0] == 0).all()
    points = guesses.points[rows == 0]
    assert ((points >= torch.tensor(box[:2]) - 4) & (points <= torch.tensor(box[2:]) + 4)).all()


def test_a_location_goes_to_the_object_that_its_box_fits(guesses):
    boxes = [(60, 60, 140, 140), (80, 40, 120, 160)]
    first, second = (int(((guesses.points - (100 + x)).abs() < 1).all(1).nonzero()) for x in (0, 8))
    fitted = guesses.boxes.clone()
    fitted[0, [first, second]] = torch.tensor(boxes[::-1]).float()
    sure = guesses._replace(boxes=fitted, logits=torch.full_like(guesses.logits, 2))
    rows, ious = assign(sure, 0, targets_of(boxes))
    assert (rows[[first, second]].tolist(), ious[[first, second]].tolist()) == ([1, 0], [1, 1])


def test_a_crowd_is_not_background(guesses):
    crowd = targets_of([], ignored=torch.ones(256, 256, dtype=torch.bool))
    assert quality_losses(guesses, [crowd])[0] == {"class": 0, "box": 0}
    assert quality_losses(guesses, [targets_of([])])[0]["class"] > 0


def test_the_shipped_detector_finds_an_object_before_any_training(network, model):
    photo = Pyramid(read_image(Path(__file__).parents[2] / "examples/coffee.jpg"))
    pipeline = pipeline_for(graphs_of(network), 320)
    boxes = pipeline.propose(pipeline.frame(photo), 0.02)[0][:10]
    cup = model.predict(photo[0], classes="cup").boxes[:1]
    assert box_iou(torch.tensor(boxes), torch.tensor(cup)).max() > 0.7


def test_the_feature_cache_keeps_its_bound_and_its_newest():
    cache, random = FeatureCache(limit=10_000), np.random.default_rng(0)
    for number in range(500):
        cache.add([torch.full((1000,), float(number))], [targets_of([], (20, 25))])
        assert cache.bytes == 2500 * min(number + 1, 4)
    assert {cache.draw(random)[0][0][0].item() for _ in range(999)} == {496, 497, 498, 499}


def test_warming_up_teaches_the_detector_alone_and_reuses_features(network):
    pixels, objects = draw(0)
    targets = targets_of([found.box for found in objects], SIZE, [x.mask() for x in objects])
    stream = repeat(Batch(torch.tensor(pixels)[None], [targets], ["a"]), 12)
    before = copy.deepcopy(network.state_dict())
    losses = list(warm_up(network, stream, Schedule(warmup_steps=2), lambda step: step / 30))
    assert len(losses) == 30
    assert losses[-1] < losses[0] / 2
    changed = (name for name, x in network.state_dict().items() if not x.equal(before[name]))
    assert {name.split(".")[0] for name in changed} == {"detector"}


def pipeline_for(graphs, short_side=96):
    options = CrispOptions(short_side=short_side)
    return Crisp(Trained(FORMAT_VERSION, "crisp", CLASSES, (1, 2), options), graphs)


def test_the_judge_tells_classes_and_background_apart_in_a_new_photo(network, tmp_path):
    samples = [write_sample(tmp_path / f"{seed}.png", seed) for seed in range(1, 7)]
    samples[0].objects[0].crowd, samples[1].objects = True, samples[1].objects[::-1]
    fit_judge(network.judge, pipeline_for(graphs_of(network)), samples, Blurs(0.2), 0, math.inf)
    pixels, objects = draw(0)
    boxes = np.array([(0, 0, 12, 12), *(found.box for found in objects)], np.float32)
    probabilities = network.judge(torch.tensor(judged_pixels(Pyramid(pixels), boxes)))
    assert probabilities.argmax(1).tolist() == [0, 1, 2]


def test_a_class_that_the_judge_never_saw_is_not_ruled_out():
    features = torch.eye(2).repeat_interleave(500, 0).repeat(1, 64)
    weight, bias = logistic_fit(features, torch.eye(3)[:2].repeat_interleave(500, 0))
    background, seen = (features[[0, -1]] @ weight.T + bias).softmax(1)
    assert background[0] > 0.8
    assert seen[2] == seen[1] > 0.4


def test_rare_classes_come_first():
    samples = [Sample(None, SIZE, [annotation(k, np.ones(SIZE))]) for k in (0, 0, 0, 0, 1, 2, 1)]
    assert [x.objects[0].label for x in rare_first(samples)] == [0, 1, 2, 0, 1, 0, 0]


@pytest.mark.parametrize(("score", "boxes"), [(0.9, 900), (0.1, 60)])
def test_only_doubtful_boxes_are_capped(score, boxes):
    corners = 3 * np.indices((30, 30), np.float32).reshape(2, -1).T
    outputs = np.full((900, 2), score, np.float32), np.hstack([corners, corners + 2])
    pipeline = pipeline_for(lambda name: lambda pixels: outputs)
    assert len(pipeline.propose(pipeline.frame(Pyramid(draw(0)[0])), 0.05)[0]) == boxes


def test_slow_weights_make_several_steps_at_once():
    gradient, paths = torch.randn(8, 8, 1, 1), []
    for period in (1, 3):
        weight = torch.zeros_like(gradient)
        optimizer, weight.grad = Muon({weight: 0.5}, 0.1, 0, period), gradient
        paths.append([optimizer.step() or weight.clone() for _ in range(3)])
    assert not paths[1][1].any()
    torch.testing.assert_close(paths[1][2], paths[0][2], atol=1e-4, rtol=0)


def test_folded_norms_give_the_plain_outputs_and_gradients(network):
    folded, pixels = copy.deepcopy(network).double(), torch.tensor(draw(0)[0])[None]
    fold_while_training(folded)
    assert folded.state_dict().keys() == network.state_dict().keys()
    results = []
    for version in (network.double(), folded):
        maps = version.features(pixels)[1]
        sum(level.square().mean() for level in maps).backward()
        results.append((maps, [x.grad for x in version.parameters() if x.grad is not None]))
    torch.testing.assert_close(*results)
    norms = [x for x in folded.modules() if isinstance(x, torch.nn.BatchNorm2d)]
    assert all("forward" in vars(norm) for norm in norms)


def test_crisp_deblurs_unless_it_learned_from_blurred_photos(network, tmp_path):
    soft = blurred(read_image(COFFEE), streak(21, 0))
    Image.fromarray(soft).save(path := tmp_path / "soft.png")
    sharp, blurry = (Sample(x, soft.shape[:2]) for x in (COFFEE, path))
    assert mostly_sharp([sharp] * 4 + [blurry], CrispOptions())
    assert not mostly_sharp([sharp, blurry], CrispOptions())
    restored = pipeline_for(graphs_of(network), 384).restored(Pyramid(soft))[0]
    assert cv2.PSNR(restored, sharp.pixels()) > cv2.PSNR(soft, sharp.pixels()) + 1
