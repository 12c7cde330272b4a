"""Kernels on real SYCL queues of the simulated GPU, seen through the tracing and validation layers."""

import gc
import inspect
import struct
import sys
import threading
from collections import Counter

import numpy
import pytest
import torch

import xpu_core
from l0.harness import kernels
from l0.harness.machine import BMG, PVC
from l0.harness.remote import on
from l0.harness.spy import Spy
from l0.harness.trace import Trace, hidden_arguments
from xpu_core_l0 import CommandList, _devices
from xpu_core_l0._launcher import GpuLauncher

PROFILING = ("sys.setprofile", "object.__getattr__")


def address(tensor):
    return struct.pack("<Q", tensor.data_ptr())


def load_norm(xpu):
    """The build and the driver's own launcher of a kernel that takes x, weight, out, stride, n and eps."""
    spy, x = Spy(), xpu.empty(1024)
    with xpu_core.activate(plugins=[spy]):
        spy.kernel = kernels.norm.warmup(x, x, x, 1000, 1000, 1e-6, 1024, grid=(1,))
    return spy, x


@on(BMG, PVC)
def test_the_chosen_build_is_loaded_in_the_context_of_the_queue(xpu, capfd):
    spy, x = Spy(), xpu.empty(4096)
    with xpu_core.activate(plugins=[spy]) as runtime, Trace() as trace:
        kernel = kernels.norm[(5, 3, 2)](x, x, x, 4001, 4001, 0.5, 4096)
    ((build, _),), (module,), (launch,) = spy.loads, trace.modules, trace.launches
    assert (module.context, module.native, module.code) == (_devices.placement().context, True, build.binary)
    assert xpu_core.read_zebin(module.code)[0].registers == kernel.n_regs == 256
    assert runtime.report().kernels[0].default_spill_bytes > kernel.n_spills
    assert (launch.grid, launch.group) == ((5, 3, 2), (128, 1, 1))
    scalars = (struct.pack("<i", 4001), struct.pack("<i", 4001), struct.pack("<f", 0.5))
    assert launch.arguments == (address(x),) * 3 + scalars + hidden_arguments(kernel)
    assert trace.failures == []
    assert capfd.readouterr() == ("", "")


@on(BMG, PVC)
def test_a_launch_keeps_its_place_among_the_queues_other_work(xpu):
    x, y = xpu.empty(64), xpu.empty(64)
    kernels.add[(1,)](x, x, y, 64, 64)
    xpu.synchronize()
    with Trace() as trace:
        xpu.copy(x, y)
        kernels.add[(1,)](x, x, y, 64, 64)
        xpu.copy(x, y)
    before, launch, after = (command for command in trace.commands if command.kind != "barrier")
    assert (before.kind, launch.kind, after.kind) == ("copy", "launch", "copy")
    assert before.signals in launch.waits
    assert launch.signals in after.waits


@on(BMG, PVC)
def test_launches_follow_the_current_stream(xpu):
    x, first = xpu.empty(64), xpu.current[0]
    kernels.add[(1,)](x, x, x, 64, 64)
    xpu.current[0] = xpu.new_stream(0)
    with Trace() as trace:
        xpu.copy(x, xpu.empty(64))
        kernels.add[(1,)](x, x, x, 64, 64)
        xpu.current[0] = first
        kernels.add[(1,)](x, x, x, 64, 64)
    copy, there, back = (command for command in trace.commands if command.kind != "barrier")
    assert copy.signals in there.waits
    assert there.signals not in back.waits


@on(BMG, PVC)
@pytest.mark.parametrize("way", ["queue", "list"])
def test_threads_never_mix_their_arguments(xpu, way):
    spy, x = load_norm(xpu)
    launcher, interval = spy.loads[0][1], sys.getswitchinterval()

    def work(number, stream):
        for _ in range(100):
            launcher(number, 1, 1, stream, x, x, x, number, number, float(number))

    with CommandList() as one, CommandList() as other, Trace() as trace:
        streams = (one.stream, other.stream) if way == "list" else (xpu.new_stream(0).sycl_queue for _ in range(2))
        streams = list(streams)
        threads = [threading.Thread(target=work, args=(number, streams[number % 2])) for number in range(1, 5)]
        sys.setswitchinterval(1e-5)
        for step in (threading.Thread.start, threading.Thread.join):
            for thread in threads:
                step(thread)
        sys.setswitchinterval(interval)
    seen = Counter(
        (launch.grid[0], *struct.unpack("<iif", b"".join(launch.arguments[3:6]))) for launch in trace.launches
    )
    assert seen == {(number,) * 4: 100 for number in range(1, 5)}


def test_unusual_values_reach_the_driver_as_core_packs_them(xpu):
    spy, x = load_norm(xpu)
    build, launcher = spy.loads[0]
    values = (x.data_ptr(), None, x, numpy.int64(-7), True, 3)
    with Trace() as trace:
        launcher(numpy.int32(2), 1, 1, xpu.current[0].sycl_queue, *values)
        launcher(1, 1, 1, xpu.current[0].sycl_queue, x, x, x, -(2**31), 2**31 - 1, 1e300)
    first, second = trace.launches
    packed = xpu_core.pack_arguments(build.program, xpu_core.active().device, values)
    assert first.arguments[:6] == (packed[0], 8, *packed[2:])  # a null pointer has a size and no bytes
    assert first.grid == (2, 1, 1)
    assert struct.unpack("<iif", b"".join(second.arguments[3:6])) == (-(2**31), 2**31 - 1, float("inf"))


