"""Graphs of xpu tensors."""

import json

import pytest
import torch
from torch.testing import assert_close

import xpu_core
from inductor.helpers import Launches, norm, ours
from l0.harness import machine


def test_the_policys_build_reaches_the_driver_though_the_static_launcher_is_on():
    done = machine.BMG.run("-m", "inductor.on_simulated_gpu", **machine.LAYERS)
    seen = json.loads(done.stdout)
    (kernel,) = seen["report"]["kernels"]
    assert (seen["device_type"], seen["report"]["device"], kernel["origin"]) == ("xpu", "gpu", "inductor")
    assert kernel["default_spill_bytes"] > kernel["spill_bytes"]
    assert seen["loaded"] == [kernel["grf"]] == [256]
    assert seen["launches"] == [[[256, 1, 1], [32 * kernel["num_warps"], 1, 1]]]


@pytest.mark.gpu("xpu")
@pytest.mark.parametrize("mode", [None, "max-autotune"])
def test_training_on_a_physical_intel_gpu(mode):
    seen, inputs = Launches(), [torch.randn(shape, device="xpu", requires_grad=True) for shape in ((512, 4096), 4096)]
    with xpu_core.activate(device="gpu", plugins=[seen]) as runtime:
        output, expected = ours(norm, mode=mode)(*inputs), norm(*inputs)
        gradients = torch.autograd.grad(output.mean(), inputs)
    assert_close([output, *gradients], [expected, *torch.autograd.grad(expected.mean(), inputs)])
    assert seen.named("triton") >= 2
    assert {kernel.target for kernel in runtime.report().kernels} == {runtime.target.name}
