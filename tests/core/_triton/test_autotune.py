import pytest
import torch
import triton
import triton.language as tl

import xpu_core
from support.kernels import norm


@triton.jit
def count(launches, chosen, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK > 1)
    tl.atomic_add(launches, 1)
    tl.store(chosen, BLOCK)


def test_first_runs_one_config_that_fits_and_all_runs_each_once_whatever_was_chosen_before():
    configs = [triton.Config({"BLOCK": 1}), triton.Config({"BLOCK": 2}, num_warps=64)]
    configs += [triton.Config({"BLOCK": size}) for size in (4, 8)]
    with xpu_core.activate(target="pvc"):
        tuned = triton.autotune(configs, [])(count)
    for setting, kernels, runs in (("first", 1, 2), ("all", 2, 4)):
        launches, chosen = torch.zeros(2, 4, dtype=torch.int32)
        with xpu_core.activate(target="pvc", autotune=setting) as runtime:
            for _ in range(2):
                tuned[(1,)](launches, chosen)
        assert (len(runtime.report().kernels), launches[0], chosen[0]) == (kernels, runs, 4)
    assert not tuned.cache


def test_a_wrong_setting_is_refused():
    with pytest.raises(xpu_core.ConfigError, match="'best', 'first' or 'all'"):
        xpu_core.activate(autotune="fast")


@triton.jit
def add_into(total, values, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(values + at, tl.load(values + at, at < n) + 1, at < n)
    tl.atomic_add(total, tl.sum(tl.where(at < n, 1, 0)))


def test_timing_leaves_tensors_as_one_launch_would_also_when_the_winner_is_in_the_cache():
    configs = [triton.Config({"BLOCK": size}) for size in (32, 64)]
    for retune in (True, False):
        total, values = torch.full((1,), 5, dtype=torch.int32), torch.zeros(100)
        with xpu_core.activate(retune=retune) as runtime:
            tuned = triton.autotune(configs, ["n"], reset_to_zero=["total"], restore_value=["values"])(add_into)
            tuned[lambda meta: (triton.cdiv(100, meta["BLOCK"]),)](total, values, 100)
        assert (total.item(), values.tolist()) == (100, [1] * 100)
        assert runtime.report().autotuned[0].cached != retune


def test_best_passes_over_a_first_config_that_spills_and_its_times_are_not_invented():
    configs = [triton.Config({"BLOCK": 8192}, num_warps=warps) for warps in (1, 2, 16)]
    x, weight, out = torch.randn(3, 8192)
    with xpu_core.activate(target="bmg", autotune="best") as runtime:
        triton.autotune(configs, ["width"])(norm)[(1,)](x, weight, out, 8192, 1e-6)
    torch.testing.assert_close(out, x * torch.rsqrt(x.square().mean() + 1e-6) * weight)
    (kernel,), (table,) = runtime.report().kernels, runtime.report().autotuned
    assert (kernel.num_warps, kernel.spill_bytes) == (16, 0)
    assert [(row.spill_bytes, row.time_ms) for row in table.configs] == [(0, None), (None, None), (None, None)]


@triton.jit
def sum_products(a, out, turns):
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    total = tl.zeros((16, 16), tl.float32)
    for turn in range(turns):
        total += tl.dot(tl.load(a + turn * 256 + at), tl.load(a + at))
    tl.store(out + at, total)


def test_best_takes_a_config_that_fetches_ahead_for_a_loop_of_products():
    with xpu_core.activate(target="bmg", autotune="best", build_only=True):
        tuned = triton.autotune([triton.Config({}, 1, num_stages=stages) for stages in (1, 3, 2)], [])(sum_products)
        tuned[(1,)](torch.ones(8, 256).half(), torch.empty(256), 8)
    assert tuned.best_config.num_stages == 3
