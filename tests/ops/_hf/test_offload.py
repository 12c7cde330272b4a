"""On which GPUs a layer's input may wait in the host's memory."""

import pytest
import torch

import xpu_core
from ops.helpers import DEVICE
from xpu_core_kernels._hf.memory import offload
from xpu_core_kernels._hf.memory.offload import can_park

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="emulation needs a machine with no GPU")


@pytest.mark.parametrize(("target", "parks"), [("bmg", True), ("lnl", False)])
def test_an_integrated_gpu_keeps_its_inputs(target, parks):
    with xpu_core.activate(target=target, emulate_xpu=True):
        assert can_park(torch.zeros(4, device="xpu")) == parks


def test_a_pytorch_without_xpu_graphs_can_be_asked_for_a_capture(monkeypatch):
    with xpu_core.activate(target="bmg", emulate_xpu=True), monkeypatch.context() as patch:
        patch.delattr(torch.xpu, "is_current_stream_capturing")
        assert can_park(torch.zeros(4, device="xpu"))


def lost(self, target, source):
    target.zero_()
    return lambda: None


def refused(self, target, source):
    raise RuntimeError("no pinned memory")


@pytest.mark.parametrize(("copy", "message"), [(lost, "came back changed"), (refused, "no pinned memory")])
def test_a_gpu_whose_trial_copy_goes_wrong_keeps_its_inputs(monkeypatch, request, copy, message):
    offload._comes_back_whole.cache_clear()
    request.addfinalizer(offload._comes_back_whole.cache_clear)
    monkeypatch.setattr(offload.Parked, "_copy", copy)
    with xpu_core.activate(target="bmg", emulate_xpu=True), pytest.warns(UserWarning, match=message):
        assert not can_park(torch.zeros(4, device="xpu"))
