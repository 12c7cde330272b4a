"""The choice among Inductor's configs, by the spill reports of Intel's compiler for pvc."""

import itertools
import re
import resource

import pytest
import torch
from torch._inductor.runtime import triton_heuristics
from torch.testing import assert_close

import xpu_core
from inductor.helpers import Launches, last_autotuner, ours
from support.stand_ins import StandInCompiler
from xpu_core_inductor._inductor.autotuner import spill_slots

STOCK_RULE = {"policy": "spill", "spill_threshold_bytes": 1000}
PINNED = {"kernels": {"*": {"grf_mode": 128, "sub_group_size": 32}}}


class Builds:
    """Counts the native builds for the GPU."""

    count = 0

    @xpu_core.hookimpl
    def xpu_compile(self, target):
        self.count += target.kind != "cpu"


def column_sums(*matrices):
    """One kernel with many sums, as in the backward pass of a layer norm that layers share."""
    return sum((left * right).sum(0) for left, right in itertools.pairwise(matrices))


def scale_rows(*matrices):
    total = sum(matrix.square() for matrix in matrices).sum(-1, keepdim=True)
    return [matrix / total for matrix in matrices]


def normalise(*vectors):
    """Every input is live until the length is known, however small the blocks."""
    length = sum(vector.square() for vector in vectors).sqrt()
    return [vector / length for vector in vectors]


def built(function, inputs, options=None, **settings):
    with xpu_core.activate(device="cpu", target="pvc", build_only=True, **settings) as runtime:
        ours(function, options=options)(*inputs)
    return runtime.report().kernels


def run(function, inputs, **settings):
    """The kernels as tuned for pvc, after the CPU device has computed eager's result with each of them."""
    seen = Launches()
    with xpu_core.activate(device="cpu", target="pvc", plugins=[seen], **settings) as runtime:
        assert_close(ours(function)(*inputs), function(*inputs))
    assert set(seen.counts) == {kernel.name for kernel in runtime.report().kernels}
    return runtime.report().kernels


def test_no_further_candidate_is_built_once_one_fits(tmp_path):
    builds, options = Builds(), {"max_autotune": True}
    (kernel,) = built(lambda x: x.t() + x, [torch.empty(512, 512)], options, plugins=[builds], cache_dir=tmp_path)
    assert (builds.count, kernel.spill_bytes) == (1, 0)
    assert len(last_autotuner().configs) > 3


def test_a_candidate_that_spills_is_passed_over():
    (kernel,) = run(column_sums, [torch.randint(-3, 4, (256, 8192)).float() for _ in range(17)])
    assert (kernel.spill_bytes, kernel.grf) == (0, 128)
    assert re.match(r"Inductor's first config \(.*\) spills \d+ bytes", kernel.notes[0])


def test_a_whole_row_gets_more_warps_in_place_of_more_registers():
    inputs = [torch.randn(256, 1024) for _ in range(16)]
    (stock,) = built(scale_rows, inputs, **STOCK_RULE)
    (kernel,) = run(scale_rows, inputs)
    assert stock.default_spill_bytes > 0
    assert (stock.grf, kernel.grf, kernel.spill_bytes) == (256, 128, 0)
    assert kernel.num_warps > stock.num_warps


def test_smaller_blocks_cure_what_the_stock_rule_cannot():
    inputs = [torch.randn(2**18, dtype=torch.float64) for _ in range(24)]
    (stock,) = built(normalise, inputs, **STOCK_RULE)
    assert (stock.grf, stock.spill_bytes > 0) == (256, True)
    assert last_autotuner().launchers[0].n_spills == stock.spill_bytes // (4 * stock.sub_group_size)
    (kernel,) = run(normalise, inputs)
    assert kernel.spill_bytes == 0
    assert re.match(r"Inductor's best config .* so this one has XBLOCK", kernel.notes[0])


def test_less_fusion_where_no_blocks_fit():
    inputs = [torch.randn(4096, dtype=torch.float64) for _ in range(30)]
    (stock,) = built(normalise, inputs, **PINNED, **STOCK_RULE)
    assert stock.spill_bytes > 0
    kernels = run(normalise, inputs, **PINNED)
    assert len(kernels) > 1
    assert {kernel.spill_bytes for kernel in kernels} == {0}
    assert all("fused less than usual" in kernel.notes[0] for kernel in kernels)
    torch.compiler.reset()
    from_the_caches = run(normalise, inputs, **PINNED)
    assert {(k.name, k.notes, k.builds) for k in from_the_caches} == {(k.name, k.notes, 0) for k in kernels}


def test_fusion_stays_where_less_of_it_does_not_help(monkeypatch):
    monkeypatch.setattr("xpu_core_inductor._inductor.options.LESS_FUSION", ({"max_fusion_size": 63},))
    (kernel,) = built(normalise, [torch.empty(4096, dtype=torch.float64) for _ in range(30)], **PINNED)
    assert kernel.spill_bytes > 0
    assert not any("fused less" in note for note in kernel.notes)


