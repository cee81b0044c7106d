import numpy as np
import torch
from transformers import DetrForObjectDetection

from crispseg.hub import fetch
from crispseg.media import read_image
from crispseg.model_folder import DETR, DETR_REVISION
from crispseg.models.detectors.detr import FeedForward, published_detr
from crispseg.models.layers import Normalize
from tests.samples import COFFEE


@torch.no_grad()
def test_our_detr_equals_transformers():
    pixels = torch.from_numpy(np.ascontiguousarray(read_image(COFFEE)[::2, ::2]))[None]
    theirs = DetrForObjectDetection.from_pretrained(fetch(DETR, "config.json", DETR_REVISION))
    expected = theirs.eval()(pixel_values=Normalize()(pixels))
    ours = published_detr()
    scores, boxes = ours.decode(ours.encode(pixels))
    centres, sides = expected.pred_boxes.split(2, -1)
    assert scores.max() > 0.9
    assert (scores - expected.logits.softmax(-1)[..., :-1]).abs().max() < 2e-3
    assert (boxes - torch.cat([centres - sides / 2, centres + sides / 2], -1)).abs().max() < 2e-3


@torch.no_grad()
def test_dropping_idle_units_changes_nothing():
    torch.manual_seed(0)
    block, tokens, busy = FeedForward(), torch.randn(1, 5, 256), torch.rand(2048) < 0.5
    block.fc1.bias[~busy] = -1e3
    before = block(tokens)
    block.keep(busy)
    assert len(block.fc1.weight) == busy.sum()
    torch.testing.assert_close(block(tokens), before)
