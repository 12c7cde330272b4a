import pytest
import torch
import triton
import triton.language as tl

import xpu_core
from support.kernels import line_of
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


def test_new_memory_is_filled_only_while_the_check_is_on(runtime):
    filled = torch.empty(2**24)  # kept, or malloc may hand out the same NaNs again
    assert filled.isnan().all()
    runtime.close()
    assert not torch.empty(2**24).isnan().all()
