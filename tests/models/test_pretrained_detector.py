import numpy as np
import pytest
import torch
import transformers

from crispseg.models.detectors.pretrained import PretrainedDetector
from tests.inference.test_detectors import tiny_yolos


@pytest.mark.parametrize("size", [(40, 120), (120, 40)])
@pytest.mark.parametrize("family", ["Yolos", "Detr", "RTDetr"])
def test_boxes_are_relative_to_the_unpadded_image(family, size, tmp_path):
    """The network predicts the processor's own training target, so the input box must return."""
    network, _ = tiny_yolos()
    processor = getattr(transformers, f"{family}ImageProcessor")(
        size={"max_height": 96, "max_width": 96}, do_pad=True, pad_size={"height": 96, "width": 96}
    )
    network.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    image = np.zeros((*size, 3), np.uint8)
    annotation = {"bbox": [10, 5, 20, 30], "category_id": 1, "area": 600}
    inputs = processor(image, {"image_id": 0, "annotations": [annotation]}, return_tensors="pt")
    detector = PretrainedDetector(tmp_path, "padded", "cpu")

    def predict_target(**_):
        logits = torch.tensor([[[-9.0, 9, -9, -9]]])
        return transformers.utils.ModelOutput(
            logits=logits, pred_boxes=inputs["labels"][0]["boxes"][None]
        )

    detector.network.forward = predict_target
    boxes, _, _ = detector(image, 0.5)
    np.testing.assert_allclose(boxes * (size[::-1] * 2), [[10, 5, 30, 35]], atol=0.01)
