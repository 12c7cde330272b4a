"""On which GPUs a layer's input may wait in the host's memory."""

import pytest
import torch

import xpu_core
from ops.helpers import DEVICE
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
