"""Launches and copies that are recorded once and run many times, without SYCL."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import threading
from collections.abc import Iterator
from typing import Any

from xpu_core import ArgumentError, LaunchError, active
from xpu_core_l0 import _devices
from xpu_core_l0._ze import api, loader
from xpu_core_l0._ze.event import TimestampEvent
from xpu_core_l0._ze.handle import Owned

_FOREVER = 2**64 - 1
_streams = itertools.count(-1, -1)
_capturing = threading.Lock()


class CommandList(Owned):
    """A Level Zero command list on `xpu:index`. Its commands run in the order in which they were recorded.

    A launch that is given `stream` is recorded instead of run. The list holds addresses only: keep the tensors alive.
    Free it with `close()` or `with`.
    """

    def __init__(self, index: int | None = None) -> None:
        self._place = place = _devices.placement(index)
        from xpu_core_l0 import _native  # present, or finding the device would have said what to install

        self._recording, self._open_lists = _native.Recording(), _native.recordings
        self._events: list[TimestampEvent] = []
        self._captured: list[object] = []
        self.stream = next(_streams)
        self._group = place.gpu.compute_queue_group()
        description = api.CommandQueueDesc(ordinal=self._group, mode=api.Flag.COMMAND_QUEUE_MODE_ASYNCHRONOUS)
        self._queue = loader.create("zeCommandQueueCreate", place.context, place.gpu.handle, description)
        try:
            super().__init__(self._new_list())
        except loader.ZeError:
            loader.call("zeCommandQueueDestroy", self._queue)
            raise
        self._recording.list = self.handle
        self._open_lists[self.stream] = self._recording

    @contextlib.contextmanager
    def capture(self) -> Iterator[None]:
        """Record every Triton launch of the process instead of running it, those of the fused ops included.

        Tensors that PyTorch's operators make or are given in the block live as long as the recording. An operator that
        computes on the GPU cannot be recorded, and raises `LaunchError`.
        """
        from xpu_core_l0 import _native
        from xpu_core_l0._capture import OnlyTritonLaunches

        runtime = active()
        if runtime is None or runtime.device.driver != _devices.DRIVER:
            raise LaunchError(
                'Only this driver\'s launches can be captured. Call activate(device="gpu", launcher="auto")'
            )
        self._while_recording()
        if not _capturing.acquire(blocking=False):
            raise LaunchError("Another command list is capturing. End that block first")
        try:
            _native.capture(self.stream)
            with OnlyTritonLaunches(runtime.device.torch_type, self._captured):
                yield
        finally:
            _native.capture(None)
            _capturing.release()

    def copy(self, destination: Any, source: Any) -> None:
        """Record a copy between contiguous tensors or buffers of equal size, on the CPU or the GPU."""
        for side in (destination, source):
            if not hasattr(side, "data_ptr") or not getattr(side, "is_contiguous", lambda: True)():
                raise ArgumentError(
                    f"A copy needs contiguous tensors or buffers, and this {type(side).__name__} is not"
                )
        if destination.nbytes != source.nbytes:
            raise ArgumentError(f"Cannot copy {source.nbytes} bytes to {destination.nbytes}. Make the sizes equal")
        with self._recording:
            handle = self._while_recording()
            if source.nbytes:
                span = (destination.data_ptr(), source.data_ptr(), source.nbytes)
                loader.call("zeCommandListAppendMemoryCopy", handle, *span, None, 0, None)
                loader.call("zeCommandListAppendBarrier", handle, None, 0, None)

    def mark(self) -> None:
        """Record a timestamp. `run()` returns the time from each to the next."""
        with self._recording:
            handle = self._while_recording()
            self._events.append(TimestampEvent(self._place.context, self._place.gpu))
            loader.call("zeCommandListAppendBarrier", handle, self._events[-1].handle, 0, None)

    def run(self) -> list[float]:
        """Wait for PyTorch's work on the device, run the list and wait for it. Returns the seconds between marks."""
        with self._recording:
            handle = self.handle
            for launcher in self._recording.launchers:
                if launcher.closed or launcher.place.gpu.handle != self._place.gpu.handle:
                    state = "has been unloaded" if launcher.closed else "is loaded on another device"
                    raise LaunchError(f"Kernel {launcher.name} {state}. Call reset() and record the list again")
            if self._recording.list:
                self._recording.list = 0
                loader.call("zeCommandListClose", handle)
            for event in self._events:
                event.reset()
            self._place.wait()
            loader.call("zeCommandQueueExecuteCommandLists", self._queue, 1, ctypes.c_void_p(handle), None)
            loader.call("zeCommandQueueSynchronize", self._queue, _FOREVER)
            return [later.seconds_since(earlier) for earlier, later in itertools.pairwise(self._events)]

    def reset(self) -> None:
        """Forget all commands, and record anew."""
        with self._recording:
            # Not zeCommandListReset: some drivers lose memory each time that they reset a long list.
            old, self._handle = self.handle, self._new_list()
            self._discard(old)
            self._recording.list = self.handle

    def _destroy(self, handle: int) -> None:
        with self._recording:
            del self._open_lists[self.stream]
            self._discard(handle)
            loader.call("zeCommandQueueDestroy", self._queue)

    def _new_list(self) -> int:
        description = api.CommandListDesc(commandQueueGroupOrdinal=self._group)
        return loader.create("zeCommandListCreate", self._place.context, self._place.gpu.handle, description)

    def _while_recording(self) -> int:
        if self.handle and not self._recording.list:
            raise LaunchError("This command list has run, so it takes no more commands. Call reset() first")
        return self.handle

    def _discard(self, handle: int) -> None:
        self._recording.list = 0
        loader.call("zeCommandListDestroy", handle)
        self._recording.launchers.clear()
        self._captured.clear()
        while self._events:
            self._events.pop().close()
