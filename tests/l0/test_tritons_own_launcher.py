"""Intel's stock Triton driver, unmodified, under our policy and cache."""

import os
import struct

import pytest
import torch

import xpu_core
from l0.harness import kernels
from l0.harness.machine import Machine
from l0.harness.remote import on
from l0.harness.trace import Trace, hidden_arguments
from xpu_core_l0 import CommandList

NORM = (4001, 4001, 0.5, 4096)


def launch_norm(x, **settings):
    with xpu_core.activate(**settings) as runtime, Trace() as trace:
        kernel = kernels.norm[(3, 2)](x, x, x, *NORM)
        assert runtime.device.driver == "triton"
    (launch,), (report,) = trace.launches, runtime.report().kernels
    assert (launch.grid, launch.group, trace.failures) == ((3, 2, 1), (128, 1, 1), [])
    scalars = (struct.pack("<i", 4001), struct.pack("<i", 4001), struct.pack("<f", 0.5))
    assert launch.arguments == (struct.pack("<Q", x.data_ptr()),) * 3 + scalars + hidden_arguments(kernel)
    assert trace.calls["zeMemGetAllocProperties"] == 3  # only Intel's launcher asks this of each pointer
    return report, trace.modules


def test_the_setting_keeps_our_builds_and_hands_over_native_code(xpu):
    report, (module,) = launch_norm(xpu.empty(4096), launcher="triton")
    assert module.native
    assert xpu_core.read_zebin(module.code)[0].registers == report.grf == 256
    assert "TRITON_XPU_GEN_NATIVE_CODE" not in os.environ


def test_with_no_driver_plugin_it_is_the_default_and_the_policy_is_remembered(xpu, tmp_path):
    x, settings = xpu.empty(4096), {"disable_plugins": ["l0", "cpu"], "cache_dir": tmp_path}
    first, trials = launch_norm(x, **settings)
    second, (module,) = launch_norm(x, **settings)
    assert (first.grf, first.builds) == (256, 2)
    assert first.default_spill_bytes > 1000 > first.spill_bytes
    assert (second.grf, second.builds, len(trials), module.native) == (256, 0, 3, False)


@on(Machine("dg2", family="dg2"))
def test_its_builds_reach_tensors_by_64_bit_addresses(xpu):
    _, modules = launch_norm(xpu.empty(4096), disable_plugins=["l0"], kernels={"norm": {"grf_mode": 256}})
    assert {"-ze-opt-greater-than-4GB-buffer-required" in module.flags for module in modules} == {True}


@pytest.mark.parametrize(("mode", "registers"), [("small", 128), ("auto", 256)])
def test_a_fixed_mode_is_not_overruled_by_the_stock_rule(xpu, mode, registers):
    settings = {"disable_plugins": ["l0"], "kernels": {"norm": {"grf_mode": mode}}}
    report, _ = launch_norm(xpu.empty(4096), **settings)
    assert (report.grf, report.spill_bytes > 1000) == (registers, registers == 128)


def test_its_refusals_are_typed(xpu):
    x = xpu.empty(4096)
    with xpu_core.activate(launcher="triton"), CommandList() as commands:
        with pytest.raises(xpu_core.ArgumentError, match=r"kernel norm.*(cpu tensor|accessible memory)"):
            kernels.norm[(1,)](x, torch.zeros(4096), x, *NORM)
        with pytest.raises(xpu_core.ArgumentError, match="SYCL queue"):
            xpu_core.bind(kernels.norm, x, x, x, *NORM)((1,), x, x, x, *NORM[:3], stream=commands.stream)


@on(Machine("no-compiler", variables=(("PATH", "/nonexistent"), ("ONEAPI_ROOT", ""), ("ZE_PATH", "/nonexistent"))))
def test_with_no_compiler_and_no_headers_ours_runs_and_stock_says_what_it_needs(xpu, tmp_path):
    x = xpu.empty(64)
    with xpu_core.activate(cache_dir=tmp_path), Trace() as trace:
        kernels.add[(1,)](x, x, x, 64, 64)
    assert (len(trace.launches), trace.failures) == (1, [])
    with xpu_core.activate(launcher="triton"), pytest.raises(xpu_core.MissingComponentError) as refusal:
        kernels.add[(1,)](x, x, x, 64, 64)
    assert refusal.match(r"C\+\+ compiler")
    assert "pip install" not in str(refusal.value).partition("It needs")[2]
