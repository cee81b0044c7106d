"""Task-aligned assignment (TOOD), distribution focal loss (GFL) and dense distillation."""

import torch
from torch import Tensor
from torch.nn import functional as F

from crispseg.models.detectors.distribution import BIN_COUNT, decode_boxes
from recipes.coco.optimization import compile_on_gpu


def compute_iou(a: Tensor, b: Tensor, generalized: bool = False) -> Tensor:
    """Return the IoU of broadcastable xyxy boxes."""
    ax1, ay1, ax2, ay2 = a.unbind(-1)
    bx1, by1, bx2, by2 = b.unbind(-1)
    intersection = (ax2.minimum(bx2) - ax1.maximum(bx1)).clamp(min=0) * (
        ay2.minimum(by2) - ay1.maximum(by1)
    ).clamp(min=0)
    union = (ax2 - ax1) * (ay2 - ay1) + (bx2 - bx1) * (by2 - by1) - intersection + 1e-6
    if not generalized:
        return intersection / union
    hull = (ax2.maximum(bx2) - ax1.minimum(bx1)) * (ay2.maximum(by2) - ay1.minimum(by1)) + 1e-6
    return intersection / union - (hull - union) / hull


@torch.no_grad()
def assign_targets(
    class_logits: Tensor, boxes: Tensor, points: Tensor, target_boxes: Tensor, target_labels: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return each anchor's target box, label and quality (0 for background). Label -1 pads."""
    labels = target_labels.clamp(min=0)
    targets = target_boxes[:, :, None]
    # Boxes under 9 pixels are widened for this test, so that each contains an anchor center.
    half_size = ((targets[..., 2:] - targets[..., :2]) / 2).clamp(min=4.5)
    is_inside = ((points - (targets[..., :2] + targets[..., 2:]) / 2).abs() < half_size).all(-1)
    iou = compute_iou(targets, boxes[:, None]) * (is_inside & (target_labels >= 0)[..., None])
    logits = class_logits.transpose(1, 2).gather(
        1, labels[..., None].expand(-1, -1, boxes.shape[1])
    )
    alignment = logits.float().sigmoid().sqrt() * iou**6
    is_candidate = (alignment >= alignment.topk(10, dim=2).values[..., -1:]) & (alignment > 0)
    target_index = (iou * is_candidate).argmax(1)
    is_match = is_candidate & (
        target_index[:, None] == torch.arange(labels.shape[1], device=labels.device)[:, None]
    )
    alignment = alignment * is_match
    quality = (
        alignment
        / (alignment.amax(2, keepdim=True) + 1e-20)
        * (iou * is_match).amax(2, keepdim=True)
    )
    return (
        target_boxes.gather(1, target_index[..., None].expand(-1, -1, 4)),
        labels.gather(1, target_index),
        quality.amax(1),
    )


@compile_on_gpu
def compute_detection_losses(
    class_logits: Tensor,
    distance_logits: Tensor,
    points: Tensor,
    strides: Tensor,
    target_boxes: Tensor,
    target_labels: Tensor,
) -> Tensor:
    """Return the weighted class, GIoU and distribution losses."""
    boxes = decode_boxes(distance_logits, points, strides)
    targets, labels, quality = assign_targets(
        class_logits.detach(), boxes.detach(), points, target_boxes, target_labels
    )
    classes = torch.arange(class_logits.shape[2], device=labels.device)
    class_targets = (labels[..., None] == classes) * quality[..., None]
    class_loss = F.binary_cross_entropy_with_logits(
        class_logits.float(), class_targets, reduction="sum"
    )
    box_loss = ((1 - compute_iou(boxes, targets, generalized=True)) * quality).sum()
    distances = (
        torch.cat([points - targets[..., :2], targets[..., 2:] - points], -1) / strides
    ).clamp(0, BIN_COUNT - 1)
    bin_weights = (
        1 - (distances[..., None] - torch.arange(BIN_COUNT, device=labels.device)).abs()
    ).clamp(min=0)
    distribution_loss = (
        -(bin_weights * distance_logits.float().log_softmax(-1)).sum(-1).mean(-1) * quality
    ).sum()
    return torch.stack([class_loss, 4 * box_loss, distribution_loss]) / quality.sum().clamp(min=1)


@compile_on_gpu
def compute_distillation_loss(
    class_logits: Tensor,
    distance_logits: Tensor,
    teacher_class_logits: Tensor,
    teacher_distance_logits: Tensor,
) -> Tensor:
    scores = teacher_class_logits.float().sigmoid()
    weights = scores.amax(2)
    class_loss = F.binary_cross_entropy_with_logits(class_logits.float(), scores, reduction="sum")
    cross_entropy = -(
        teacher_distance_logits.float().softmax(-1) * distance_logits.float().log_softmax(-1)
    ).sum(-1)
    return (class_loss + 2 * (cross_entropy.mean(-1) * weights).sum()) / scores.sum().clamp(min=1)
