import pytest
import torch
from torch import nn

from crispseg.model_folder import Int8Plan
from crispseg.models.backbones import vit
from crispseg.models.quantization import WEIGHT_STEPS, quantize
from crispseg.models.weight_compression import compress_weight, decompress_weights
from recipes.coco import vit_quantization
from recipes.coco.vit_quantization import prepare_linear_layers, round_weights


@pytest.fixture(autouse=True)
def disable_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def test_conversion_and_equalization_keep_the_outputs(monkeypatch):
    monkeypatch.setattr(vit, "DEPTH", 1)
    monkeypatch.setattr(vit, "OUTPUT_BLOCKS", (0,))
    monkeypatch.setattr(vit.VisionTransformer, "channels", (32, 128, vit.WIDTH, 256))
    monkeypatch.setattr(vit_quantization, "round_weights", lambda weight, _: weight)
    backbone, image = vit.VisionTransformer().eval(), 255 * torch.rand(1, 64, 96, 3)
    for parameter in backbone.blocks.parameters():
        if parameter.ndim == 1:
            parameter.normal_()
    expected = backbone(image)
    backbone.convert_for_inference()
    prepare_linear_layers(backbone, [image])
    assert backbone.blocks[0].mlp.norm.weight.std() > 0.05
    torch.testing.assert_close(backbone(image), expected, atol=1e-4, rtol=1e-3)


def test_rounding_beats_nearest_and_survives_storage_and_int8():
    layer, inputs = nn.Linear(100, 16), torch.randn(500, 10) @ torch.randn(10, 100)
    weight = layer.weight.clone()
    rounded = round_weights(weight, inputs.T.cov())
    steps = weight.abs().amax(1, keepdim=True) / WEIGHT_STEPS
    nearest = (weight / steps).round() * steps
    assert (inputs @ (rounded - weight).T).norm() < 0.6 * (inputs @ (nearest - weight).T).norm()
    layer.load_state_dict(decompress_weights(compress_weight("weight", rounded)), strict=False)
    quantize(layer, Int8Plan({}, {}, [""]))
    torch.testing.assert_close(layer.weight, rounded)


def test_an_asymmetric_input_spans_its_widened_range_and_keeps_zero():
    layer = nn.Identity()
    quantize(layer, Int8Plan({"": (-0.25, 12.5)}, {}, [], asymmetric_inputs={"": 2}))
    outputs = layer(torch.tensor([-9, 0, 0.12, 20, 99]))
    torch.testing.assert_close(outputs, torch.tensor([-0.5, 0, 0.1, 20, 25]))