def test_bad_launches_are_refused_before_the_driver_sees_them(xpu):
    spy, x = load_norm(xpu)
    launcher, head, tail = spy.loads[0][1], (1, 1, 1, xpu.current[0].sycl_queue), (8, 8, 1.0)
    argument, limit = xpu_core.ArgumentError, xpu_core.LimitError
    cases = [
        ((*head, x, torch.zeros(4), x, *tail), argument, r"weight.*on cpu.*\.to\('xpu'\)"),
        ((*head, x, x, "x", *tail), argument, "expected a tensor"),
        ((*head, x, x, -1, *tail), argument, "outside"),
        ((*head, x, x, x, 2**31, 8, 1.0), argument, "stride.*2147483648 is outside"),
        ((*head, x, x, x, 8, 8.5, 1.0), argument, "expected an integer"),
        ((*head, x, x, x, 8, 8, None), argument, "expected a number"),
        ((*head, x, x, x, 8, 8), argument, "takes 6.*got 5"),
        ((1, 1), argument, "integers for its grid"),
        ((1.5, *head[1:], x, x, x, *tail), argument, "integers for its grid"),
        ((1, 1, 1, 0, x, x, x, *tail), argument, "sycl_queue"),
        ((1, 1, 1, -(10**9), x, x, x, *tail), xpu_core.LaunchError, "command list is closed"),
        ((2**31, *head[1:], x, x, x, *tail), limit, "grid"),
        ((1, -1, *head[2:], x, x, x, *tail), limit, "grid"),
    ]
    with Trace() as trace:
        for arguments, kind, words in cases:
            with pytest.raises(kind, match=words):
                launcher(*arguments)
        with pytest.raises(argument, match="positional"):
            launcher(*head, x, x, x, 8, 8, eps=1.0)
        launcher(4, 0, 1, head[3], x, x, x, *tail)  # an empty grid
    assert trace.calls == {}


def test_a_cpu_tensor_is_a_clear_error(xpu):
    x = xpu.empty(64)
    kernels.add[(1,)](x, x, x, 64, 64)
    with pytest.raises(xpu_core.ArgumentError, match=r"Argument y .*kernel add: the tensor is on cpu.*runs on xpu"):
        kernels.add[(1,)](x, torch.zeros(64), x, 64, 64)


def test_code_that_does_not_fit_is_refused_and_leaves_nothing_loaded(xpu):
    from dataclasses import replace

    spy, _ = load_norm(xpu)
    build, device = spy.loads[0][0], xpu_core.active().device
    program = build.program
    cases = [
        (program, build.binary[:100], xpu_core.LaunchError, "zeModuleCreate returned ZE_RESULT_ERROR"),
        (replace(program, name="other"), build.binary, xpu_core.LaunchError, "INVALID_KERNEL_NAME"),
        (
            replace(program, params=program.params[1:]),
            build.binary,
            xpu_core.LaunchError,
            f"takes {len(program.params)} arguments",
        ),
        (replace(program, local_memory_bytes=1 << 20), build.binary, xpu_core.LimitError, "local memory"),
        (replace(program, num_warps=64), build.binary, xpu_core.LimitError, "2048 work-items"),
    ]
    with Trace() as trace:
        for wrong, binary, kind, words in cases:
            with pytest.raises(kind, match=words):
                GpuLauncher(wrong, binary, device)
    assert (trace.calls["zeModuleDestroy"], trace.calls["zeKernelDestroy"]) == (2, 1)


@on(BMG, PVC)
def test_a_kernel_is_unloaded_once_when_nobody_holds_it(xpu):
    gc.collect()
    spy, x = load_norm(xpu)
    launcher = spy.loads[0][1]
    spy.kernel[(1, 1, 1)](x, x, x, 8, 8, 1.0, 1024)
    with Trace() as trace:
        del spy.kernel
        gc.collect()
        launcher.close()
    assert (trace.calls["zeKernelDestroy"], trace.calls["zeModuleDestroy"], trace.failures) == (1, 1, [])
    with pytest.raises(xpu_core.LaunchError, match="unloaded"):
        launcher(1, 1, 1, xpu.current[0].sycl_queue, x, x, x, 8, 8, 1.0)


@pytest.mark.parametrize("count", [0, 19])
def test_warm_launches_call_no_hook_no_check_and_no_file(xpu, count):
    kernel, spy, x = kernels.nineteen if count else kernels.no_arguments, Spy(), xpu.empty(4)
    arguments = ((x, 7, 0.5) * 7)[:count]
    events, functions, watching = [], Counter(), False

    def profile(frame, event, argument):
        if event == "call":
            functions[frame.f_code.co_filename] += 1

    sys.addaudithook(lambda event, details: watching and event not in PROFILING and events.append(event))
    with xpu_core.activate(plugins=[spy]):
        with Trace() as trace:
            compiled = kernel[(1,)](*arguments)
            hooks, _ = spy.calls.copy(), trace.calls.clear()
            for _ in range(100):
                kernel[(1,)](*arguments)
        watching = True
        sys.setprofile(profile)
        for _ in range(10_000):
            kernel[(1,)](*arguments)
        sys.setprofile(None)
        watching = False
    assert hooks == spy.calls == {"xpu_select_grf": 1, "xpu_launch": 1, "xpu_kernel_ready": 1}
    assert events == []  # opening a file, importing and calling through ctypes all raise one
    too_slow = ("pluggy", "pydantic", "arguments.py", "_l0")
    assert not [name for name in functions if any(word in name for word in too_slow)]
    assert functions[inspect.getfile(type(kernel))] == 2 * 10_000  # of Triton's code, only `kernel[grid]` itself
    assert trace.calls["zeCommandListAppendLaunchKernel"] == 100
    assert trace.calls["zeKernelSetArgumentValue"] == 100 * (count + len(hidden_arguments(compiled)))
    assert not {"zeMemGetAllocProperties", "zeDeviceGetProperties", "zeModuleCreate"} & trace.calls.keys()
