"""The CPU device runs the code that the target would, and says so where it cannot."""

import pytest
import torch
import triton
import triton.language as tl

import xpu_core
from support.stand_ins import StandInCompiler


@triton.jit
def dot(a, b, c, OUT: tl.constexpr):
    at = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    tl.store(c + at, tl.dot(tl.load(a + at), tl.load(b + at), out_dtype=OUT))


def on(target, **settings):
    return xpu_core.activate(target=target, plugins=[StandInCompiler(lambda program, mode: 0)], **settings)


@pytest.mark.parametrize("target", ["bmg", "dg2"])
@pytest.mark.parametrize(
    ("factors", "result"),
    [
        ("float16", "float32"),
        ("float16", "float16"),
        ("bfloat16", "float32"),
        ("bfloat16", "bfloat16"),
        ("int8", "int32"),
    ],
)
def test_products_in_each_type(target, factors, result):
    a, b = torch.randint(-2, 3, (2, 32, 32), generator=torch.Generator().manual_seed(0))
    c = torch.zeros(32, 32, dtype=getattr(torch, result))
    with on(target):
        dot[(1,)](a.to(getattr(torch, factors)), b.to(getattr(torch, factors)), c, getattr(tl, result))
    assert torch.equal(c.long(), a @ b)


@pytest.mark.parametrize("check", [(), "bounds"])
def test_asm_is_the_targets(check):
    with on("bmg", check=check):
        kernel = dot[(1,)](torch.ones(32, 32).half(), torch.ones(32, 32).half(), torch.zeros(32, 32), tl.float32)
    assert "dpas<" in kernel.asm["ttgir"]


@pytest.mark.parametrize(("target", "product"), [("bmg", 1), ("dg2", 1 + 2.0**-12), (None, 1 + 2.0**-12)])
def test_float32_factors_are_rounded_to_tf32_where_the_target_does(target, product):
    c = torch.zeros(32, 32)
    with on(target) if target else xpu_core.activate():
        dot[(1,)](torch.full((32, 32), 1 + 2.0**-12), torch.eye(32), c, tl.float32)
    assert c.unique().tolist() == [product]


@triton.jit
def with_assembly(x):
    values = tl.load(x + tl.arange(0, 32))
    copies = tl.inline_asm_elementwise("mov (M1, 32) $0(0,0)<1> $1(0,0)<1;1,0>", "=rw,rw", [values], tl.int32, True, 1)
    tl.store(x + tl.arange(0, 32), copies + 1)


def test_what_cannot_be_executed_is_named_in_the_error_and_the_report():
    x = torch.zeros(32, dtype=torch.int32)
    with on("bmg", check="bounds") as runtime:
        with pytest.raises(xpu_core.BuildError, match=r"cannot execute inline assembly, at .*test_targets_code.py:\d+"):
            with_assembly[(1,)](x)
        report = runtime.report()
    texts = [*report.notes, *(finding.message for finding in report.check_findings)]
    assert all("with_assembly" in text and "inline assembly" in text for text in texts)
    assert len(report.notes) == len(report.check_findings) == 1
