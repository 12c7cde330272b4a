"""Generated matrix products, as built for Intel's GPUs, against NumPy."""

import pytest

from cpu.generated import matrices
from support.sweeps import seeds

pytestmark = pytest.mark.filterwarnings("ignore:tl.make_block_ptr is deprecated")


@pytest.mark.parametrize("seed", seeds((2, 3, 5, 8), 2000))
def test_right_and_within_the_hardwares_rules(seed, tmp_path):
    matrices.check(seed, tmp_path, check="bounds,block_io")
