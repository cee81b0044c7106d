import torch
from hypothesis import given
from hypothesis import strategies as st

from crispseg.models.quantization import WEIGHT_STEPS, balanced_round


@given(st.integers(1, 60), st.integers(0, 999))
def test_rounding_errors_cancel_in_each_row(length, seed):
    values = WEIGHT_STEPS * torch.rand(5, length, generator=torch.Generator().manual_seed(seed))
    rounded = balanced_round(values)
    assert torch.equal(rounded, rounded.round())
    assert (rounded - values).abs().max() < 1
    assert (rounded - values).sum(1).abs().max() < 0.501
