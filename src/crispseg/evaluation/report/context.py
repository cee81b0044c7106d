"""The variables of report.html.j2."""

from collections import Counter
from typing import Any

import numpy as np
from msgspec.structs import replace
from PIL import Image

from crispseg.datasets import Annotation, Sample
from crispseg.datasets.sheet import draw_sample
from crispseg.errors import CrispsegError
from crispseg.evaluation.comparison import Comparison, match_samples
from crispseg.evaluation.confusion import BACKGROUND, count_confusions
from crispseg.evaluation.report.charts import (
    build_accuracy_charts,
    build_blur_chart,
    build_whiskers,
)
from crispseg.evaluation.robustness import Robustness
from crispseg.evaluation.scores import HEADINGS, IouType, Scores
from crispseg.structures import xywh_to_xyxy
from crispseg.visualization.text import can_render_text

Context = dict[str, Any]

_MAX_MATRIX_CLASSES, _MAX_CONFUSED_PAIRS = 15, 12
_MAX_WORST_IMAGES, _MAX_CHANGED_IMAGES, _IMAGE_SIZE = 8, 4, 560
_OTHER_CLASSES = -2


def build_context(result: Scores | Comparison | Robustness, embed_images: bool) -> Context:
    context: Context = {"comparison": None, "robustness": None, "embed_images": embed_images}
    if isinstance(result, Robustness):
        context |= {"robustness": result, "blur_chart": build_blur_chart(result)}
        result = result.clean
    scores, baseline = (
        (result.first, result.second) if isinstance(result, Comparison) else (result, None)
    )
    context |= {"scores": scores, "notes": result.notes}
    if not scores.measures:
        return context
    if isinstance(result, Comparison):
        context |= {"comparison": result, "whiskers": build_whiskers(result)}
        context["changes"] = embed_images and _build_changes(result)
    iou_type = scores.primary_iou_type
    return context | {
        "iou_type": iou_type,
        "headings": HEADINGS,
        "accuracy_charts": build_accuracy_charts(scores),
        "classes": _build_class_table(scores, iou_type, baseline),
        "confusion": _build_confusion_matrix(scores, iou_type),
        "worst_images": embed_images and _build_worst_images(scores, iou_type),
    }


def _build_class_table(scores: Scores, iou_type: IouType, baseline: Scores | None) -> Context:
    """Return each class's object, true positive and false positive counts, by ascending AP."""
    matches, classes = scores.record.outcomes[iou_type], scores.record.classes
    threshold, aps = scores.threshold(iou_type), scores.measures[iou_type].per_class
    columns = (
        matches.gt_labels,
        matches.gt_labels[matches.gt_scores >= threshold],
        matches.labels[matches.false_positives[:, 0] & (matches.scores >= threshold)],
    )
    counts = np.transpose([np.bincount(labels, minlength=len(classes)) for labels in columns])
    names = {name for metrics in scores.measures.values() for name in metrics.per_class}
    baseline_metrics = baseline.measures.get(iou_type) if baseline else None
    baseline_aps = baseline_metrics.per_class if baseline_metrics else {}
    gains = {name: aps[name] - ap for name, ap in baseline_aps.items() if name in aps}
    header = ["class", "objects", "true positives", "false positives"]
    header += [f"{x} AP" for x in scores.measures] + [f"{iou_type} AP gain"] * bool(gains)
    return {
        "header": header,
        "names": sorted(names, key=lambda name: (aps.get(name, np.inf), name)),
        "counts": dict(zip(classes, counts.tolist(), strict=True)),
        "gains": gains,
    }


