from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import structs

from crispseg.options import Options
from crispseg.training.batches import Order
from crispseg.training.examples import Examples
from crispseg.training.schedule import Schedule
from crispseg.training.suggestions import from_data, from_means
from tests.training.scenes import STILL, annotation, write_sample


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    return write_sample(tmp_path_factory.mktemp("photo") / "a.png", 0)


@given(st.integers(0, 9999), st.sampled_from([48, 96, 160]), st.sampled_from([0, 64, 160]))
def test_masks_and_boxes_move_with_the_pixels(sample, seed, side, crop):
    examples = Examples([sample], Options(short_side=side), Schedule(crop=crop), 0)
    example = examples[0, seed]
    red, _, blue = example.pixels.astype(int).transpose(2, 0, 1)
    for label, box, mask in zip(example.labels, example.boxes, example.masks, strict=True):
        lead = blue - red if label else red - blue
        coloured, drawn = lead > lead.max() / 2, mask.to_array()
        assert (coloured & drawn).sum() / (coloured | drawn).sum() > 0.85
        assert abs(box - mask.box).max() < 3


def test_without_augmentation_an_example_is_the_sample(sample):
    example = Examples([sample], Options(short_side=96), Schedule(**STILL), 0)[0, 5]
    assert (example.pixels == sample.pixels()).all()
    assert example.masks == [found.mask() for found in sample.objects]


def test_the_cache_changes_no_example(sample):
    cached, fresh = (Examples([sample], Options(short_side=64), Schedule(), n) for n in (2**20, 0))
    for seed in (1, 2):
        assert (cached[0, seed].pixels == fresh[0, seed].pixels).all()
    assert (len(cached._cache), len(fresh._cache)) == (1, 0)


def test_a_crowd_is_ignored_and_a_box_alone_has_no_mask(sample):
    disc, wedge = sample.objects
    objects = [structs.replace(disc, crowd=True), structs.replace(wedge, shape=None)]
    changed = structs.replace(sample, objects=objects)
    example = Examples([changed], Options(short_side=96), Schedule(**STILL), 0)[0, 0]
    assert (example.ignored == disc.mask().to_array()).all()
    assert (example.boxes.tolist(), example.masks[0].area) == ([list(wedge.box)], 0)


@given(st.integers(1, 30), st.integers(1, 9), st.integers(1, 4), st.integers(1, 3))
def test_an_epoch_shows_every_photo_to_some_process(photos, batch, device_batch, processes):
    schedule, seen = Schedule(batch=batch, device_batch=device_batch), []
    for rank in range(processes):
        order = Order(photos, schedule, rank, processes)
        passes = list(islice(order.keys(0), order.steps_an_epoch * order.parts))
        assert max(map(len, passes)) <= device_batch
        seen += [key for keys in passes for key in keys]
        later = list(islice(order.keys(0), 3 * order.parts, 3 * order.parts + 2))
        assert later == list(islice(order.keys(3), 2))
    assert {index for index, _ in seen} == set(range(photos))
    assert len(set(seen)) == len(seen)


def test_small_and_many_objects_raise_the_size_and_the_caps(sample):
    def suggest(*samples, gpu=False):
        return from_data(samples, Options(), None, gpu)

    dots = [annotation(0, np.ones((4, 4)))] * 150
    crowded = structs.replace(sample, size=(1000, 1000), objects=dots)
    assert suggest(sample)["short_side"] == 320
    assert suggest(crowded) == {
        "scales": [0.33, 0.42, 0.54, 0.68, 0.87, 1.1],
        "short_side": 768,
        "long_side": 1306,
        "crop": 256,
        "focus": 0.75,
        "cached_steps": 1,
        "max_objects": 200,
        "proposals": 750,
    }
    assert suggest(structs.replace(crowded, size=(400, 400)))["short_side"] == 512
    large = structs.replace(crowded, objects=[annotation(0, np.ones((700, 9)))] * 50)
    assert [suggest(crowded, large, gpu=gpu)["crop"] for gpu in (False, True)] == [320, 672]


def test_a_gpu_or_more_time_unfreezes():
    means = [(5, False), (60, False), (5, True)]
    schedules = [Schedule(**from_means(Schedule(minutes=n), gpu)) for n, gpu in means]
    assert [schedule.frozen_stages for schedule in schedules] == [2, 0, 0]


@given(st.integers(0, 9999))
def test_a_crop_that_aims_at_an_object_holds_it_whole(sample, seed):
    alone = structs.replace(sample, objects=sample.objects[:1])
    schedule = Schedule(crop=96, focus=1, scales=(1,), stretch=0)
    (mask,) = Examples([alone], Options(short_side=144), schedule, 0)[0, seed].masks
    assert mask.area == pytest.approx(1.5**2 * alone.objects[0].area, rel=0.03)


def test_blur_changes_a_share_of_the_photos_and_no_label(sample):
    sharp, soft = (Examples([sample], Options(), Schedule(blur=x), 2**20) for x in (0, 0.3))
    pairs = [(sharp[0, seed], soft[0, seed]) for seed in range(60)]
    assert all(a.masks == b.masks and (a.boxes == b.boxes).all() for a, b in pairs)
    assert 10 < sum((a.pixels != b.pixels).any() for a, b in pairs) < 26
