import pytest
import torch
import triton
import triton.language as tl

import xpu_core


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
    with pytest.raises(xpu_core.ConfigError, match="'first' or 'all'"):
        xpu_core.activate(autotune="fast")