@pytest.mark.parametrize(("lanes", "slots"), [(16, 4), (32, 2)])
def test_spills_are_counted_in_values_for_one_lane(lanes, slots):
    assert spill_slots(256, lanes) == slots


def test_build_only_runs_nothing_and_touches_no_memory():
    """The weights would take 2 GiB, and each activation as much."""
    with torch.device("meta"):
        model = torch.nn.Sequential(torch.nn.Linear(16384, 16384), torch.nn.Tanh(), torch.nn.Linear(16384, 16384))
    model.to_empty(device="cpu")
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with xpu_core.activate(device="cpu", target="pvc", build_only=True) as runtime:
        compiled = ours(lambda x: ((y := model(x)).detach(), y.mean()), dynamic=True)
        for rows in (32768, 30000):
            output, loss = compiled(torch.empty(rows, 16384))
            loss.backward()
            assert (output.shape, loss.item()) == ((rows, 16384), 0)
            assert model[0].weight.grad.shape == (16384, 16384)
            model.zero_grad()
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 512 << 10
    assert any("tanh_backward" in kernel.name for kernel in runtime.report().kernels)


def test_a_template_keeps_the_warps_that_inductor_tuned(no_cpp):
    always_spills = StandInCompiler(lambda program, mode: 65536 // program.num_warps)
    options = {"max_autotune": True, "max_autotune_gemm_backends": "TRITON"}
    with xpu_core.activate(device="cpu", target="bmg", build_only=True, plugins=[always_spills]) as runtime:
        ours(torch.mm, options=options)(*torch.randn(2, 16, 16))
    templates = [kernel for kernel in runtime.report().kernels if kernel.name.startswith("triton_tem")]
    assert templates
    for kernel in templates:
        assert {trial.num_warps for trial in kernel.trials} == {kernel.num_warps}
        assert "Inductor tuned them" in kernel.reason


@pytest.mark.parametrize("cache", ["cold", "warm"])
def test_a_profile_names_the_ops_that_a_kernel_came_from(cache):
    with xpu_core.activate(target="bmg", profile=True) as runtime:
        torch.compile(lambda x: x.tanh().softmax(-1), backend="xpu_core")(torch.randn(8, 256))
    (record,) = runtime.report().kernels
    assert {"aten.tanh", "aten._softmax"} <= set(record.profile.ops)
    assert any("tl.load" in line.source and line.counts.get("load") for line in record.profile.lines)


@pytest.fixture
def timed(monkeypatch):
    """The choice that a physical GPU gets. Here it is only built."""
    monkeypatch.setattr("xpu_core_inductor._inductor.options.can_time", lambda runtime: True)


def variants(kernels):
    return {(kernel.num_warps, kernel.sub_group_size, kernel.grf) for kernel in kernels}


def test_a_gpu_times_each_of_inductors_configs_though_those_for_intel_come_last(timed, monkeypatch):
    stock = triton_heuristics.pointwise

    def as_on_an_xpu_build(*args, **kwargs):
        with monkeypatch.context() as patch:
            patch.setattr(torch.xpu, "is_available", lambda: True)
            patch.setattr(torch.version, "xpu", "20260000")
            return stock(*args, **kwargs)

    monkeypatch.setattr(triton_heuristics, "pointwise", as_on_an_xpu_build)
    built(lambda x: x.t() - x, [torch.empty(512, 512)], plugins=[StandInCompiler(lambda program, mode: 0)])
    tuner = last_autotuner()
    assert len(tuner.configs) > 3
    assert [launcher.config for launcher in tuner.launchers] == tuner.configs


def test_a_gpu_times_our_lighter_config_beside_plain_inductors(timed):
    inputs = [torch.randn(256, 1024) for _ in range(16)]
    (stock,) = built(scale_rows, inputs, **STOCK_RULE)
    kernels = built(scale_rows, inputs)
    assert len(last_autotuner().launchers) == 2
    assert variants(kernels) > variants([stock])
    assert {(kernel.grf, kernel.spill_bytes) for kernel in kernels} == {(128, 0), (256, 0)}
    with torch._inductor.config.patch(deterministic=True):
        assert variants(built(scale_rows, inputs, max_trials=9)) == variants([stock])


@pytest.mark.parametrize(("spill", "registers"), [(512, {128, 256}), (4096, {256})])
def test_a_gpu_times_what_plain_inductor_runs_though_it_spills_and_fuses_no_less(timed, spill, registers):
    kernels = built(scale_rows, [torch.empty(256, 1024)], plugins=[StandInCompiler(lambda program, mode: spill)])
    tuner = last_autotuner()
    pinned = [launcher.config for launcher in tuner.launchers if "grf_mode" in launcher.config.kwargs]
    assert {(c.num_warps, int(c.kwargs["grf_mode"])) for c in pinned} == {
        (tuner.configs[0].num_warps, count) for count in registers
    }
    assert variants(kernels) >= {(tuner.configs[0].num_warps, 32, count) for count in registers}
    assert tuner.inductor_meta.get("spill_threshold", 16) >= max(launcher.n_spills for launcher in tuner.launchers)
