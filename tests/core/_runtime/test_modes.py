"""`grf_mode` in every spelling, and variants that a target cannot run."""

import pytest
import torch

import xpu_core
from support.kernels import add, run_add, run_norm
from support.stand_ins import StandInCompiler


@pytest.mark.parametrize(
    ("spellings", "registers"), [(["small", "128", 128], 128), (["large", "256", 256, " Large "], 256)]
)
def test_each_spelling_means_the_same(spellings, registers):
    with xpu_core.activate(target="pvc") as runtime:
        kernels = [run_add(grf_mode=mode) for mode in spellings]
    (record,) = runtime.report().kernels
    assert (record.grf, record.decided_by) == (registers, "kernel")
    assert all(f"-cl-intel-{registers}-GRF" in kernel.metadata.build_flags for kernel in kernels)
    assert {kernel.n_regs for kernel in kernels} == {registers}


def test_default_leaves_it_to_the_policy(decide):
    assert decide(4096, {"grf_mode": "default"}).decided_by == "spill"


def test_auto_lets_the_compiler_choose_in_one_build(decide):
    records = [decide(width, {"grf_mode": "auto"}) for width in (1024, 4096)]
    assert [(record.grf, len(record.trials)) for record in records] == [(128, 1), (256, 1)]


@pytest.mark.parametrize("target", [None, "pvc"])
@pytest.mark.parametrize("mode", ["huge", 64, 256.5, True, ""])
def test_an_unknown_mode_lists_the_valid_ones(mode, target):
    valid = "small, large, 128, 256, 512, auto, default"
    with xpu_core.activate(target=target), pytest.raises(xpu_core.ConfigError, match=valid):
        run_add(grf_mode=mode)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grf_mode": 512}, "pvc has no grf_mode 512"),
        ({"grf_mode": 256, "num_warps": 64, "threads_per_warp": 16}, "num_warps=64 with grf_mode=256"),
        ({"num_warps": 64}, "num_warps=64 .* allows 32 warps"),
        ({"num_warps": 128, "threads_per_warp": 16}, "allows 64 warps"),
        ({"threads_per_warp": 8}, "no sub-group size 8"),
    ],
)
def test_what_the_target_lacks_is_refused_before_any_build(options, message):
    compiler = StandInCompiler({})
    with xpu_core.activate(target="pvc", plugins=[compiler]), pytest.raises(xpu_core.LimitError, match=message):
        run_add(**options)
    assert compiler.modes == []


@pytest.mark.parametrize("mode", ["default", "auto"])
def test_64_warps_stay_at_128_registers_and_run(decide, mode):
    record = decide(65536, {"num_warps": 64, "threads_per_warp": 16, "grf_mode": mode})
    assert (record.grf, record.num_warps, len(record.trials)) == (128, 64, 1)
    assert record.spill_bytes > 0


def test_a_compiler_that_ignores_the_mode_is_caught():
    with xpu_core.activate(target="tgllp"), pytest.raises(xpu_core.BuildError, match="used 128 registers where 256"):
        run_add(grf_mode="large")


def test_a_target_without_fp64_takes_a_python_float_and_refuses_a_float64_tensor():
    with xpu_core.activate(target="dg2"):
        assert not xpu_core.read_spirv(run_norm(1024).kernel).uses_fp64
        x = torch.ones(16, dtype=torch.float64)
        with pytest.raises(xpu_core.LimitError, match="add uses float64, which dg2 lacks"):
            add[(1,)](x, x, x, 16, 16)


def test_an_unknown_target_offers_the_nearest():
    with pytest.raises(xpu_core.ConfigError, match=r"Unknown target pcv\. (Did you mean pvc|Known are: .*pvc)"):
        xpu_core.activate(target="pcv")
