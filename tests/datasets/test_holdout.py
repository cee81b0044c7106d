"""Duplicate detection, and the automatic validation split."""

import hashlib

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from crispseg.datasets.holdout import choose_val_stems
from crispseg.datasets.signatures import (
    BOX_TOLERANCE,
    find_duplicate_samples,
    find_similar_annotations,
)
from crispseg.training_images import SIGNATURE_DTYPE
from tests.textures import make_texture, write_textured_sample


def write_clip(directory, seed, frame_count, label=0):
    """Frames of a camera that pans by two pixels per frame."""
    scene = make_texture(seed, (120, 160 + 2 * frame_count))
    return [
        write_textured_sample(
            directory / f"clip{seed}_{index}.png",
            scene[:, 2 * index : 2 * index + 160],
            left=100 - 2 * index,
            label=label,
        )
        for index in range(frame_count)
    ]


def test_distinct_images_are_split_by_name_alone(tmp_path):
    samples = [write_textured_sample(tmp_path / f"{i}.png", make_texture(i)) for i in range(20)]
    ranked = sorted(map(str, range(20)), key=lambda x: hashlib.sha256(f"0 {x}".encode()).digest())
    assert choose_val_stems(samples, 0, 0.2) == set(ranked[:4])


@pytest.mark.parametrize(("suffix", "scale"), [(".png", 1), (".jpg", 1), (".jpg", 0.5)])
def test_duplicates_stay_in_one_split(tmp_path, suffix, scale):
    samples = []
    for index in range(10):
        image = make_texture(index)
        copy = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        samples.append(write_textured_sample(tmp_path / f"a{index}.png", image))
        samples.append(write_textured_sample(tmp_path / f"b{index}{suffix}", copy))
    for seed in range(3):
        stems = choose_val_stems(samples, seed, 0.2)
        assert (len(stems), len({stem[1:] for stem in stems})) == (4, 2)


def test_roboflow_augmentations_stay_in_one_split(tmp_path):
    paths = [tmp_path / f"{i // 3}_jpg.rf.{i:x}.png" for i in range(15)]
    samples = [write_textured_sample(path, make_texture(i)) for i, path in enumerate(paths)]
    stems = choose_val_stems(samples, 0, 0.2)
    assert (len(stems), len({stem[0] for stem in stems})) == (3, 1)


def test_each_clip_stays_in_one_split(tmp_path):
    samples = [sample for seed in range(5) for sample in write_clip(tmp_path, seed, 12)]
    stems = choose_val_stems(samples, 0, 0.2)
    assert (len(stems), len({stem.split("_")[0] for stem in stems})) == (12, 1)


def test_a_sequence_that_training_needs_holds_out_only_its_end(tmp_path):
    clips = [write_clip(tmp_path, label, 15, label) for label in range(3)]
    assert choose_val_stems(clips[0], 0, 0.2) == {"clip0_12", "clip0_13", "clip0_14"}
    expected = {sample.stem for clip in clips for sample in clip[-3:]}
    assert choose_val_stems([sample for clip in clips for sample in clip], 0, 0.2) == expected


def test_identical_images_still_give_two_splits(tmp_path):
    samples = [write_textured_sample(tmp_path / f"{i}.png", make_texture(0)) for i in range(5)]
    assert choose_val_stems(samples, 0, 0.2) == {"4"}


def test_a_fixed_camera_with_other_objects_gives_no_duplicates(tmp_path):
    samples = []
    for left in (20, 60):
        image = make_texture(0)
        image[30:32, left : left + 2] = 0
        samples.append(write_textured_sample(tmp_path / f"{left}.png", image, left))
    assert find_duplicate_samples(samples[:1], samples[1:]) == set()


def test_the_same_file_is_a_duplicate_whatever_its_annotations(tmp_path):
    samples = [write_textured_sample(tmp_path / f"{x}.png", make_texture(0), x) for x in (20, 60)]
    assert find_duplicate_samples(samples[:1], samples[1:]) == {0}


@given(st.integers(0, 2**32))
def test_the_annotation_index_equals_a_full_comparison(seed):
    rng, signatures = np.random.default_rng(seed), np.zeros(30, SIGNATURE_DTYPE)
    signatures["object_count"] = rng.integers(2, size=30)
    signatures["mean_box"] = rng.random() + 0.02 * rng.random((30, 4))
    boxes, counts = signatures["mean_box"].astype(float), signatures["object_count"]
    is_similar = np.abs(boxes[:, None] - boxes).max(2) <= BOX_TOLERANCE
    expected = np.argwhere(is_similar & (counts[:, None] == counts)).tolist()
    matches = find_similar_annotations(signatures, signatures)
    assert sorted([index, other] for index, others in matches for other in others) == expected
