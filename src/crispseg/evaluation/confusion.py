"""Which classes are taken for which, at one score threshold and IoU 0.5."""

from collections import Counter, defaultdict

import numpy as np
from hotcoco.primitives import bbox_iou, mask_iou

from crispseg.evaluation.matching import THRESHOLDS
from crispseg.evaluation.scores import IouType, Scores
from crispseg.structures import xyxy_to_xywh

BACKGROUND = -1


def count_confusions(scores: Scores, kind: IouType) -> Counter[tuple[int, int]]:
    """Count (ground truth, predicted) label pairs; `BACKGROUND` marks an unmatched side.

    True positives are those of AP. Then each false positive, by descending score, is matched to
    the false negative of another class with the highest IoU.
    """
    record, conf = scores.record, scores.threshold(kind)
    outcomes = record.outcomes[kind]
    is_false_negative = outcomes.gt_scores < conf
    counts = Counter((label, label) for label in outcomes.gt_labels[~is_false_negative].tolist())
    wrong = outcomes.false_positives[:, 0] & (outcomes.scores >= conf)
    counts.update((BACKGROUND, label) for label in outcomes.labels[wrong].tolist())
    counts.update((label, BACKGROUND) for label in outcomes.gt_labels[is_false_negative].tolist())

    fp_rows, fn_objects = defaultdict(list), defaultdict(list)
    for image, row in zip(outcomes.images[wrong], outcomes.rows[wrong], strict=True):
        fp_rows[image].append(row)
    for image, row in zip(
        outcomes.gt_images[is_false_negative], outcomes.gt_rows[is_false_negative], strict=True
    ):
        fn_objects[image].append(record.samples[image].objects[row])
    for image in fp_rows.keys() & fn_objects.keys():
        found, rows, objects = record.predicted[image], sorted(fp_rows[image]), fn_objects[image]
        crowd = np.zeros(len(objects), bool)
        if kind == "box":
            ious = bbox_iou(found.boxes[rows], xyxy_to_xywh([o.box for o in objects]), crowd)
        else:
            rles = [{"size": list(objects[0].size), "counts": found.counts[row]} for row in rows]
            ious = mask_iou(rles, [o.rle() for o in objects], crowd)
        ious = np.where(found.labels[rows, None] != [o.label for o in objects], ious, 0)
        for label, overlaps in zip(found.labels[rows].tolist(), ious, strict=True):
            if overlaps[best := int(overlaps.argmax())] >= THRESHOLDS[0]:
                ious[:, best] = 0
                counts[objects[best].label, label] += 1
                counts.subtract([(objects[best].label, BACKGROUND), (BACKGROUND, label)])
    return +counts
