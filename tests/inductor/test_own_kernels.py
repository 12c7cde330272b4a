"""A user's Triton kernels inside a compiled graph."""

import pytest
import torch
import triton
import triton.language as tl
from torch.testing import assert_close

import xpu_core
from inductor.helpers import Launches, ours


@triton.jit
def accumulate(x, total, count, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < count
    tl.store(total + offsets, tl.load(total + offsets, mask) + tl.load(x + offsets, mask), mask)


def using(kernel, **keywords):
    def function(x):
        total = x.cos()
        kernel[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, total, x.numel(), **keywords)
        return total * 2

    return function


@pytest.mark.parametrize("compile_", [ours, torch.compile])
def test_kernel_is_part_of_the_graph(compile_, launches):
    x = torch.randn(300)
    assert_close(compile_(using(accumulate, BLOCK=128), fullgraph=True)(x), (x.cos() + x) * 2)
    assert (launches.named("accumulate"), launches.named("triton_poi")) == (1, 2)
    assert [k.origin for k in xpu_core.active().report().kernels if k.name == "accumulate"] == ["user"]


def test_autotuned_kernel_is_timed_on_copies(launches):
    configs = [triton.Config({"BLOCK": 64}, num_warps=1), triton.Config({"BLOCK": 256}, num_warps=2)]
    tuned, x = triton.autotune(configs, key=[], restore_value=["total"])(accumulate), torch.randn(300)
    assert_close(ours(using(tuned), fullgraph=True)(x), (x.cos() + x) * 2)
    assert {k.num_warps for k in xpu_core.active().report().kernels if k.name == "accumulate"} == {1, 2}


@pytest.mark.parametrize("where", ["launch", "config"])
def test_kernel_keeps_its_own_grf_mode(where, no_cpp):
    seen, x = Launches(), torch.randn(300)
    with xpu_core.activate(device="cpu", target="pvc", plugins=[seen]) as runtime:
        if where == "launch":
            function = using(accumulate, BLOCK=128, grf_mode="large")
        else:
            function = using(triton.autotune([triton.Config({"BLOCK": 128, "grf_mode": "256"})], key=[])(accumulate))
        assert_close(ours(function, fullgraph=True)(x), (x.cos() + x) * 2)
    assert seen.named("accumulate") == 1
    assert [(k.grf, k.decided_by) for k in runtime.report().kernels if k.name == "accumulate"] == [(256, "kernel")]


@pytest.mark.parametrize("target", [None, "bmg"])
def test_a_config_that_does_not_build_is_passed_over(target, no_cpp):
    class Refusing:
        @xpu_core.hookimpl
        def xpu_compile(self, program):
            if program.name == "accumulate" and program.num_warps == 1:
                raise xpu_core.BuildError("no", crashed=True)

    configs = [triton.Config({"BLOCK": 32}, num_warps=1), triton.Config({"BLOCK": 128}, num_warps=2)]
    with xpu_core.activate(device="cpu", target=target, plugins=[Refusing()]) as runtime:
        tuned, x = triton.autotune(configs, key=[], restore_value=["total"])(accumulate), torch.randn(300)
        assert_close(ours(using(tuned), fullgraph=True)(x), (x.cos() + x) * 2)
    assert [k.num_warps for k in runtime.report().kernels if k.name == "accumulate"] == [2]
