"""`CommandList.capture`. No real xpu tensor can be had, so its two halves are tested apart."""

import pytest
import torch

import xpu_core
import xpu_core_kernels
from l0.harness import kernels
from l0.harness.trace import Trace
from xpu_core_kernels._lib import device
from xpu_core_l0 import CommandList
from xpu_core_l0._capture import OnlyTritonLaunches


def test_launches_of_any_origin_go_to_the_list_and_afterwards_to_the_queue(xpu, monkeypatch):
    x, rows = xpu.empty(64), torch.zeros(2, 64)
    # CPU tensors stand in for the fused op's. The simulated GPU never follows their addresses.
    monkeypatch.setattr(torch.Tensor, "is_xpu", True)
    monkeypatch.setitem(device._devices, rows.device, device.Device(torch.device("xpu", 0)))

    def launch_both():
        kernels.add[(7,)](x, x, x, 64, BLOCK=64)
        xpu_core_kernels.softmax(rows)

    launch_both()
    with CommandList() as commands, Trace() as trace:
        with commands.capture():
            launch_both()
        launch_both()
        xpu.synchronize()
        commands.run()
        recorded = [launch.command_list == commands.handle for launch in trace.launches]
    assert (recorded, trace.failures) == ([True, True, False, False], [])
    assert [launch.grid[0] for launch in trace.launches] == [7, 1] * 2


def test_one_list_captures_at_a_time_and_only_our_launcher(xpu):
    with CommandList() as first, CommandList() as second:
        with first.capture(), pytest.raises(xpu_core.LaunchError, match="Another command list"), second.capture():
            pass
        with xpu_core.activate(device="cpu"), pytest.raises(xpu_core.LaunchError, match="this driver"), first.capture():
            pass


def test_an_ops_results_and_temporaries_are_kept_in_both_directions():
    x, weight, kept = torch.randn(6, 64, requires_grad=True), torch.ones(64, requires_grad=True), []
    expected = torch.autograd.grad(torch.nn.functional.rms_norm(x, (64,), weight, 1e-6), (x, weight), x)
    with xpu_core.activate(device="cpu"), OnlyTritonLaunches("cpu", kept):
        y = xpu_core_kernels.rms_norm(x, weight)
        gradients = torch.autograd.grad(y, (x, weight), x)
    torch.testing.assert_close(gradients, expected)
    visible = {tensor.data_ptr() for tensor in (x, weight, y, *gradients)}
    assert {storage.data_ptr() for storage in kept if storage.nbytes()} > visible  # and the partial sums


def test_pytorchs_own_work_is_refused_inside_an_op_too():
    x = torch.randn(64, 6)
    for work in (lambda: x + 1, lambda: xpu_core_kernels.softmax(x.t())):
        with (
            xpu_core.activate(device="cpu"),
            OnlyTritonLaunches("cpu", []),
            pytest.raises(xpu_core.LaunchError, match=r"aten::\w+.* cannot be recorded"),
        ):
            work()
