"""Lanes that part and meet again, fused arithmetic, conversions, the math library, and the process around a launch."""

import math
import os
import runpy
import signal
import threading

import pytest
import torch
import triton
import triton.language as tl
from triton._C.libtriton import intel
from triton.language.extra import libdevice

import xpu_core
from cpu import generated
from support.kernels import add, run_add
from xpu_core_cpu import _launcher
from xpu_core_cpu._executor.kernel import LoadedKernel
from xpu_core_cpu._translator import translate

#: Triton's own loops are the same for a whole program. Those of its math library and its atomics are not.
_COLLATZ = """
target triple = "spir64-unknown-unknown"
declare spir_func i64 @_Z32__spirv_BuiltInLocalInvocationIdi(i32)
define spir_kernel void @collatz(ptr addrspace(1) %x) {
entry:
  %thread = call spir_func i64 @_Z32__spirv_BuiltInLocalInvocationIdi(i32 0)
  %own = getelementptr i32, ptr addrspace(1) %x, i64 %thread
  %start = load i32, ptr addrspace(1) %own
  br label %loop
loop:
  %value = phi i32 [ %start, %entry ], [ %half, %even ], [ %more, %odd ]
  %previous = phi i32 [ 0, %entry ], [ %value, %even ], [ %value, %odd ]
  %steps = phi i32 [ 0, %entry ], [ %next, %even ], [ %next, %odd ]
  %thousands = mul i32 %steps, 1000
  %result = add i32 %thousands, %previous
  %next = add i32 %steps, 1
  %case = call spir_func i32 @classify(i32 %value)
  switch i32 %case, label %done [ i32 0, label %even
                                  i32 1, label %odd ]
even:
  %half = sdiv i32 %value, 2
  br label %loop
odd:
  %triple = mul i32 %value, 3
  %more = add i32 %triple, 1
  br label %loop
done:
  store i32 %result, ptr addrspace(1) %own
  ret void
}
define internal spir_func i32 @classify(i32 %value) {
  %is.one = icmp eq i32 %value, 1
  br i1 %is.one, label %one, label %other
one:
  ret i32 2
other:
  %parity = and i32 %value, 1
  ret i32 %parity
}
"""


def collatz(value):
    steps, previous = 0, 0
    while value != 1:
        steps, previous, value = steps + 1, value, 3 * value + 1 if value % 2 else value // 2
    return steps * 1000 + previous


@pytest.mark.parametrize("fuses", [False, True])
@pytest.mark.parametrize("lanes", [8, 16, 32])
def test_lanes_that_leave_a_loop_at_different_times(lanes, fuses):
    spirv, name = intel.translate_to_spirv(_COLLATZ)
    params, warps = (xpu_core.Param("x", "ptr", 8),), 64 // lanes
    program = xpu_core.Program(
        name=name, spirv=spirv, params=params, num_warps=warps, sub_group_size=lanes, local_memory_bytes=0
    )
    x = torch.arange(1, 65, dtype=torch.int32)
    kernel = LoadedKernel(translate(program, fuses=fuses), 1, warps, lanes, 1, 64)
    assert kernel.run((1, 1, 1), [x.data_ptr().to_bytes(8, "little")]) is None
    assert x.tolist() == [collatz(value) for value in range(1, 65)]


@pytest.mark.parametrize("seed", [1, 2, 5, 7])
def test_fused_arithmetic_gives_the_same_bits(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(_launcher, "_FUSION_AFTER", -math.inf)
    generated.check(seed, tmp_path)


_UNARY = "acos asinh atan ceil cos cosh erf erfc exp exp2 expm1 log log10 log1p log2 rsqrt sin sqrt tan tanh"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_math_library(dtype, tmp_path):
    names = _UNARY.split()
    calls = [f"libdevice.{name}(x)" for name in names] + ["tl.exp2(x)", "tl.log(x)", "tl.sin(x)"]
    stores = "".join(f"    tl.store(out + {row * 512} + at, {call})\n" for row, call in enumerate(calls))
    (path := tmp_path / "library.py").write_text(
        "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice\n@triton.jit\n"
        f"def kernel(source, out):\n    at = tl.arange(0, 512)\n    x = tl.load(source + at)\n{stores}"
    )
    x = torch.randn(512, generator=torch.Generator().manual_seed(0), dtype=dtype) * torch.logspace(-3, 2, 512)
    x[:7] = torch.tensor([0, -0.0, math.inf, -math.inf, math.nan, -140, 1e-40])
    out = torch.zeros(len(calls), 512, dtype=dtype)
    runpy.run_path(str(path))["kernel"][(1,)](x, out)
    for name, found in zip([*names, "exp2", "log", "sin"], out, strict=True):
        exact, limits = getattr(torch, name)(x.double()).to(dtype), torch.finfo(dtype)
        torch.testing.assert_close(
            found, exact, rtol=4 * limits.eps, atol=limits.tiny, equal_nan=True, msg=f"{name}: {{}}".format
        )


@triton.jit
def round_each_way(wide, whole, out):
    at = tl.arange(0, 256)
    x, n = tl.load(wide + at), tl.load(whole + at)
    tl.store(out + at, libdevice.double2float_rd(x))
    tl.store(out + 256 + at, libdevice.double2float_ru(x))
    tl.store(out + 512 + at, libdevice.double2float_rz(x))
    tl.store(out + 768 + at, libdevice.ll2float_rd(n))
    tl.store(out + 1024 + at, libdevice.ll2float_ru(n))
    tl.store(out + 1280 + at, libdevice.ll2float_rz(n))


def test_conversions_with_a_directed_rounding():
    whole = torch.randint(-(2**40), 2**40, (256,), generator=torch.Generator().manual_seed(0))
    wide, out = whole.double() / 7, torch.zeros(2, 3, 256)
    wide[:4], whole[:2] = torch.tensor([1e300, -1e300, 1e-300, 0.5], dtype=torch.float64), torch.tensor([0, -4])
    round_each_way[(1,)](wide, whole, out)
    for exact, (down, up, inwards) in zip((wide, whole.double()), out, strict=True):
        assert ((down <= exact) & (exact <= up)).all()
        assert torch.equal(up, torch.where(down == exact, down, torch.nextafter(down, torch.tensor(math.inf))))
        assert torch.equal(inwards, torch.where(exact < 0, up, down))


@triton.jit
def wait_for(flag):
    while tl.atomic_add(flag, 0) == 0:
        pass


def test_ctrl_c_stops_a_kernel_that_never_ends():
    wait_for[(1,)](torch.ones(1, dtype=torch.int32))
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        wait_for[(64,)](torch.zeros(1, dtype=torch.int32))
    run_add()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_launches_too():
    x, out = torch.ones(2**20), torch.zeros(2**20)
    add[(1024,)](x, x, torch.zeros(2**20), 2**20, BLOCK=1024)  # long enough to start threads
    if not (child := os.fork()):
        try:
            add[(1024,)](x, x, out, 2**20, BLOCK=1024)
        finally:
            os._exit(int(out.numpy().min() != 2))
    assert os.waitpid(child, 0)[1] == 0
