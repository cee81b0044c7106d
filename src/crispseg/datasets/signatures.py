"""Image signatures, which identify a duplicate after renaming, resizing or recompression."""

import hashlib
import math
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import product

import cv2
import numpy as np
from numpy.typing import NDArray

from crispseg.datasets.sample import Sample
from crispseg.errors import CrispsegError
from crispseg.training_images import SIGNATURE_DTYPE

Signatures = NDArray[np.void]

MAX_DUPLICATE_DISTANCE = 32
"""Hamming distance, of 256 bits. Unrelated images differ in about 128."""
BOX_TOLERANCE = 0.008
_THREAD_COUNT = 4  # Each holds one decoded image.


def compute_signatures(samples: Sequence[Sample], read_files: bool = True) -> Signatures:
    """Return signatures without perceptual hashes. The digest of a file not read is 0."""
    signatures = np.zeros(len(samples), SIGNATURE_DTYPE)
    for index, sample in enumerate(samples):
        if read_files:
            signatures["digest"][index] = compute_digest(sample)
        if boxes := [annotation.box for annotation in sample.objects if not annotation.crowd]:
            signatures["object_count"][index] = len(boxes)
            signatures["mean_box"][index] = np.mean(boxes, 0) / (sample.size[::-1] * 2)
    return signatures


def compute_digest(sample: Sample) -> int:
    """Return the first 64 bits of the image file's SHA-256, or 0 if it cannot be read."""
    with suppress(CrispsegError, OSError):
        source = sample.photo()
        content = source if isinstance(source, bytes) else source.read_bytes()
        digest = hashlib.sha256(content)
        digest.update(b"" if sample.page is None else b"page %d" % sample.page)
        return int.from_bytes(digest.digest()[:8])
    return 0


def add_perceptual_hashes(
    signatures: Signatures,
    samples: Sequence[Sample],
    indices: Iterable[int],
    timeout: float = math.inf,
) -> None:
    """Decode the images at `indices` that have no hash yet, for at most `timeout` seconds."""
    hashes, deadline = signatures["perceptual_hash"], time.monotonic() + timeout

    def add_hash(index: int) -> None:
        if not hashes[index].any() and time.monotonic() < deadline:
            with suppress(CrispsegError):  # Callers that need the pixels report this themselves.
                hashes[index] = compute_perceptual_hash(samples[index].pixels())

    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        list(pool.map(add_hash, set(indices)))


def compute_perceptual_hash(image: NDArray[np.uint8]) -> NDArray[np.uint64]:
    """Return the signs of the 16×16 lowest DCT frequencies; the first word has the 8×8 lowest."""
    gray = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY).astype(np.float32)
    spectrum = cv2.dct(cv2.resize(gray, (64, 64), interpolation=cv2.INTER_AREA))[:16, :16]
    # The margin keeps the zero coefficients of a symmetric image from following rounding noise.
    margin = 0.1 * np.abs(spectrum.ravel()[1:]).mean()
    bits = spectrum >= margin
    bits[0, 0] = True  # So that no computed hash is zero.
    return np.packbits(bits.reshape(2, 8, 2, 8).transpose(0, 2, 1, 3)).view("<u8")


def find_similar_annotations(
    queries: Signatures, references: Signatures
) -> Iterator[tuple[int, NDArray[np.intp]]]:
    """Yield each query's index with the references that have its object count and mean box."""
    cell_size = 2 * BOX_TOLERANCE
    boxes = references["mean_box"].astype(np.float64)
    cells = defaultdict(list)
    keys = np.column_stack([references["object_count"], boxes // cell_size]).tolist()
    for index, key in enumerate(keys):
        cells[tuple(key)].append(index)
    arrays = {key: np.array(indices) for key, indices in cells.items()}
    counts = queries["object_count"].tolist()
    for index, box in enumerate(queries["mean_box"].tolist()):
        ranges = ({(x - BOX_TOLERANCE) // cell_size, (x + BOX_TOLERANCE) // cell_size} for x in box)
        if parts := [arrays[key] for key in product([counts[index]], *ranges) if key in arrays]:
            nearby = np.concatenate(parts)
            if len(nearby := nearby[np.abs(boxes[nearby] - box).max(1) <= BOX_TOLERANCE]):
                yield index, nearby


def find_duplicates(
    queries: Signatures, references: Signatures
) -> Iterator[tuple[int, NDArray[np.intp]]]:
    """Yield a query's index with references that are the same file, or a near duplicate.

    A near duplicate has similar annotations as well as a similar hash, since images from a fixed
    camera can differ only in their small objects.
    """
    by_digest = {digest: index for index, digest in enumerate(references["digest"].tolist())}
    for index, digest in enumerate(queries["digest"].tolist()):
        if digest and digest in by_digest:
            yield index, np.array([by_digest[digest]])
    for index, nearby in find_similar_annotations(queries, references):
        query, hashes = queries["perceptual_hash"][index], references["perceptual_hash"][nearby]
        is_near = np.bitwise_count(hashes ^ query).sum(1) <= MAX_DUPLICATE_DISTANCE
        if query.any() and len(matches := nearby[is_near & hashes.any(1)]):
            yield index, matches


def find_duplicate_samples(queries: Sequence[Sample], references: Sequence[Sample]) -> set[int]:
    """Return the indices of `queries` that duplicate a reference. Only candidates are read."""
    sides = queries, references
    signatures = [compute_signatures(samples, read_files=False) for samples in sides]
    file_sizes = [[_get_file_size(sample) for sample in samples] for samples in sides]
    shared_sizes = set(file_sizes[0]) & set(file_sizes[1])
    for samples, rows, others, sizes in zip(
        sides, signatures, signatures[::-1], file_sizes, strict=True
    ):
        for index in (index for index, size in enumerate(sizes) if size in shared_sizes):
            rows["digest"][index] = compute_digest(samples[index])
        add_perceptual_hashes(rows, samples, (i for i, _ in find_similar_annotations(rows, others)))
    return {index for index, _ in find_duplicates(*signatures)}


def _get_file_size(sample: Sample) -> int:
    with suppress(CrispsegError, OSError):
        source = sample.photo()
        return len(source) if isinstance(source, bytes) else source.stat().st_size
    return 0
