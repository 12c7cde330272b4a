"""`CommandList` and `Buffer`. The simulated GPU encodes their commands and executes none."""

import ctypes
import types

import pytest
import torch

import xpu_core
from l0.harness import kernels
from l0.harness.spy import Spy
from l0.harness.trace import Trace
from xpu_core_l0 import Buffer, CommandList
from xpu_core_l0._ze.event import elapsed_seconds


def test_commands_are_recorded_in_order_and_run_many_times(xpu):
    source = torch.arange(64.0)
    with Buffer(256, torch.float32) as x, CommandList() as commands:
        launch = xpu_core.bind(kernels.add, x, x, x, 64, BLOCK=64)
        with Trace() as trace:
            commands.copy(x, source)
            launch((2, 3), x, x, x, 64, stream=commands.stream)
            commands.copy(source, x)
            assert trace.calls["zeCommandQueueExecuteCommandLists"] == 0
            assert [commands.run(), commands.run()] == [[], []]
        assert trace.commands[0].span == (x.data_ptr(), source.data_ptr(), 256)
    assert [command.kind for command in trace.commands] == ["copy", "barrier", "launch", "barrier", "copy", "barrier"]
    assert len({command.command_list for command in trace.commands}) == 1
    assert trace.launches[0].grid == (2, 3, 1)
    assert (trace.calls["zeCommandQueueExecuteCommandLists"], trace.failures) == (2, [])


def test_a_list_that_has_run_records_again_only_after_a_reset(xpu):
    x = xpu.empty(64)
    launch = xpu_core.bind(kernels.add, x, x, x, 64, BLOCK=64)
    with CommandList() as commands:
        commands.run()
        for record in (lambda: launch((1,), x, x, x, 64, stream=commands.stream), commands.mark):
            with pytest.raises(xpu_core.LaunchError, match=r"reset\(\)"):
                record()
        commands.reset()
        launch((1,), x, x, x, 64, stream=commands.stream)
    for use in (lambda: launch((1,), x, x, x, 64, stream=commands.stream), commands.run, commands.reset):
        with pytest.raises(xpu_core.LaunchError, match="closed"):
            use()


def test_a_list_with_an_unloaded_kernel_does_not_run(xpu):
    spy, x = Spy(), xpu.empty(64)
    with xpu_core.activate(plugins=[spy]), CommandList() as commands:
        xpu_core.bind(kernels.add, x, x, x, 64, BLOCK=64)((1,), x, x, x, 64, stream=commands.stream)
        spy.loads[0][1].close()
        with pytest.raises(xpu_core.LaunchError, match="add has been unloaded"):
            commands.run()


def test_marks_signal_timestamp_events_which_the_simulator_never_reaches(xpu):
    with Trace() as trace, CommandList() as commands:
        commands.mark()
        commands.mark()
        with pytest.raises(xpu_core.LaunchError, match="zeEventQueryKernelTimestamp returned ZE_RESULT_NOT_READY"):
            commands.run()
    assert len({command.signals for command in trace.commands} - {0}) == 2
    assert trace.calls["zeEventDestroy"] >= 2


def test_time_between_marks_survives_a_wrap_of_the_counter():
    gpu = types.SimpleNamespace(timestamp_bits=32, timer_tick_ns=80)
    assert elapsed_seconds(2**32 - 500, 500, gpu) == elapsed_seconds(0, 1000, gpu) == pytest.approx(80e-6)


def test_host_buffers_are_the_cpus_to_write_and_all_are_freed_once(xpu):
    with Trace() as trace:
        with Buffer(64, host=True) as host, Buffer(64) as device:
            ctypes.memmove(host.data_ptr(), b"triton", 6)
            assert ctypes.string_at(host.data_ptr(), 6) == b"triton"
        device.close()
    assert [trace.calls[name] for name in ("zeMemAllocHost", "zeMemAllocDevice", "zeMemFree")] == [1, 1, 2]
    with pytest.raises(xpu_core.LaunchError, match="Buffer is closed"):
        device.data_ptr()


def test_impossible_buffers_and_copies_are_refused(xpu):
    with pytest.raises(xpu_core.LimitError, match="0 bytes"):
        Buffer(0)
    with pytest.raises(xpu_core.LaunchError, match="zeMemAllocDevice returned ZE_RESULT_ERROR_UNSUPPORTED_SIZE"):
        Buffer(1 << 50)
    with Buffer(64) as buffer, CommandList() as commands:
        for source, words in [
            (torch.zeros(8), "32 bytes to 64"),
            (torch.zeros(4, 4).t(), "contiguous"),
            (b"", "bytes"),
        ]:
            with pytest.raises(xpu_core.ArgumentError, match=words):
                commands.copy(buffer, source)


def test_with_no_gpu_they_say_so():
    if torch.xpu.is_available():
        pytest.skip("this machine has a GPU")
    for make in (CommandList, lambda: Buffer(64)):
        with pytest.raises(xpu_core.MissingComponentError, match="Intel GPU"):
            make()
