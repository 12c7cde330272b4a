"""Reductions and scans of every kind and layout."""

import pytest
import torch
import triton
import triton.language as tl
from hypothesis import given, settings
from hypothesis import strategies as st

import xpu_core
from cpu import generated
from support.sweeps import seeds


@triton.jit
def _times(a, b):
    return a * b


@triton.jit
def _both(a, b):
    return a & b


@triton.jit
def _either(a, b):
    return a | b


@triton.jit
def reduce_all_ways(x, out, scanned, ROWS: tl.constexpr, COLUMNS: tl.constexpr, AXIS: tl.constexpr):
    at = tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    values = tl.load(x + at)
    KEPT: tl.constexpr = COLUMNS if AXIS == 0 else ROWS
    out += tl.arange(0, KEPT)
    tl.store(out, tl.sum(values, AXIS))
    tl.store(out + KEPT, tl.max(values, AXIS))
    tl.store(out + 2 * KEPT, tl.min(values, AXIS))
    tl.store(out + 3 * KEPT, tl.reduce(tl.where(values < 0, -1.0, 1.0), AXIS, _times))
    tl.store(out + 4 * KEPT, tl.reduce(values > -3, AXIS, _both))
    tl.store(out + 5 * KEPT, tl.reduce(values > 2, AXIS, _either))
    tl.store(out + 6 * KEPT, tl.xor_sum((values < 0).to(tl.int32), AXIS))
    tl.store(scanned + at, tl.cumsum(values.to(tl.float32), AXIS))


def check(rows, columns, axis, dtype, num_warps, lanes):
    x = (torch.randn(rows, columns, generator=torch.Generator().manual_seed(0)) * 1.5).round().to(dtype)
    out, scanned = torch.zeros(7, x.shape[1 - axis]), torch.zeros(rows, columns)
    reduce_all_ways[(1,)](x, out, scanned, rows, columns, axis, num_warps=num_warps, threads_per_warp=lanes)
    x = x.float()
    odd = (x < 0).sum(axis) % 2
    expected = [x.sum(axis), x.amax(axis), x.amin(axis), 1 - 2 * odd, (x > -3).all(axis), (x > 2).any(axis), odd]
    assert out.tolist() == [row.float().tolist() for row in expected]
    assert torch.equal(scanned, x.cumsum(axis))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32, torch.float64, torch.int8, torch.float16], ids=str)
@pytest.mark.parametrize("axis", [0, 1])
def test_reductions_in_clusters_of_lanes(dtype, axis):
    check(16, 16, axis, dtype, 4, 32)


@settings(max_examples=8)
@given(
    rows=st.sampled_from([2, 8, 32]),
    columns=st.sampled_from([4, 16, 64]),
    axis=st.sampled_from([0, 1]),
    dtype=st.sampled_from([torch.float32, torch.int64, torch.int16]),
    num_warps=st.sampled_from([4, 8, 32]),
    lanes=st.sampled_from([16, 32]),
)
def test_any_layout(rows, columns, axis, dtype, num_warps, lanes):
    check(rows, columns, axis, dtype, num_warps, lanes)


@pytest.mark.parametrize("check", [generated.check, generated.check_under_fit], ids=["as written", "fit"])
@pytest.mark.parametrize("seed", seeds(range(12), 500))
def test_under_branches_and_loops(seed, check, tmp_path):
    try:
        check(seed, tmp_path)
    except xpu_core.BuildError as error:
        if "type mismatch for bb argument" in error.log:
            pytest.xfail("Triton cannot lay out a tensor that lives across this early return")
        gave_up = error.crashed or "unrealized_conversion_cast" in error.log
        if gave_up and error.stage == "Triton, stage llir" and "dot(" in next(tmp_path.glob("*.py")).read_text():
            pytest.xfail("Triton fails on what this kernel does with a tensor in the matrix engine's layout")
        raise


@pytest.mark.parametrize("seed", seeds((3, 8), 100))
def test_the_checks_find_nothing_in_them(seed, tmp_path):
    with xpu_core.activate(check="all") as runtime:
        generated.check(seed, tmp_path, fenced=True)
    assert not runtime.report().notes
