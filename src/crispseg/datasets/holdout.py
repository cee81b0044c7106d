"""The automatic validation split, which keeps duplicates and consecutive frames together."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise

import numpy as np

from crispseg.datasets.sample import Sample
from crispseg.datasets.signatures import (
    add_perceptual_hashes,
    compute_signatures,
    find_duplicates,
    find_similar_annotations,
)

MAX_FRAME_DISTANCE = 18
"""Hamming distance of consecutive frames, of the 64 lowest frequencies; unrelated: about 31."""
MAX_FRAME_MOTION = 0.2
"""Of the mean box, normalized. Other neighbors with equal object counts are not decoded."""
_ROBOFLOW_SEPARATOR = ".rf."  # Augmented copies of one image share the name before it.

Pair = tuple[int, int]


def choose_val_stems(
    samples: Sequence[Sample], seed: int, fraction: float, group_duplicates: bool = True
) -> set[str]:
    """Return the stems of about `fraction` of the samples: at least one, and never all.

    Samples are ranked by a hash of `seed` and their stem, so the choice does not depend on the
    machine, and adding images moves few others.
    """
    samples = sorted(samples, key=_get_natural_sort_key)
    ranks = [hashlib.sha256(f"{seed} {sample.stem}".encode()).digest() for sample in samples]
    target_count = min(max(round(fraction * len(samples)), 1), len(samples) - 1)
    duplicate_pairs, frame_pairs = _find_related_pairs(samples) if group_duplicates else ([], [])
    originals = _label_components(len(samples), duplicate_pairs)
    groups = defaultdict(list)
    for index, first in enumerate(_label_components(len(samples), duplicate_pairs + frame_pairs)):
        groups[first].append(index)

    class_counts = _count_classes(samples)
    chosen: list[int] = []
    eligible_groups = []
    for group in sorted(groups.values(), key=lambda group: min(ranks[i] for i in group)):
        counts = _count_classes(samples[index] for index in group)
        is_needed = 2 * len(group) > len(samples) or counts.items() & class_counts.items()
        if len(group) == 1 or not is_needed:
            eligible_groups.append(group)
        elif tail_count := round(fraction * len(group)):
            # Training needs this sequence, so only its end is held out.
            chosen += (index for index in group if originals[index] >= group[-tail_count])
    for group in eligible_groups:
        if len(group) < 2 * (target_count - len(chosen)):  # It brings the count closer.
            chosen += group
    if not chosen:
        chosen = min(eligible_groups, key=len, default=[*range(len(samples))][-target_count:])
    return {samples[index].stem for index in chosen}


def _find_related_pairs(samples: Sequence[Sample]) -> tuple[list[Pair], list[Pair]]:
    """Return the index pairs of duplicates and of consecutive frames. `samples` are sorted."""
    signatures = compute_signatures(samples)
    counts, boxes = signatures["object_count"], signatures["mean_box"]
    neighbors = [
        (a, b)
        for a, b in pairwise(range(len(samples)))
        if samples[a].size == samples[b].size
        and (counts[a] != counts[b] or np.abs(boxes[a] - boxes[b]).max() <= MAX_FRAME_MOTION)
    ]
    similar = find_similar_annotations(signatures, signatures)
    candidates = [index for index, nearby in similar if len(nearby) > 1]
    add_perceptual_hashes(signatures, samples, [*candidates, *(i for x in neighbors for i in x)])

    duplicate_pairs = [
        (index, int(other))
        for index, matches in find_duplicates(signatures, signatures)
        for other in (matches.min(), matches.max())
    ]
    sources = [sample.path.name.partition(_ROBOFLOW_SEPARATOR) for sample in samples]
    last_copies = {name: index for index, (name, separator, _) in enumerate(sources) if separator}
    duplicate_pairs += [(i, last_copies[x[0]]) for i, x in enumerate(sources) if x[1]]
    hashes = signatures["perceptual_hash"][:, 0].tolist()
    frame_pairs = [
        (a, b)
        for a, b in neighbors
        if hashes[a] and hashes[b] and (hashes[a] ^ hashes[b]).bit_count() <= MAX_FRAME_DISTANCE
    ]
    return duplicate_pairs, frame_pairs


def _label_components(node_count: int, edges: Iterable[Pair]) -> list[int]:
    """Return the lowest index in each node's connected component."""
    parents = list(range(node_count))

    def find_root(node: int) -> int:
        while parents[node] != node:
            parents[node] = parents[parents[node]]
            node = parents[node]
        return node

    for edge in edges:
        low, high = sorted(map(find_root, edge))
        parents[high] = low
    return [find_root(node) for node in range(node_count)]


def _count_classes(samples: Iterable[Sample]) -> Counter[int]:
    return Counter(x.label for sample in samples for x in sample.objects if not x.crowd)


def _get_natural_sort_key(sample: Sample) -> tuple[str, str]:
    """Sort `frame_9` before `frame_10`."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), sample.path.as_posix()), sample.stem
