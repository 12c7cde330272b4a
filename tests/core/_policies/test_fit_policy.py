"""The `fit` policy."""

import pytest
import torch
import triton
import triton.language as tl
from hypothesis import given, settings
from hypothesis import strategies as st

import xpu_core
from support import slow_kernels
from support.kernels import norm, run_norm
from support.slow_kernels import FLOAT, accumulate, rows
from support.stand_ins import StandInCompiler
from xpu_core._backends.profiles import Profiler


def test_a_kernel_that_does_not_spill_takes_one_build(decide, tmp_path):
    record = decide(1024, policy="fit", cache_dir=tmp_path)
    assert (record.grf, record.num_warps, record.builds) == (128, 4, 1)


@pytest.mark.parametrize("width", [4096, 16384])
def test_more_warps_remove_the_spill_at_full_occupancy(decide, width):
    record = decide(width, policy="fit")
    assert (record.spill_bytes, record.grf, record.occupancy) == (0, 128, 1)
    assert record.default_spill_bytes > 0
    assert len(record.trials) <= 3


def test_the_chosen_variant_is_the_one_that_the_cpu_runs():
    loaded = []

    class Observer:
        @xpu_core.hookimpl
        def xpu_launch(self, build):
            loaded.append(build)

    with xpu_core.activate(target="pvc", policy="fit", plugins=[Observer()]) as runtime:
        kernel = run_norm(32768, num_warps=16)
    (record,), (build,) = runtime.report().kernels, loaded
    assert (record.num_warps, record.sub_group_size) == (build.num_warps, build.sub_group_size) == (64, 16)
    assert xpu_core.read_spirv(build.program.spirv).entry_points[0].sub_group_size == 16
    assert (kernel.metadata.num_warps, kernel.metadata.threads_per_warp) == (64, 16)


def test_the_kernels_own_mode_fixes_the_mode_only(decide):
    record = decide(16384, {"grf_mode": "large"}, policy="fit")
    assert (record.grf, record.spill_bytes) == (256, 0)
    assert record.num_warps > 4


def test_warps_that_the_config_sets_stay(decide):
    record = decide(4096, kernels={"norm": {"policy": "fit", "num_warps": 2}})
    assert (record.num_warps, record.grf) == (2, 256)


def test_the_budget_holds(decide):
    assert len(decide(4096, policy="fit", max_trials=1).trials) == 1


