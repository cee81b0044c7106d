from unittest.mock import Mock

import numpy as np
import pytest
from safetensors.torch import save_file
from torch import nn

from crispseg.errors import CrispsegError
from crispseg.inference.runtimes import Runtime
from crispseg.model_folder import FORMAT_VERSION, Trained, TrainedFolder
from crispseg.models.networks import make_network
from crispseg.options import MaskRcnnOptions
from crispseg.training import conversion_check
from crispseg.training.conversion_check import check_compiled_backbone


class Backbone(nn.Module):
    def __init__(self, get_output_height):
        super().__init__()
        self.get_output_height = get_output_height

    def forward(self, image):
        return [image[:, : self.get_output_height(image.shape[1])].float()]


@pytest.mark.parametrize(
    ("get_output_height", "cause"),
    [
        (lambda height: 8 if height % 64 else 16, "differ from PyTorch's"),
        (lambda height: int(height) // 2, "input height or width"),
    ],
)
def test_a_backbone_that_compiles_wrongly_is_refused(monkeypatch, get_output_height, cause):
    monkeypatch.setattr(
        conversion_check, "make_backbone", lambda *_, **__: Backbone(get_output_height)
    )
    for _ in range(2):  # A failure is not cached.
        with pytest.raises(CrispsegError, match=f"'stub' does not compile correctly: .*{cause}"):
            check_compiled_backbone("stub")


def test_a_backbone_that_passed_is_not_converted_again(monkeypatch):
    make_backbone = Mock(return_value=Backbone(lambda height: height))
    monkeypatch.setattr(conversion_check, "make_backbone", make_backbone)
    for name in "first", "second", "first":
        check_compiled_backbone(name)
    assert [call.args[0] for call in make_backbone.call_args_list] == ["first", "second"]


def test_mobilevit_is_refused():
    with pytest.raises(CrispsegError, match="operations depend on its input size"):
        check_compiled_backbone("mobilevit_xxs")


def test_a_stored_mobilevit_model_gives_features_of_the_right_size(tmp_path):
    options = MaskRcnnOptions(backbone="mobilevit_xxs", channels=8)
    save_file(make_network(options, 1).state_dict(), tmp_path / "model.safetensors")
    source = TrainedFolder(tmp_path, Trained(FORMAT_VERSION, "maskrcnn", ("a",), (1,), options))
    graph = Runtime("cpu", "float32").load(source, "image")
    assert graph(np.zeros((1, 96, 160, 3), np.uint8))[-1].shape == (1, 3, 5, 8)
