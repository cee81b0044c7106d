import numpy as np
import pytest
import torch

from crispseg.models.detectors.distribution import BIN_COUNT, STRIDES, build_anchors, decode_boxes
from crispseg.training.windows import crop
from recipes.coco import optimization
from recipes.coco.augmentation import build_mosaics
from recipes.coco.losses import compute_detection_losses, compute_iou
from recipes.coco.prepare import infer_side, pad_objects
from recipes.coco.shards import DeviceDataset
from recipes.coco.train_masks import CANVAS_SIZE, sample_prompts


@pytest.fixture
def dataset():
    """One black image with a white triangle, which a wrong flip would not cover."""
    mask = np.tri(64, dtype=np.uint8) * np.uint8(255)
    image = np.zeros((128, 128, 3), np.uint8)
    image[40:104, 24:88] = mask[..., None]
    shard = {
        "images": image[None],
        "aspects": np.float32([[1, 0.75]]),
        "boxes": pad_objects([np.divide([24, 40, 88, 104], 128)], 0, 4)[None],
        "labels": pad_objects([5], -1)[None],
        "weights": np.ones(1),
        "masks": mask[None],
        "mask_indices": pad_objects([0], -1)[None],
    }
    dataset = DeviceDataset(3, 128, "cpu")
    dataset.add_shard(shard)
    return dataset


@pytest.mark.parametrize("seed", range(3))
def test_mask_targets_lie_on_their_pixels_after_augmentation(dataset, seed):
    torch.manual_seed(seed)
    images, targets = build_mosaics(dataset.sample_tiles(4), CANVAS_SIZE, 0.5, log_zoom=-0.3)
    prompts = sample_prompts(dataset, targets)
    is_used = prompts.weights.flatten() > 0
    is_white = crop(images, prompts.windows, 64)[is_used, 0] > 0.55
    is_target = prompts.masks.flatten(0, 1)[is_used] > 0.5
    assert is_used.any()
    assert ((is_white & is_target).sum((1, 2)) / is_target.sum((1, 2))).min() > 0.9
    assert (is_white & is_target).sum() / is_white.sum() > 0.85


def test_the_losses_fit_a_box_and_its_class():
    anchors = build_anchors([torch.empty(0, 0, 64 // x, 64 // x) for x in STRIDES])
    class_logits = torch.full((1, len(anchors[0]), 3), -3.0, requires_grad=True)
    distance_logits = (-0.5 * torch.arange(BIN_COUNT)).repeat(1, len(anchors[0]), 4, 1)
    optimizer = torch.optim.Adam([class_logits, distance_logits.requires_grad_()], 0.3)
    boxes, labels = torch.tensor([[[10.0, 14, 50, 44], [0, 0, 64, 64]]]), torch.tensor([[2, -1]])
    for _ in range(60):
        optimizer.zero_grad()
        losses = compute_detection_losses(class_logits, distance_logits, *anchors, boxes, labels)
        losses.sum().backward()
        optimizer.step()
    location, label = divmod(class_logits.argmax().item(), 3)
    assert label == 2
    assert compute_iou(decode_boxes(distance_logits, *anchors)[0, location], boxes[0, 0]) > 0.9


def test_a_run_resumes_its_weights_and_schedule(tmp_path, monkeypatch):
    clock = iter(range(0, 10_000, 10))
    monkeypatch.setattr(optimization, "time", type("Time", (), {"monotonic": clock.__next__}))
    first, second = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    path = tmp_path / "checkpoint.safetensors"
    for _ in optimization.TimedRun(first, path).iterate_lr_scales(200, warmup_steps=1):
        if path.exists():
            break
    resumed = optimization.TimedRun(second, path)
    assert 0.3 < resumed.progress < 0.5
    assert torch.equal(first.weight, second.weight)
    scales = list(resumed.iterate_lr_scales(200, warmup_steps=1))
    assert scales == sorted(scales, reverse=True)
    assert (scales[0] < 1, resumed.progress) == (True, 1)


@pytest.mark.parametrize("side", [640, 427, 333, 517])
def test_an_image_side_is_recovered_from_rounded_boxes(side):
    starts, extents = np.random.default_rng(side).uniform(1, side / 2, (2, 5)).round(2)
    assert infer_side(((starts + extents / 2) / side).round(6), (extents / side).round(6)) == side
