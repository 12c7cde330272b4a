"""The parts of the checks that depend on Triton's version and need no device: its IR, and its interpreter."""

import mmap
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

import xpu_core
from xpu_core._triton.ir.masked_lanes import bare_loads, with_fill
from xpu_core._triton.passes import parse_module
from xpu_core._triton.stages import new_context
from xpu_core_cpu._checks.fork import run_forked
from xpu_core_cpu._checks.interpreter import interpret


@triton.jit
def soft_rows(x, out, turns, width, scale, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    for row in range(turns):
        values = tl.load(x + row * width + at, at < width and row >= 0) * tl.load(x, turns > 0)
        values = tl.where(at < width, libdevice.tanh(values.to(tl.float32) * scale), 0)
        tl.store(out + row * width + at, tl.cumsum(values, 0) - tl.max(values), at < width)


def source_of(function, signature, constants):
    src = triton.compiler.ASTSource(function, signature | dict.fromkeys(constants, "constexpr"), constants)
    return xpu_core.active()._backend.source(src, {}, "user")


def checked(source):
    """A stand-in for the `CheckedKernel`, which needs a device."""
    signature = source.signature
    return SimpleNamespace(
        function=source.src.fn,
        target=xpu_core.describe_target("dg2"),
        arguments=lambda *given: dict(enumerate(signature.nest(*given))),
    )


def shared(*shape, dtype):
    """Memory in which a forked child's results are seen."""
    return torch.frombuffer(mmap.mmap(-1, torch.Size(shape).numel() * dtype.itemsize), dtype=dtype).view(shape)


@pytest.fixture
def source(recorder):
    signature = {"x": "*bf16", "out": "*bf16", "turns": "i32", "width": "i32", "scale": "fp32"}
    return source_of(soft_rows, signature, {"BLOCK": 16})


def test_the_interpreter_computes_what_pytorch_does(source):
    x, out = torch.randn(3, 10).bfloat16(), shared(3, 10, dtype=torch.bfloat16)
    assert not run_forked(lambda: interpret(checked(source), (1, 1, 1), (x, out, 3, 10, 0.5)), 60).undefined
    values = torch.tanh((x * x[0, 0]).float() * 0.5)
    torch.testing.assert_close(out, (values.cumsum(1) - values.amax(1, True).clamp(min=0)).bfloat16())


@triton.jit
def two_loads(x, n):
    at = tl.arange(0, 16)
    tl.store(x + at, tl.load(x + at, at < n, cache_modifier=".cg") + tl.load(x + at, at > n, 1) + tl.load(x, n > 0))


def test_loads_with_no_other_get_one_in_ir_that_triton_accepts(recorder):
    from triton.backends import backends

    source, target = source_of(two_loads, {"x": "*bf16", "n": "i32"}, {}), recorder.device.target
    text = source.front_end(target, xpu_core.Variant("128", 4, 32))
    assert [load[:2] for load in bare_loads(text)] == [(__file__, two_loads.fn.__code__.co_firstlineno + 3)] * 2
    backend = backends["intel"].compiler(triton.runtime.driver.active.get_current_target())
    assert not bare_loads(str(parse_module(with_fill(text), new_context(backend))))


if hasattr(tl, "make_tensor_descriptor"):

    @triton.jit
    def from_descriptor(described, out):
        tl.store(out + tl.arange(0, 8), tl.sum(described.load([0, 4]), 0))

    def test_a_descriptor_from_the_host_reaches_the_interpreter(recorder):
        from triton.tools.tensor_descriptor import TensorDescriptor

        x, out = torch.randn(2, 8), shared(8, dtype=torch.float32)
        source = source_of(from_descriptor, {"described": "tensordesc<fp32[4, 8]>", "out": "*fp32"}, {})
        arguments = {"a0": TensorDescriptor.from_tensor(x, [4, 8]), "a1": out}
        values = [eval(expression, arguments) for expression in source.signature.expressions()]
        assert not run_forked(lambda: interpret(checked(source), (1, 1, 1), values), 60).undefined
        torch.testing.assert_close(out, torch.cat([x.sum(0)[4:], torch.zeros(4)]))
