"""Kernels that Intel's Triton, or LLVM behind it, gets wrong by itself. Each runs the target's code on the CPU."""

import base64
import zlib

import pytest
import torch
import triton
import triton.language as tl

import xpu_core
from support.stand_ins import without_native_builds

FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2]
FLOATS = [torch.float16, torch.bfloat16, torch.float32]


@pytest.fixture(scope="module", autouse=True)
def _bmg():
    with xpu_core.activate(device="cpu", target="bmg"):
        yield


def assert_same(got, want):
    torch.testing.assert_close(got.double(), want.double(), rtol=0, atol=0, equal_nan=True)


@triton.jit
def divide(a, b, out, n, HOW: tl.constexpr):
    at = tl.arange(0, 256)
    x, y = tl.load(a + at % 50, at < n), tl.load(b + at, at < n)
    if HOW == "remainder":
        result = x % y
    elif HOW == "quotient":
        result = x // y
    elif HOW == "widened":
        result = x.to(tl.int64) % (y.to(tl.int64) * 3)
    else:
        result = tl.where(at != 0, x // at, -1)
    tl.store(out + at, result, at < n)


DIVISIONS = {
    "remainder": lambda x, y: x % y,
    "quotient": lambda x, y: x // y,
    "widened": lambda x, y: x % (y * 3),
    "by the index": lambda x, y: torch.cat([-torch.ones(1, dtype=x.dtype), x[1:] // torch.arange(1, 250)]),
}


@pytest.mark.parametrize(
    ("how", "dtype", "warps"),
    [
        ("remainder", torch.int64, 4),
        ("quotient", torch.int32, 2),
        ("remainder", torch.uint8, 8),
        ("widened", torch.int16, 4),
        ("by the index", torch.int32, 8),
    ],
)
def test_a_divisor_of_zero_in_an_idle_lane_changes_nothing(how, dtype, warps):
    a, b, out = (
        torch.randint(9, 99, (50,), dtype=dtype),
        torch.randint(1, 9, (250,), dtype=dtype),
        torch.full((256,), 77),
    )
    divide[(1,)](a, b, out, 250, how, num_warps=warps)
    assert out.tolist() == [*DIVISIONS[how](a.repeat(5), b).tolist(), *[77] * 6]


@triton.jit
def divide_scalars(out, a, b):
    tl.store(out, a // b)
    tl.store(out + 1, tl.where(b == 0, 5, 6))


def test_a_test_for_zero_outlives_a_division():
    divide_scalars[(1,)](out := torch.zeros(2, dtype=torch.int32), 7, 0)
    assert out[1] == 5


def test_the_one_quotient_that_overflows_does_not_end_the_process():
    a, b, out = torch.full((50,), -(2**63)), torch.full((250,), -1), torch.ones(256, dtype=torch.int64)
    divide[(1,)](a, b, out, 250, "remainder", num_warps=4)
    assert out[:250].count_nonzero() == 0


@triton.jit
def wrap_round(x, out, n):
    at = tl.arange(0, 1024)
    tl.store(out + at, tl.load(x + at % n))


def test_a_guarded_divisor_keeps_the_loads_wide():
    x, out = torch.randn(48), torch.empty(1024)
    kernel = wrap_round[(1,)](x, out, 48)
    assert torch.equal(out, x.repeat(22)[:1024])
    assert "load <4 x " in kernel.asm["llir"]


@triton.jit
def convert(x, out, N: tl.constexpr, THROUGH: tl.constexpr = None):
    at = tl.program_id(0) * N + tl.arange(0, N)
    values = tl.load(x + at)
    if THROUGH is not None:
        values = values.to(THROUGH)
    tl.store(out + at, values.to(out.dtype.element_ty))


@pytest.mark.parametrize(
    ("wide", "narrow"),
    [("float32", "bfloat16"), ("float32", "float16"), ("float64", "float32"), ("float64", "float16")],
)
def test_a_float_that_is_narrowed_and_widened_again_is_rounded(wide, narrow):
    x, out = torch.randn(2, 256, dtype=getattr(torch, wide))
    convert[(1,)](x, out, 256, getattr(tl, narrow))
    assert_same(out, x.to(getattr(torch, narrow)))


@pytest.mark.parametrize("wide", FLOATS, ids=str)
@pytest.mark.parametrize("narrow", FLOAT8, ids=str)
def test_every_float8_is_widened_to_its_own_value(narrow, wide):
    codes, out = torch.arange(256, dtype=torch.uint8).view(narrow), torch.zeros(256, dtype=wide)
    convert[(1,)](codes, out, 256)
    assert_same(out, codes)


@pytest.mark.parametrize("wide", FLOATS, ids=str)
@pytest.mark.parametrize("narrow", FLOAT8, ids=str)
def test_narrowing_to_float8_rounds_to_nearest_and_saturates(narrow, wide):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16 if wide == torch.bfloat16 else torch.half)
    if wide == torch.float32:  # just past each tie too, which rounding twice would lose
        x = torch.cat([x.float(), x.float() * (1 + 2**-20), x.float() * (1 - 2**-20)])
    out, largest = torch.empty(len(x), dtype=narrow), torch.finfo(narrow).max
    convert[(len(x) // 256,)](x, out, 256)
    assert_same(out, x.float().clamp(-largest, largest).to(narrow))


@triton.jit
def multiply(a, b, out):
    at = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    tl.store(out + at, tl.dot(tl.load(a + at), tl.load(b + at)))


@pytest.mark.parametrize("narrow", FLOAT8, ids=str)
def test_a_product_of_float8_keeps_a_nan(narrow):
    (a, b), out = torch.randint(-3, 4, (2, 32, 32)).float(), torch.empty(32, 32)
    a[3, 5] = b[7, 9] = torch.nan
    multiply[(1,)](a.to(narrow), b.to(narrow), out)
    assert_same(out, a @ b)


def test_a_product_of_bfloat16_without_dpas_keeps_its_range():
    a, b, out = torch.diag(torch.logspace(-30, 30, 32)).bfloat16(), torch.ones(32, 32).bfloat16(), torch.empty(32, 32)
    with without_native_builds("mtl"):
        multiply[(1,)](a, b, out)
    assert_same(out, a.float() @ b.float())


@triton.jit
def two_sums(x, y, x_out, y_out, row_stride, column_stride, R: tl.constexpr, A: tl.constexpr, B: tl.constexpr):
    rows = tl.arange(0, R)[:, None]
    a, b = rows * A + tl.arange(0, A)[None, :], rows * row_stride + tl.arange(0, B)[None, :] * column_stride
    u, v = tl.load(y + b), tl.load(x + a)
    total = tl.sum(v, 1)[:, None] + tl.sum(u, 1)[:, None]
    tl.store(x_out + a, v + total)
    tl.store(y_out + b, u + total)


@pytest.mark.parametrize(("rows", "a", "b", "warps"), [(8, 512, 64, 4), (4, 1024, 128, 8)])
def test_a_reduction_is_read_before_a_layout_conversion_overwrites_it(rows, a, b, warps):
    x, y = torch.randint(9, (rows, a)).float(), torch.randint(9, (b, rows)).float().t()
    x_out, y_out = torch.empty_like(x), torch.empty_like(y)
    two_sums[(1,)](x, y, x_out, y_out, *y.stride(), rows, a, b, num_warps=warps)
    total = x.sum(1, True) + y.sum(1, True)
    assert torch.equal(x_out, x + total)
    assert torch.equal(y_out, y + total)


@triton.jit
def spread_old_values(counters, out, R: tl.constexpr, HOW: tl.constexpr):
    rows = tl.arange(0, R)
    if HOW == "swap":
        old = tl.atomic_cas(counters + rows, rows + 2, rows + 3)
    elif HOW == "masked":
        old = tl.atomic_add(counters + rows, 1, rows < 99)
    else:
        old = tl.atomic_add(counters + rows, 1)
    tl.store(out + rows[:, None] * 256 + tl.arange(0, 256)[None, :], old[:, None])


@pytest.mark.parametrize(
    ("how", "rows", "dtype"),
    [("add", 1, torch.int32), ("add", 8, torch.float32), ("masked", 2, torch.int64), ("swap", 4, torch.int32)],
)
def test_every_thread_sees_what_an_atomic_found(how, rows, dtype):
    before = torch.arange(2, rows + 2, dtype=dtype)
    counters, out = before.clone(), torch.zeros(rows, 256, dtype=dtype)
    spread_old_values[(1,)](counters, out, rows, how)
    assert torch.equal(out, before[:, None].expand_as(out))
    assert torch.equal(counters, before + 1)


@triton.jit
def bytes_beside_float64(a, b, out, wide):
    at = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    tl.store(out + at, tl.dot(tl.load(a + at), tl.load(b + at), tl.load(out + at), out_dtype=tl.int32))
    if wide is not None:  # a product of float64 keeps the other off the matrix engine too
        square = tl.load(wide + at)
        tl.store(wide + 1024 + at, tl.dot(square, square))


def test_a_product_of_int8_without_dpas_is_exact_and_has_no_dp4a():
    is_37 = hasattr(tl, "make_tensor_descriptor")  # before, there are no products of float64
    target, wide = ("bmg", torch.zeros(2048, dtype=torch.float64)) if is_37 else ("mtl", None)
    a, b = torch.randint(-128, 128, (2, 32, 32), dtype=torch.int8)
    out = torch.full((32, 32), 2**30 + 1, dtype=torch.int32)
    with xpu_core.activate(device="cpu", target=target, profile=True) as runtime:
        bytes_beside_float64[(1,)](a, b, out, wide, num_warps=16)
        listing = zlib.decompress(base64.b64decode(runtime.report().kernels[0].profile.listing)).decode()
    assert torch.equal(out, a.int() @ b.int() + 2**30 + 1)
    assert "dp4a" not in listing
    assert "dpas" not in listing
