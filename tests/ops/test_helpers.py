"""The accuracy rule itself, where PyTorch's float16 overflows."""

from math import inf, nan

import pytest
import torch

from ops.helpers import F16, assert_accurate


def hold(ours, pytorch, exact):
    narrow = (torch.tensor([1.0, each], dtype=F16) for each in (ours, pytorch))
    assert_accurate(*narrow, torch.tensor([1.0, exact], dtype=torch.float64))


@pytest.mark.parametrize(
    ("ours", "pytorch", "exact"), [(inf, inf, 300), (300, inf, 300), (300, nan, 300), (inf, nan, 1e6)]
)
def test_we_may_give_pytorchs_value_or_the_exact_one(ours, pytorch, exact):
    hold(ours, pytorch, exact)


@pytest.mark.parametrize(
    ("ours", "pytorch", "exact"),
    [(0, inf, 300), (nan, inf, 300), (-inf, inf, 300), (310, nan, 300), (65504, inf, 1e6), (0, 5, inf)],
)
def test_and_nothing_else(ours, pytorch, exact):
    with pytest.raises(AssertionError):
        hold(ours, pytorch, exact)
