"""The fused ops through stock Triton's whole compiler for an H100. The driver is a stand-in, so nothing runs."""

from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

import xpu_core_kernels
from ops.helpers import BF16, F32, arguments, every_op, results
from xpu_core_kernels._lib import device as _device
from xpu_core_kernels._ops.linears.few_rows import Norm, Projection, Weight4bit, project, project_gated
from xpu_core_kernels._ops.linears.lora import Adapter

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


@pytest.mark.parametrize("rows", [1, 32])
def test_so_does_a_decoding_step(built, rows):
    def new(*shape, dtype=BF16):
        return torch.empty(shape, dtype=dtype)

    adapter = Adapter(new(8, 1024), new(8192, 8), 1.0, 0.0)
    packed = Weight4bit(new(2**22, dtype=torch.uint8), 8192, 1024, new(16, dtype=F32), new(2**17, dtype=F32), 64, None)
    for weight in (new(8192, 1024), packed):
        layer = Projection(weight, None, adapter)
        project(new(rows, 1024), [layer], norm=Norm(new(1024), 1e-6))
        project_gated(new(rows, 1024), layer, layer)
    cache = new(rows, 2, 300, 256)
    xpu_core_kernels.attention(new(rows, 4, 1, 256), cache, cache, torch.tensor(7))
    assert {"few_rows_project", "few_rows_gated", "attention_scan"} < {kernel.name for kernel in built}
    assert max(kernel.metadata.shared for kernel in built) <= H100.shared_memory_per_block_optin
