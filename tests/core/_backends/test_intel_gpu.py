"""The policies on a physical Intel GPU. `nox -s hardware` runs these."""

import pytest
import torch

import xpu_core
from support.kernels import add, run_norm

pytestmark = pytest.mark.gpu("xpu")


@pytest.mark.parametrize("policy", ["spill", "fit", "measure"])
@pytest.mark.parametrize("launcher", ["auto", "triton"])
def test_a_spilling_kernel_gives_the_right_result(policy, launcher, tmp_path):
    with xpu_core.activate(device="gpu", policy=policy, launcher=launcher, cache_dir=tmp_path) as runtime:  # noqa: SIM117
        with torch.device("xpu"):
            run_norm(16384, rows=512)
    (record,) = runtime.report().kernels
    assert record.default_spill_bytes > 0
    assert len(record.trials) > 1


def test_launches_keep_their_order_among_pytorchs_own():
    x, ones = torch.zeros(1 << 20, device="xpu"), torch.ones(1 << 20, device="xpu")
    with xpu_core.activate(device="gpu"):
        for _ in range(20):
            add[(1024,)](x, ones, x, 1 << 20, 1024)
            x.mul_(2)
    assert x.unique().tolist() == [2**21 - 2]
