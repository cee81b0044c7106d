import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from crispseg import Instances, Mask
from crispseg.inference.suppression import CONTAINMENT_THRESHOLD, apply_mask_nms
from tests.stubs import Blobs, blob_model

SIZE = (40, 40)


def make_instances(boxes, labels):
    """Return rectangular masks by descending score."""
    masks = [Mask.from_crop(np.ones((d - b, c - a)), b, a, SIZE) for a, b, c, d in boxes]
    return Instances(boxes, np.linspace(0.9, 0.6, len(masks)), labels, masks, Blobs.classes, SIZE)


def test_a_model_of_any_architecture_drops_nested_masks_of_one_class():
    boxes = [(0, 0, 20, 20), (2, 2, 8, 8), (10, 10, 15, 15), (15, 0, 35, 20), (0, 0, 40, 40)]

    class NestedMasks(Blobs):
        def __call__(self, *_):
            return make_instances(boxes, [0, 0, 1, 0, 0])

    predictions = blob_model(NestedMasks()).predict(np.zeros(SIZE, np.uint8))
    assert [mask.box for mask in predictions.masks] == [boxes[0], boxes[2], boxes[3]]


def test_a_nested_mask_can_be_demoted_but_a_duplicate_is_dropped():
    boxes = [(0, 0, 20, 20), (0, 0, 20, 19), (2, 2, 8, 8), (25, 0, 35, 20)]
    instances = make_instances(boxes, [0] * 4)
    demoted = apply_mask_nms(instances, nested_score_factor=0.5)
    assert [mask.box for mask in demoted.masks] == [boxes[0], boxes[2], boxes[3]]
    np.testing.assert_allclose(demoted.scores, [0.9, 0.35, 0.6])
    assert len(apply_mask_nms(instances, nested_score_factor=0.5, min_score=0.4)) == 2


@given(st.integers(0, 10**6), st.integers(0, 25))
def test_mask_nms_equals_the_dense_reference(seed, count):
    rng = np.random.default_rng(seed)
    corners = rng.integers(0, 20, (count, 2))
    boxes = np.hstack([corners, corners + rng.integers(0, 20, (count, 2))])
    instances = make_instances(boxes, rng.integers(0, 2, count))
    arrays, expected = [mask.to_array() for mask in instances.masks], []
    for index, array in enumerate(arrays):
        others = [arrays[x] for x in expected if instances.labels[x] == instances.labels[index]]
        if array.any() and all(
            (array & x).sum() <= CONTAINMENT_THRESHOLD * min(array.sum(), x.sum()) for x in others
        ):
            expected.append(index)
    assert apply_mask_nms(instances).scores.tolist() == instances.scores[expected].tolist()