@settings(max_examples=12)
@given(need=st.integers(1, 400).map(lambda kib: kib << 11), floor=st.sampled_from([0, 2048, 9000]))
def test_it_finds_no_spill_at_the_best_occupancy_or_else_the_least(need, floor):
    def spill(num_warps, mode):
        return max(floor + need // num_warps - int(mode) * 64, 0)

    compiler = StandInCompiler(lambda program, mode: spill(program.num_warps, mode))
    with xpu_core.activate(target="pvc", policy="fit", build_only=True, plugins=[compiler]) as runtime:
        x = torch.empty(1024)
        norm[(1,)](x, x, x, 1024, 1e-6, 1024)
    (record,) = runtime.report().kernels
    best = min((spill(64, "128"), 128), (spill(32, "256"), 256))
    assert (record.spill_bytes, record.grf) == best


@triton.jit
def _normed(x, WIDTH: tl.constexpr):
    values = tl.load(x + tl.arange(0, WIDTH))
    return values * tl.rsqrt(tl.sum(values * values))


@triton.jit
def reads_its_warps(x, out, WIDTH: tl.constexpr):
    tl.store(out + tl.arange(0, WIDTH), _normed(x, WIDTH) + tl.extra.intel.num_warps())


@triton.jit
def reads_its_threads(x, out, WIDTH: tl.constexpr):
    tl.store(out + tl.arange(0, WIDTH), _normed(x, WIDTH) + tl.extra.intel.num_threads())


@triton.jit
def is_told_its_warps(x, out, WIDTH: tl.constexpr, WARPS: tl.constexpr = 4):
    tl.store(out + tl.arange(0, WIDTH), _normed(x, WIDTH) + WARPS)


@triton.jit
def reads_back(x, out, WIDTH: tl.constexpr):
    tl.store(out + tl.arange(0, WIDTH), _normed(x, WIDTH))
    tl.store(x, tl.load(out + 77))


@triton.jit
def reads_back_after_a_barrier(x, out, WIDTH: tl.constexpr):
    tl.store(out + tl.arange(0, WIDTH), _normed(x, WIDTH))
    tl.debug_barrier()
    tl.store(x, tl.load(out + 77))


@triton.jit
def reverses_in_place(x, out, WIDTH: tl.constexpr):
    tl.store(x + WIDTH - 1 - tl.arange(0, WIDTH), tl.load(x + tl.arange(0, WIDTH)))


@triton.jit
def takes_a_lock(x, out, WIDTH: tl.constexpr):
    tl.atomic_cas(x.to(tl.pointer_type(tl.int32)), 0, 1)
    tl.store(out + tl.arange(0, WIDTH), 1.0)


@pytest.mark.parametrize(
    ("kernel", "num_warps", "reason"),
    [
        (reads_its_warps, 4, "reads its own number of warps"),
        (reads_its_threads, 4, "reads its own number of warps"),
        (is_told_its_warps, 4, "parameter named WARPS"),
        (reads_back, 4, "reads back memory"),
        (reverses_in_place, 1, "safe in one warp only"),
        (takes_a_lock, 4, "compare-and-swap"),
        (reads_back_after_a_barrier, 4, None),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_warps_stay_where_the_result_could_depend_on_them(kernel, num_warps, reason):
    always_spills = StandInCompiler(lambda program, mode: 65536 // program.num_warps)
    with xpu_core.activate(target="pvc", policy="fit", build_only=True, plugins=[always_spills]) as runtime:
        kernel[(1,)](torch.empty(128), torch.empty(128), 128, num_warps=num_warps)
    (record,) = runtime.report().kernels
    assert (record.num_warps == num_warps) == (reason is not None)
    assert (reason or "") in record.reason


def test_it_fits_each_config_of_an_autotuned_kernel():
    with xpu_core.activate(target="pvc", policy="fit") as runtime:
        tuned = triton.autotune([triton.Config({"BLOCK": 4096}), triton.Config({"BLOCK": 16384})], ["width"])(norm)
        x, weight, out = torch.randn(2, 4096), torch.randn(4096), torch.empty(2, 4096)
        tuned[(2,)](x, weight, out, 4096, 1e-6)
    torch.testing.assert_close(out, torch.nn.functional.rms_norm(x, (4096,), weight, 1e-6))
    assert [(k.default_spill_bytes > 0, k.spill_bytes) for k in runtime.report().kernels] == [(True, 0)] * 2


@pytest.mark.parametrize(("looping", "least"), [((), True), ((64,), False), ((4, 8, 16, 32, 64), True)])
def test_where_all_variants_spill_one_that_spills_outside_loops_wins(looping, least, monkeypatch):
    """With stand-ins, as no kernel makes the real compiler do that on demand."""
    monkeypatch.setattr(Profiler, "spills_in_loop", lambda self, build: build.num_warps in looping)
    compiler = StandInCompiler(lambda program, mode: 2048 + (1 << 19) // program.num_warps)
    with xpu_core.activate(target="pvc", policy="fit", build_only=True, plugins=[compiler]) as runtime:
        x = torch.empty(1024)
        norm[(1,)](x, x, x, 1024, 1e-6, 1024)
    (record,) = runtime.report().kernels
    assert (record.num_warps == 64, "lay in a loop" in record.reason) == (least, not least)


def test_a_policy_can_ask_whether_a_build_spills_in_a_loop():
    answers = []

    class Asking:
        @xpu_core.hookimpl
        def xpu_select_grf(self, build):
            answers.append((build("128").spill_bytes > 0, build.spills_in_loop(build.variant("128"))))

    for arguments in [(accumulate, FLOAT, FLOAT, 7, 8192), (rows, FLOAT, FLOAT, 16, 16, 1, 8192)]:
        slow_kernels.build(*arguments, settings={"plugins": [Asking()], "profile": False})
    assert answers == [(True, True), (True, False)]
