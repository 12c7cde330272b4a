"""The `spill` policy, on Intel's compiler where that can show the case."""

import gc
import logging
import threading

import pytest
import torch

import xpu_core
from support.kernels import norm, run_norm
from support.programs import BUILDER, python, write_program
from support.stand_ins import StandInCompiler
from xpu_core._triton import lowering


def test_a_kernel_that_does_not_spill_stays_at_128_after_one_build(decide, tmp_path):
    record = decide(1024, cache_dir=tmp_path)
    assert (record.grf, record.spill_bytes, record.builds) == (128, 0, 1)


@pytest.mark.parametrize("target", ["pvc", "dg2"])
def test_a_kernel_that_spills_gets_256_and_keeps_its_warps(decide, target):
    record = decide(4096, target=target)
    assert (record.grf, record.num_warps, record.occupancy) == (256, 4, 0.5)
    assert record.default_spill_bytes > record.spill_bytes
    assert f"spills {record.default_spill_bytes} bytes at 128" in record.reason


@pytest.mark.parametrize(
    ("spill", "threshold", "modes"),
    [
        (0, 0, ["128"]),
        (64, 0, ["128", "256"]),
        (896, 0, ["128", "256"]),
        (1472, 0, ["128", "256"]),
        (64, 1024, ["128"]),
    ],
)
def test_any_spill_over_the_threshold_counts(decide, spill, threshold, modes):
    compiler = StandInCompiler({"128": spill, "256": 0})
    record = decide(1024, plugins=[compiler], spill_threshold_bytes=threshold)
    assert (compiler.modes, record.mode, record.default_spill_bytes) == (modes, modes[-1], spill)


@pytest.mark.parametrize("larger", [4096, 8192, xpu_core.BuildError("no"), xpu_core.BuildError("no", crashed=True)])
def test_a_larger_mode_that_is_no_better_is_not_kept(decide, larger):
    assert decide(1024, plugins=[StandInCompiler({"128": 4096, "256": larger})]).grf == 128


def test_a_failed_build_gets_the_larger_mode(decide):
    record = decide(1024, plugins=[StandInCompiler({"128": xpu_core.BuildError("too big"), "256": 64})])
    assert (record.grf, record.default_spill_bytes, record.trials[0].error) == (256, None, "too big")


def test_the_kernels_own_mode_wins_over_the_policy(decide):
    record = decide(4096, {"grf_mode": "small"})
    assert record.grf == 128
    assert record.spill_bytes == record.default_spill_bytes > 0


def test_the_config_wins_over_the_kernels_own_mode(decide):
    kernels = {"other*": {"grf_mode": 512}, "no?m": {"grf_mode": "large"}, "*": {"grf_mode": 128}}
    record = decide(4096, {"grf_mode": "small"}, kernels=kernels)
    assert (record.grf, record.decided_by) == (256, "config")
    assert record.default_spill_bytes > record.spill_bytes


def test_a_threshold_for_one_kernel(decide):
    assert decide(4096, kernels={"norm": {"spill_threshold_bytes": 1 << 20}}).grf == 128


class StandInGpu:
    """Offers a GPU that executes nothing, and notes what is loaded on it. Intel's compiler builds for it."""

    def __init__(self, target):
        self.device = xpu_core.Device(
            driver="stand-in", description="stand-in", torch_type="cpu", target=target, compute_units=1
        )
        self.loaded, self.launched, self.closed = [], 0, 0

    @xpu_core.hookimpl
    def xpu_devices(self):
        return [self.device]

    @xpu_core.hookimpl
    def xpu_launch(self, build):
        self.loaded.append(build.binary)
        return self

    def __call__(self, *args):
        self.launched += 1

    def close(self):
        self.closed += 1


def test_the_chosen_build_alone_is_loaded_and_it_is_freed_in_the_end():
    with xpu_core.activate(target="pvc") as runtime:
        gpu = StandInGpu(runtime.target)
    x = torch.zeros(4096)
    with xpu_core.activate(plugins=[gpu]) as runtime:
        norm[(1,)](x, x, x, 4096, 1e-6, 4096)
        assert [trial.grf for trial in runtime.report().kernels[0].trials] == [128, 256]
    assert [kernel.registers for binary in gpu.loaded for kernel in xpu_core.read_zebin(binary)] == [256]
    gc.collect()
    assert (gpu.launched, gpu.closed) == (1, 1)


def test_decisions_go_through_logging_with_spills_before_and_after(decide, caplog):
    decide(4096)
    assert caplog.messages == []
    record = decide(4096, debug=True)
    assert f"spills {record.default_spill_bytes} -> {record.spill_bytes} bytes" in caplog.text
    assert logging.getLogger("xpu_core").level == logging.NOTSET


@pytest.mark.parametrize("variable", [None, "XPU_CORE_DEBUG", "TRITON_DEBUG"])
def test_nothing_is_printed_unless_a_debug_variable_is_set(variable, tmp_path):
    program = write_program(tmp_path / "p.py", BUILDER, "xpu_core.activate(target='pvc'); build(8192)")
    done = python(program, XPU_CORE_CACHE_DIR=tmp_path, **{variable: 1} if variable else {})
    assert done.stdout == ""
    assert done.stderr.startswith("xpu-core: norm on pvc: 256 registers, spills ") if variable else done.stderr == ""


def test_several_targets_share_a_report_and_the_first_decides_what_runs():
    with xpu_core.activate(target="pvc, DG2") as runtime:
        kernel = run_norm(2048)
    report = runtime.report()
    assert (report.target, [(k.target, k.grf) for k in report.kernels]) == ("pvc", [("pvc", 128), ("dg2", 256)])
    assert kernel.n_regs == 128


def test_a_kernel_with_no_product_goes_through_triton_once_for_both_modes(decide, tmp_path, monkeypatch):
    runs, run_stages = [], lowering.run_stages
    monkeypatch.setattr(lowering, "run_stages", lambda *args: runs.append(args) or run_stages(*args))
    record = decide(1024, cache_dir=tmp_path, plugins=[StandInCompiler({"128": 4096, "256": 0})])
    assert (record.grf, len(record.trials), len(runs)) == (256, 2, 1)


def test_a_kernel_that_is_sure_to_spill_has_both_modes_built_at_once(decide):
    class Meeting:
        both = threading.Barrier(2, timeout=60)

        @xpu_core.hookimpl
        def xpu_compile(self, target):
            if target.kind != "cpu":
                self.both.wait()

    record = decide(4001, plugins=[Meeting()], workers=2)
    assert (record.grf, record.builds) == (256, 2)
