import numpy as np
import pytest
import torch
import transformers

import crispseg
from crispseg.inference.detectors import Detections
from crispseg.media import read_image
from tests.samples import COFFEE

NAMES = {0: "N/A", 1: "gear", 2: "cup"}


def tiny_yolos():
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.YolosConfig(
        **sizes, num_hidden_layers=1, num_detection_tokens=6, image_size=[64, 64], id2label=NAMES
    )
    processor = transformers.YolosImageProcessor(size={"shortest_edge": 64, "longest_edge": 96})
    return transformers.YolosForObjectDetection(config), processor


def tiny_rt_detr():
    backbone = transformers.RTDetrResNetConfig(
        embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4, out_indices=[2, 3, 4]
    )
    config = transformers.RTDetrConfig(
        backbone_config=backbone,
        encoder_in_channels=[8] * 3,
        decoder_in_channels=[32] * 3,
        encoder_hidden_dim=32,
        d_model=32,
        decoder_layers=1,
        num_queries=6,
        id2label=NAMES,
    )
    processor = transformers.RTDetrImageProcessor(size={"height": 64, "width": 64})
    return transformers.RTDetrForObjectDetection(config), processor


def saved(make, folder):
    torch.manual_seed(0)
    network, processor = make()
    network.save_pretrained(folder)
    processor.save_pretrained(folder)
    return network.eval(), processor


@pytest.mark.parametrize("make", [tiny_yolos, tiny_rt_detr])
def test_another_detectors_boxes_and_names_come_through(make, tmp_path):
    network, processor = saved(make, tmp_path)
    with torch.no_grad():
        outputs = network(**processor(read_image(COFFEE), return_tensors="pt"))
    (raw,) = processor.post_process_object_detection(outputs, 0, [(400, 600)])
    model = crispseg.load(detector=tmp_path, device="cpu")
    found = model.predict(COFFEE, conf=0)
    assert (model.classes, model.category_ids) == (("gear", "cup"), (1, 2))
    assert len(found)
    boxes = raw["boxes"].numpy().clip(0, (600, 400, 600, 400))
    for box, name in zip(found.boxes, found.names, strict=True):
        same = np.abs(boxes - box).max(1) < 0.1
        assert name in {NAMES[label] for label in raw["labels"].numpy()[same]}


def test_mobilenets_head_outlines_the_cup_even_past_a_short_box(model, tmp_path):
    expected = model.predict(COFFEE, classes="cup").masks[0]
    left, top, right, bottom = expected.box
    box = np.array([[left, top, right - 10, bottom]], np.float32) / np.float32([600, 400] * 2)
    saved(tiny_yolos, tmp_path)
    other = crispseg.load(detector=tmp_path, device="cpu")
    other._pipeline.detector._detector = lambda *_: (box, np.ones(1, np.float32), np.array([2]))
    (mask,) = other.predict(COFFEE).masks
    assert mask.iou(expected) > 0.9
    assert mask.box[2] > right - 5


def test_a_checkpoint_without_a_detection_head_is_refused(tmp_path):
    network, processor = tiny_yolos()
    network.vit.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    with pytest.raises(crispseg.CrispsegError, match="not a whole detector"):
        crispseg.load(detector=tmp_path, device="cpu")


def test_one_object_found_twice_comes_out_once(model, monkeypatch):
    detect = type(model._pipeline.detector).__call__

    def twice(*arguments):
        found = detect(*arguments)
        columns = (found.boxes, found.scores, found.labels)
        doubled = (np.concatenate([column] * 2) for column in columns)
        return Detections(*doubled, found.maps, found.photo)

    expected = model.predict(COFFEE).names.tolist()
    monkeypatch.setattr(type(model._pipeline.detector), "__call__", twice)
    assert model.predict(COFFEE).names.tolist() == expected
