"""What works on an Intel GPU without xpu-core works with it. Intel's own driver is the real one."""

import gc
from pathlib import Path

import pytest
import torch
import triton
from triton.compiler import ASTSource
from triton.runtime.cache import get_cache_manager

import xpu_core
from l0.harness import kernels
from l0.harness.trace import Trace
from xpu_core._triton import conventions, stock
from xpu_core._triton.compatibility import unknown_triton

ADD = {"x": "*fp32", "y": "*fp32", "out": "*fp32", "n": "i32", "BLOCK": "constexpr"}


def last_record():
    return xpu_core.active().report().kernels[-1]


def test_triton_gets_intels_own_answers_about_the_device(xpu):
    ours, intels = triton.runtime.driver.active, stock.intel_driver()
    assert ours.utils.get_device_properties(0) == intels.utils.get_device_properties(0)
    assert "mem_clock_rate" in ours.utils.get_device_properties(0)
    assert (ours.launcher_cls, ours.utils.load_binary) == (intels.launcher_cls, intels.utils.load_binary)
    assert hasattr(ours, "build_proton_help_lib") == hasattr(intels, "build_proton_help_lib")
    told, arch = torch.xpu.get_device_capability(), ours.get_current_target().arch
    assert (arch["name"], arch["device_id"]) == (told["name"], told["device_id"])
    assert arch["driver_version"].partition("+")[0] == told["driver_version"].partition("+")[0]


def test_a_caller_that_asks_for_native_code_gets_tritons_own_and_the_report_says_so(xpu, monkeypatch):
    """As AOTInductor, `cpp_wrapper` and the static launcher do."""
    monkeypatch.setenv("TRITON_XPU_GEN_NATIVE_CODE", "1")  # before 3.4, Triton's loader goes by this alone
    kernel = triton.compile(ASTSource(kernels.add, ADD, {"BLOCK": 64}), options={"generate_native_code": True})
    files = Path(get_cache_manager(kernel.hash).cache_dir).glob("add.*")
    assert xpu_core.read_zebin(kernel.kernel)[0].name == "add"
    assert kernel.kernel in [path.read_bytes() for path in files]
    assert last_record().decided_by == "triton"
    assert "asks for Triton's own native code" in last_record().notes[0]


def test_a_kernel_that_we_do_not_understand_goes_the_stock_way(xpu, monkeypatch, tmp_path):
    def params(*arguments):
        raise unknown_triton("it adds a hidden int parameter")

    monkeypatch.setattr(conventions.Signature, "params", params)
    x = xpu.empty(4096)
    with xpu_core.activate(cache_dir=tmp_path), Trace() as trace:
        for _ in range(2):
            kernels.norm[(3,)](x, x, x, 4001, 4001, 0.5, 4096, grf_mode=128)
    record = last_record()
    assert ([launch.grid for launch in trace.launches], trace.failures) == ([(3, 1, 1)] * 2, [])
    assert (record.decided_by, record.grf, record.spill_bytes > 0) == ("triton", 128, True)
    assert f"does not understand Triton {triton.__version__}" in record.notes[0]


def test_a_variable_that_only_intels_launcher_obeys_is_obeyed(xpu, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_DUMP_LAUNCH_PARAMS", "1")
    monkeypatch.setattr("sys.argv", [str(tmp_path / "program")])
    x = xpu.empty(64)
    with xpu_core.activate(), Trace() as trace:
        kernels.add[(1,)](x, x, x, 64, 64)
    assert trace.calls["zeMemGetAllocProperties"] == 3  # only Intel's launcher asks this of each pointer
    assert "TRITON_DUMP_LAUNCH_PARAMS is set" in last_record().notes[0]


def test_pinned_host_memory_is_an_argument(xpu):
    x, pinned = xpu.empty(64), xpu.empty_pinned(64)
    with Trace() as trace:
        kernels.add[(1,)](pinned, x, x, 64, 64)
    assert int.from_bytes(trace.launches[0].arguments[0], "little") == pinned.data_ptr()


@pytest.mark.parametrize("captured", [True, False])
def test_a_kernel_that_a_graph_has_captured_outlives_its_runtime(xpu, captured):
    x = xpu.empty(64)
    gc.collect()
    with Trace() as trace:
        with xpu_core.activate():
            kernels.add[(1,)](x, x, x, 64, 64)
            if captured:
                with xpu.capturing():
                    kernels.add[(1,)](x, x, x, 64, 64)
        gc.collect()
    assert trace.calls["zeModuleDestroy"] == (not captured)


def test_a_kernel_that_is_dropped_while_another_thread_records_a_graph_stays_loaded(xpu, monkeypatch):
    def refuse(index):  # as PyTorch passes on SYCL's refusal
        raise RuntimeError("wait cannot be called for a queue which is recording to a command graph")

    x = xpu.empty(64)
    launcher = kernels.add[(1,)](x, x, x, 64, 64).run.launcher
    monkeypatch.setattr("torch.xpu.synchronize", refuse)
    with Trace() as trace:
        launcher.close()
    assert (launcher.closed, trace.calls["zeModuleDestroy"]) == (True, 0)
