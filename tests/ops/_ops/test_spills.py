"""Every kernel builds with no spill, for every chip. The two that always run are one of each register size."""

import pytest

from ops.helpers import BF16, F16, F32, every_dtype
from ops.spills import check_model_widths, check_options, check_other_widths
from xpu_core._model.chips import KNOWN_TARGETS

ALWAYS = {"bmg": (BF16,), "arl-h": (F16,)}
CASES = [
    pytest.param(name, dtype, id=f"{name}-{dtype}", marks=() if dtype in ALWAYS.get(name, ()) else pytest.mark.slow)
    for name in KNOWN_TARGETS
    for dtype in (F32, BF16, F16)
]


@pytest.mark.parametrize(("target", "dtype"), CASES)
def test_no_kernel_spills_or_needs_more_than_128_registers(target, dtype):
    check_model_widths(target, dtype)


@pytest.mark.slow
@every_dtype
@pytest.mark.parametrize("target", KNOWN_TARGETS)
def test_nor_at_narrow_or_ragged_widths(target, dtype):
    check_other_widths(target, dtype)


@pytest.mark.slow
@every_dtype
@pytest.mark.parametrize("target", KNOWN_TARGETS)
def test_nor_with_the_options_that_models_need(target, dtype):
    check_options(target, dtype)