def _build_confusion_matrix(scores: Scores, iou_type: IouType) -> Context:
    """Return the matrix of the classes with most errors, and the most confused pairs overall."""
    counts = count_confusions(scores, iou_type)
    error_counts: Counter[int] = Counter()
    for (gt, predicted), count in sorted(counts.items()):
        error_counts.update(
            dict.fromkeys({gt, predicted} - {BACKGROUND}, count * (gt != predicted))
        )
    axis = [label for label, _ in error_counts.most_common(_MAX_MATRIX_CLASSES)]
    is_truncated = len(error_counts) > len(axis)
    axis += [_OTHER_CLASSES, BACKGROUND] if is_truncated else [BACKGROUND]
    matrix = np.zeros((len(axis), len(axis)), np.int64)
    for pair, count in counts.items():
        row, column = (axis.index(label if label in axis else _OTHER_CLASSES) for label in pair)
        # A confusion between two omitted classes must not appear on the diagonal.
        if row != column or pair[0] == pair[1]:
            matrix[row, column] += count
    names = dict(enumerate(scores.record.classes)) | {_OTHER_CLASSES: "all others"}
    pairs = sorted(
        (-count, names[gt], names[predicted])
        for (gt, predicted), count in counts.items()
        if BACKGROUND not in (gt, predicted) and gt != predicted
    )[:_MAX_CONFUSED_PAIRS]
    return {
        "axis": axis,
        "names": names,
        "matrix": matrix.tolist(),
        "truncation": is_truncated and (_MAX_MATRIX_CLASSES, len(error_counts)),
        "pairs": [[gt, predicted, f"{-count:,}"] for count, gt, predicted in pairs],
    }


def _build_worst_images(scores: Scores, iou_type: IouType) -> list[Context]:
    counts = scores.record.outcomes[iou_type].by_image(scores.threshold(iou_type), scores.images)
    order = np.lexsort((counts.f1, -(counts.false_negatives + counts.false_positives)[:, 0]))
    return [
        _build_image_card({"Predictions": (scores, index)}, iou_type)
        | {
            "counts": [
                x[index, 0]
                for x in (counts.true_positives, counts.false_negatives, counts.false_positives)
            ]
        }
        for index in order[:_MAX_WORST_IMAGES].tolist()
        if counts.f1[index] < 100
    ]


def _build_changes(result: Comparison) -> Context:
    """Return the images that improved and regressed most, by the strictest IoU type."""
    iou_type, difference = result.measures.popitem()
    indices = match_samples(result.second.record, result.first.record).tolist()
    cards: dict[str, list[Context]] = {"gained": [], "lost": []}
    for direction, changes in ("gained", difference.gained), ("lost", difference.lost):
        for x in changes[:_MAX_CHANGED_IMAGES]:
            views = {"First": (result.first, x.index), "Second": (result.second, indices[x.index])}
            cards[direction].append(_build_image_card(views, iou_type) | {"change": x})
    return {"iou_type": iou_type, "cards": cards}


def _build_image_card(views: dict[str, tuple[Scores, int]], iou_type: IouType) -> Context:
    """Draw one image's ground truth and each view: a result and a sample index, by caption."""
    scores, index = next(iter(views.values()))
    sample = scores.record.samples[index]
    names = [_get_display_name(scores, annotation.label) for annotation in sample.objects]
    try:
        panels = {"Ground truth": _draw_annotations(sample, sample.objects, names)}
        panels |= {key: _draw_predictions(sample, *view, iou_type) for key, view in views.items()}
    except CrispsegError:  # The image cannot be read.
        panels = {}
    return {"path": sample.path, "panels": panels}


def _draw_predictions(sample: Sample, scores: Scores, index: int, iou_type: IouType) -> Image.Image:
    predictions, annotations, names = scores.record.predicted[index], [], []
    boxes = xywh_to_xyxy(predictions.boxes).tolist()
    for row in np.flatnonzero(predictions.scores >= scores.threshold(iou_type)).tolist():
        label, area = int(predictions.labels[row]), int(predictions.areas[row])
        annotations.append(
            Annotation(label, sample.size, predictions.counts[row], boxes[row], area)
        )
        names.append(f"{_get_display_name(scores, label)} {predictions.scores[row]:.0%}")
    return _draw_annotations(sample, annotations, names)


def _draw_annotations(sample: Sample, objects: list[Annotation], names: list[str]) -> Image.Image:
    """Draw each of `objects` with the label text at its index in `names`."""
    relabeled = [replace(annotation, label=index) for index, annotation in enumerate(objects)]
    return draw_sample(replace(sample, objects=relabeled), names, _IMAGE_SIZE)


def _get_display_name(scores: Scores, label: int) -> str:
    name = scores.record.classes[label]
    return name if can_render_text(name) else f"class {label}"
