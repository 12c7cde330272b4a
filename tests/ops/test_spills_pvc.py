import pytest

from ops.helpers import every_dtype
from ops.spills import check_model_widths, check_other_widths


@every_dtype
def test_no_kernel_spills_at_128_registers(dtype):
    check_model_widths("pvc", dtype)


@pytest.mark.slow
@every_dtype
def test_nor_at_narrow_or_ragged_widths(dtype):
    check_other_widths("pvc", dtype)
