import pytest
import torch
from torch import nn
from torch.nn import functional as F

from crispseg.models.heads.dynamic import DynamicConvs
from crispseg.models.heads.prompted import box_coordinates
from crispseg.models.layers import Conv, fold_norms


@pytest.mark.parametrize(
    ("inputs", "depth", "count"), [(10, 3, 169), (8, 3, 153), (18, 3, 233), (10, 1, 11)]
)
def test_theta_has_the_papers_length(inputs, depth, count):
    assert DynamicConvs(inputs, depth=depth).parameter_count == count


def test_dynamic_convs_equal_plain_convolutions_an_object():
    torch.manual_seed(0)
    features, theta = torch.randn(3, 10, 5, 7), torch.randn(3, 169)
    for got, x, vector in zip(DynamicConvs(10)(features, theta), features, theta, strict=True):
        w1, w2, w3, b1, b2, b3 = vector.split([80, 64, 8, 8, 8, 1])
        x = F.conv2d(x, w1.view(8, 10, 1, 1), b1).relu()
        x = F.conv2d(x, w2.view(8, 8, 1, 1), b2).relu()
        torch.testing.assert_close(got, F.conv2d(x, w3.view(1, 8, 1, 1), b3), atol=1e-4, rtol=1e-4)


def test_box_coordinates_are_one_on_the_box():
    x, y = box_coordinates(torch.tensor([[3.0, 2, 5, 14]]), torch.tensor([[0.0, 0, 8, 16]]), 4)[0]
    assert x[0].tolist() == [-3, -1, 1, 3]
    assert y[:, 0].tolist() == pytest.approx([-1, -1 / 3, 1 / 3, 1])


def test_folding_norms_keeps_the_output():
    torch.manual_seed(0)
    network, maps = nn.Sequential(Conv(3, 4), Conv(4, 4, 4, 2)), 3 * torch.randn(2, 3, 8, 8) + 1
    network(maps)
    before = network.eval()(maps)
    fold_norms(network)
    assert not any(isinstance(module, nn.BatchNorm2d) for module in network.modules())
    torch.testing.assert_close(network(maps), before)
