"""Every kernel builds with no spill, for every chip. The three that always run are one of each register design."""

import pytest

from ops.helpers import every_dtype
from ops.spills import check_model_widths, check_other_widths
from xpu_core._chips import KNOWN_TARGETS

ALWAYS = ("bmg", "arl-h", "ptl")


@every_dtype
@pytest.mark.parametrize(
    "target", [name if name in ALWAYS else pytest.param(name, marks=pytest.mark.slow) for name in KNOWN_TARGETS]
)
def test_no_kernel_spills_or_needs_more_than_128_registers(target, dtype):
    check_model_widths(target, dtype)


@pytest.mark.slow
@every_dtype
@pytest.mark.parametrize("target", KNOWN_TARGETS)
def test_nor_at_narrow_or_ragged_widths(target, dtype):
    check_other_widths(target, dtype)
