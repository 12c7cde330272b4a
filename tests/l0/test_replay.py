"""`record` on the simulated GPU, with SYCL's real graphs behind a stand-in for `torch.xpu.XPUGraph`."""

import pytest
import torch

import xpu_core
from l0.harness import kernels
from l0.harness.trace import Trace


def test_a_step_is_recorded_in_a_graph_and_replayed_with_no_launch(xpu):
    x, y, calls = xpu.empty(64), xpu.empty(64), []

    def step():
        calls.append(1)
        for programs in range(1, 11):
            kernels.add[(programs,)](x, x, y, 48, 64)
            xpu.copy(x, y)  # as one of PyTorch's operators

    with Trace() as trace:
        step()
        plain = [(each.kind, each.grid, each.arguments) for each in trace.commands if each.kind != "barrier"]
        replay = xpu_core.record(step)
        assert replay.problem is None
        xpu.synchronize()
    recorded = [each for each in trace.commands if each.kind != "barrier"][-20:]
    assert [(each.kind, each.grid, each.arguments) for each in recorded] == plain
    assert recorded[0].command_list != trace.launches[0].command_list
    calls.clear()
    with Trace() as trace:
        replay()
        xpu.synchronize()
    assert (calls, trace.launches, trace.failures) == ([], [], [])
    assert trace.calls["zeCommandQueueExecuteCommandLists"] in (1, 2)  # for twenty commands and the wait


def test_a_step_that_waits_for_the_queue_runs_plainly(xpu):
    x = xpu.empty(64)

    def step():
        kernels.add[(1,)](x, x, x, 64, 64)
        if xpu.current[0] is not default:
            raise RuntimeError("wait cannot be called for a queue which is recording")  # as PyTorch passes it on

    default = xpu.current[0]
    with pytest.warns(RuntimeWarning, match="its capture failed: wait cannot"):
        replay = xpu_core.record(step)
    with Trace() as trace:
        replay()
    assert len(trace.launches) == 1


def test_a_pytorch_without_graphs_says_to_upgrade(xpu, monkeypatch):
    monkeypatch.delattr(torch.xpu, "XPUGraph")
    with pytest.warns(RuntimeWarning, match="Upgrade it to 2.11"):
        xpu_core.record(lambda: None)
