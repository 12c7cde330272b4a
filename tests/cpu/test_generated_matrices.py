"""Generated matrix products, as built for Intel's GPUs, against NumPy."""

import pytest

import xpu_core
from cpu.generated import matrices
from support.sweeps import seeds

pytestmark = pytest.mark.filterwarnings("ignore:tl.make_block_ptr is deprecated")


@pytest.mark.parametrize("seed", seeds((2, 3, 5, 8, 74, 175), 2000))
def test_right_and_within_the_hardwares_rules(seed, tmp_path):
    try:
        matrices.check(seed, tmp_path, check="bounds,block_io")
    except xpu_core.BuildError as error:
        if "result matches ptr type" in error.log and "Coalesce.cpp" in error.log:
            pytest.xfail("Triton 3.3 cannot give a load and a store two layouts of one block pointer")
        if "'tt.trans' op failed to infer returned types" in error.log:
            pytest.xfail("Triton 3.3 cannot lay out this transposed product")
        raise
