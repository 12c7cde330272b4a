import contextlib

import pytest
import torch
import triton
import triton.language as tl

import xpu_core
from support.kernels import line_of
from support.stand_ins import StandInCompiler
from xpu_core import CheckError


@pytest.fixture(autouse=True, scope="module")
def runtime():
    with xpu_core.activate(device="cpu", check="uninit") as runtime:
        yield runtime


@triton.jit
def reduce_row(x, weight, out, width, HOW: tl.constexpr):
    at = tl.arange(0, 64)
    scale = tl.load(weight + at, at < width)
    row = tl.load(x + tl.program_id(0) * width + at, at < width)  # no other
    row *= tl.where(at < width, scale, 1)
    if HOW == "selected":
        result = tl.sum(tl.where(at < width, row, 0))
    elif HOW == "max":
        result = tl.max(row)
    elif HOW == "min":
        result = tl.min(row)
    else:
        result = tl.sum(row)
    tl.store(out + tl.program_id(0), result)


@pytest.mark.parametrize(("how", "dtype"), [("sum", torch.bfloat16), ("max", torch.float32), ("min", torch.int64)])
def test_masked_off_lanes_that_reach_a_result(how, dtype):
    x, out = torch.ones(2, 64, dtype=dtype), torch.zeros(2)
    reduce_row[(2,)](x, x, out, 64, how)
    with pytest.raises(CheckError, match=r"out\[0\] depends on it.*other=") as caught:
        reduce_row[(2,)](x, x, out, 48, how)
    error = caught.value
    assert (error.check, error.location, error.argument) == ("uninit", line_of("no other"), "x")


def test_masked_off_lanes_that_are_thrown_away():
    out = torch.empty(2)
    reduce_row[(2,)](torch.ones(2, 48), torch.ones(48), out, 48, "selected")
    assert out.tolist() == [48, 48]


@triton.jit
def accumulate(x, out, kept, ATOMIC: tl.constexpr):
    at = tl.program_id(0) * 64 + tl.arange(0, 64)
    values = tl.where(at < kept, tl.load(x + at), 0)  # the input
    if ATOMIC:
        tl.atomic_add(out + at, values)
    else:
        tl.store(out + at, tl.load(out + at) + values)


@pytest.mark.parametrize("atomic", [False, True])
def test_a_sum_into_an_empty_tensor(atomic):
    with pytest.raises(CheckError, match=r"out\[0\], which nothing has written"):
        accumulate[(2,)](torch.ones(128), torch.empty(128), 128, atomic)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int32])
def test_a_part_that_was_never_written_counts_only_if_it_is_used(dtype):
    x, out = torch.empty(128, dtype=dtype), torch.ones(128, dtype=dtype)
    x[:100] = 2
    before = x.view(torch.uint8).clone()
    accumulate[(2,)](x, out, 100, False)
    assert out.tolist() == [3] * 100 + [1] * 28
    assert torch.equal(x.view(torch.uint8), before)
    with pytest.raises(CheckError) as caught:
        accumulate[(2,)](x, out, 110, False)
    error = caught.value
    assert (error.location, error.argument, error.program_id, error.offset) == (
        line_of("the input"),
        "x",
        (1, 0, 0),
        100,
    )


def test_the_rest_of_an_empty_tensor_may_stay_empty():
    out = torch.empty(256)
    out[:128] = 0
    accumulate[(2,)](torch.ones(128), out, 128, False)
    assert out[:128].sum() == 128


@triton.jit(do_not_specialize=["gap"])
def fill_all_but(x, gap):
    at = tl.arange(0, 128)
    tl.store(x + at, 1, at != gap)


@pytest.mark.parametrize("writer", ["PyTorch", "a kernel"])
@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16])
def test_a_single_narrow_element(dtype, writer):
    for gap in (0, 37, 66, 127):
        x = torch.empty(128, dtype=dtype)
        if writer == "PyTorch":
            x[:gap], x[gap + 1 :] = 1, 1
        else:
            fill_all_but[(1,)](x, gap)
        with pytest.raises(CheckError, match=rf"x\[{gap}\], which nothing has written"):
            accumulate[(2,)](x, torch.zeros(128), 128, False)


@pytest.mark.parametrize("writer", ["PyTorch", "NumPy"])
def test_written_bytes_that_equal_the_marker_of_new_memory_are_no_finding(writer):
    x, out = torch.empty(128, dtype=torch.uint8), torch.zeros(128)
    values = torch.where(torch.arange(128) % 3 == 0, x, 1)
    (x if writer == "PyTorch" else x.numpy())[:] = values
    accumulate[(2,)](x, out, 128, False)
    assert torch.equal(out, values.float())


def test_a_single_narrow_element_under_emulation():
    with xpu_core.activate(target="bmg", emulate_xpu=True, plugins=[StandInCompiler(lambda program, mode: 0)]):
        x = torch.empty(128, dtype=torch.float16, device="xpu")
        x[1:] = torch.ones(127, device="xpu")
        with pytest.raises(CheckError, match=r"x\[0\], which nothing has written"):
            accumulate[(2,)](x, torch.zeros(128, device="xpu"), 128, False)


def test_new_memory_is_filled_only_while_the_check_is_on(runtime):
    filled = torch.empty(2**24)  # kept, or malloc may hand out the same NaNs again
    assert filled.isnan().all()
    runtime.close()
    assert not torch.empty(2**24).isnan().all()


@pytest.mark.parametrize("order", [("both",), ("check", "both"), ("emulate", "both")], ids="-".join)
def test_the_check_changes_nothing_that_emulation_shows(order, runtime):
    runtime.close()
    settings = {"check": {"check": "uninit"}, "emulate": {"emulate_xpu": True}}
    settings["both"] = settings["check"] | settings["emulate"]
    with contextlib.ExitStack() as stack:
        for name in order:
            stack.enter_context(xpu_core.activate(device="cpu", target="bmg", **settings[name]))
        library = stack.enter_context(torch.library._scoped_library("checked", "DEF"))
        library.define("which(Tensor x) -> Tensor")
        library.impl("which", lambda x: x + 1, "CPU")
        library.impl("which", lambda x: x + 2, "XPU")
        x = torch.zeros(4, device="xpu", requires_grad=True)
        x[1:].sum().backward()  # C++ makes the zeros around this gradient
        assert x.grad.is_xpu
        assert torch.ops.checked.which(x.detach()).tolist() == [2] * 4
