"""Model folders with random weights, and photos, for tests that need no learning."""

import cv2
import numpy as np
import torch
from safetensors.torch import save_file
from torch import nn

from crispseg.model_folder import FORMAT_VERSION, SETTINGS_FILE, Trained, write_json
from crispseg.models.networks import make_network
from crispseg.options import ARCHITECTURES
from tests.training.scenes import CLASSES, draw

_RCNN = {"proposals": 8, "box_width": 64, "mask_width": 24, "backbone": "test_resnet"}
_KNOBS = {
    "crisp": {"channels": 64, "judge": False},
    "condinst": {"tower_depth": 1, "branch_depth": 1, "backbone": "test_resnet"},
    "refinemask": _RCNN | {"stages": 2, "dilations": (1,)},
    "maskrcnn": _RCNN,
}


def write_model(path, arch):
    """A model that finds a few objects in any drawn photo."""
    torch.manual_seed(0)
    knobs = {"short_side": 64, "long_side": 96, "channels": 8, "max_objects": 3} | _KNOBS[arch]
    options = ARCHITECTURES[arch](**knobs)
    network = make_network(options, 2, pretrained=arch == "crisp").requires_grad_(False)
    if arch == "condinst":
        network.fcos.classes.bias.zero_()
        network.fcos.box.bias.fill_(1)
        network.fcos.controller.bias.normal_(0.1, 0.3)
    elif arch != "crisp":
        for name, layer in network.named_modules():
            if name.startswith(("fcn.", "head.")) and not isinstance(layer, nn.ModuleList):
                for bias in (
                    x for key, x in layer.named_parameters(recurse=False) if key == "bias"
                ):
                    bias.fill_(0.1)
    write_json(path / SETTINGS_FILE, Trained(FORMAT_VERSION, arch, CLASSES, (7, 9), options, 0.1))
    save_file(network.state_dict(), path / "model.safetensors")
    return path


def photos():
    """Two wide ones, and a tall one between them."""
    return [draw(0)[0], cv2.transpose(draw(1)[0]), draw(2)[0]]


def assert_same(found, expected, iou=0.99, gap=1e-3):
    assert found.labels.tolist() == expected.labels.tolist()
    np.testing.assert_allclose(found.scores, expected.scores, atol=gap)
    np.testing.assert_allclose(found.boxes, expected.boxes, atol=100 * gap)
    assert all(a.iou(b) >= iou for a, b in zip(found.masks, expected.masks, strict=True))
