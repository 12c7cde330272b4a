"""The fused ops through stock Triton's whole compiler for an H100. The driver is a stand-in, so nothing runs."""

from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

import xpu_core_kernels
from ops.helpers import BF16, F32, arguments, every_op, results
from xpu_core_kernels._lib import device as _device

H100 = SimpleNamespace(multi_processor_count=132, shared_memory_per_block_optin=232448)
DRIVER = SimpleNamespace(
    get_current_target=lambda: GPUTarget("cuda", 90, 32),
    get_current_device=lambda: "stand-in",
    get_current_stream=lambda device: 0,
)


@pytest.fixture
def built(monkeypatch, tmp_path):
    def build(kernel, programs, tile, *arguments):
        kernels.append(kernel.warmup(*(each for group in arguments for each in group), grid=(1,), num_warps=tile.warps))

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda where: H100)
    kernels, device, drivers = [], _device.Device(torch.device("cuda")), triton.runtime.driver
    device.launch = build
    monkeypatch.setitem(_device._devices, torch.device("cpu"), device)
    before = dict(vars(drivers))
    drivers.set_active(DRIVER)
    yield kernels
    vars(drivers).update(before)


@every_op
@pytest.mark.parametrize(("width", "dtype"), [(100, F32), (4096, BF16), (65536, BF16)], ids=str)
def test_both_directions_build_within_the_shared_memory(built, op, width, dtype):
    results(getattr(xpu_core_kernels, op), arguments(op, 2, width, dtype))
    assert len(built) >= 2
    assert all(kernel.asm["cubin"] for kernel in built)
    assert max(kernel.metadata.shared for kernel in built) <= H100.shared_memory_per_block_optin
