"""Right answers from a real triton-xpu, on the CPU device, with builds for pvc."""

import gc
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.cache import get_override_manager

import xpu_core
from l0.harness import kernels


@pytest.fixture(autouse=True)
def runtime():
    with xpu_core.activate(device="cpu", target="pvc") as runtime:
        yield runtime


@pytest.mark.parametrize(("options", "registers"), [({}, 256), ({"grf_mode": "128"}, 128), ({"grf_mode": 256}, 256)])
def test_a_spilling_kernel_is_right_in_the_mode_that_it_should_have(options, registers):
    x, weight = torch.randn(3, 4001), torch.randn(4001)
    out = torch.empty_like(x)
    kernel = kernels.norm[(3,)](x, weight, out, 4001, 4001, 1e-6, 4096, **options)
    torch.testing.assert_close(out, torch.nn.functional.rms_norm(x, (4001,), weight, 1e-6))
    assert kernel.n_regs == registers
    assert f"-cl-intel-{registers}-GRF" in kernel.metadata.build_flags


@triton.jit
def scalars(out, flag, big, optional, one):
    tl.store(out, tl.where(flag, big, -big) * one)


def test_booleans_wide_integers_and_constants():
    out = torch.zeros(1, dtype=torch.int64)
    for flag in (True, False, True):
        scalars[(1,)](out, flag, 2**40 + 1, None, 1)
        assert out.item() == (2**40 + 1) * (1 if flag else -1)


def test_a_bound_kernel_stays_loaded_and_right():
    x, y, out = torch.randn(100), torch.randn(100), torch.empty(100)
    with xpu_core.activate():
        launch = xpu_core.bind(kernels.add, x, x, out, 100, BLOCK=64)
    gc.collect()
    launch((2,), x, y, out, 100)
    assert torch.equal(out, x + y)


def test_autotuning_runs():
    x, out = torch.randn(100), torch.empty(100)
    configs = [triton.Config({"BLOCK": 128}, num_warps=warps) for warps in (1, 4)]
    triton.autotune(configs, key=["n"])(kernels.add)[(1,)](x, x, out, 100)
    assert torch.equal(out, x + x)


def test_a_float32_product_builds():
    a, b = torch.randn(2, 64, 64).bfloat16().float()  # values that tf32 holds exactly
    out = torch.zeros(64, 64)
    kernels.tile_product[(1,)](a, b, out)
    torch.testing.assert_close(out[:32, :32], a[:32, :32] @ b[:32, :32])


@triton.jit
def uses_features(x, out, counts, n):
    """Masked accesses, 16-bit arithmetic and atomics, and 8-bit floats: each has an instruction on some GPU."""
    at = tl.arange(0, 64)
    values = tl.load(x + at, at < n, 0.0)
    tl.store(out + at, (values * values).to(tl.float8e5).to(tl.float32), at < n)
    tl.atomic_add(counts + at % 2, tl.full((64,), 1, tl.float16), at < n)


@pytest.mark.parametrize("target", ["bmg", "cri", "mtl"])
def test_what_a_gpu_has_instructions_for_builds_for_it_and_is_right_on_the_cpu(target):
    x, out, counts = torch.randint(-2, 3, (64,)).bfloat16(), torch.zeros(64), torch.zeros(2, dtype=torch.float16)
    with xpu_core.activate(target=target):
        uses_features[(1,)](x, out, counts, 50)
    assert (out.tolist(), counts.tolist()) == ((x * x)[:50].tolist() + [0] * 14, [25, 25])


@triton.jit
def rounds_correctly(x, roots, quotients):
    at = tl.arange(0, 512)
    values = tl.load(x + at)
    tl.store(roots + at, tl.sqrt_rn(values))
    tl.store(quotients + at, tl.div_rn(values, tl.load(x + 511 - at)))


def test_exact_roots_and_quotients_are_exact():
    x, (roots, quotients) = torch.rand(512) * 100, torch.empty(2, 512)
    rounds_correctly[(1,)](x, roots, quotients)
    assert torch.equal(roots, x.double().sqrt().float())
    assert torch.equal(quotients, (x.double() / x.flip(0)).float())


REVERSAL = """target triple = "spir64-unknown-unknown"
define spir_kernel void @reverse(ptr addrspace(1) %x) !intel_reqd_sub_group_size !0 {
  %value = load i32, ptr addrspace(1) %x
  %low = trunc i32 %value to i4
  %narrow = and i4 %low, 3
  %reversed = tail call i4 @llvm.bitreverse.i4(i4 %narrow)
  %wide = zext i4 %reversed to i32
  %out = getelementptr i32, ptr addrspace(1) %x, i64 1
  store i32 %wide, ptr addrspace(1) %out
  ret void
}
declare i4 @llvm.bitreverse.i4(i4)
!0 = !{i32 32}
"""


@triton.jit
def reverse(x):
    tl.store(x, 0)


def test_a_reversal_of_four_bits_builds_and_is_right(monkeypatch, tmp_path):
    """Whether Triton's optimiser makes one depends on its version, so this one comes as an override."""
    x, options = torch.tensor([0b1010, 0], dtype=torch.int32), {"num_warps": 1}
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TRITON_OVERRIDE_DIR", str(tmp_path))
    source = reverse.warmup(x, grid=(1,), **options).src
    folder = Path(get_override_manager(source.hash()).cache_dir)
    folder.mkdir(exist_ok=True)
    (folder / "reverse.llir").write_text(REVERSAL)
    monkeypatch.setenv("TRITON_KERNEL_OVERRIDE", "1")
    kernel = triton.compile(source, options=options)
    kernel[(1, 1, 1)](x)
    assert (kernel.n_regs, x.tolist()) == (128, [0b1010, 0b0100])


def test_builds_that_reach_llvm_with_the_same_ir_share_that_stage(tmp_path):
    x = torch.zeros(128)
    with xpu_core.activate(target="bmg", build_only=True, cache_dir=tmp_path):
        options = ({}, {"num_stages": 5, "grf_mode": 256}, {"enable_fp_fusion": False})
        first, twin, _ = (kernels.add[(1,)](x, x, x, 100, 128, **each) for each in options)
    assert (len(list(tmp_path.glob("*/*.program"))), len(list(tmp_path.glob("*/*.stage")))) == (3, 2)
    assert first.asm["llir"] == twin.asm["llir"]
    assert (twin.metadata.num_stages, twin.metadata.shared, twin.n_regs) == (5, first.metadata.shared, 256)
