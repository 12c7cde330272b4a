"""Launches on the CPU. Tensors are used where they lie, and a launch returns when the kernel has ended."""

from __future__ import annotations

import ctypes
import operator
import os
import threading
from typing import Any

from xpu_core import ArgumentError, Build, Device, DeviceAssertError, LaunchError, LimitError, pack_arguments
from xpu_core_cpu._asserts import ASSERT_SLOTS
from xpu_core_cpu._opencl import OpenCl

_MAX_GRID = 2**31 - 1  # program ids are 32-bit
_Sizes = ctypes.c_size_t * 3

_shared: OpenCl | None = None
#: The process that started the runtime, or is starting it, and a lock for that.
_starter: dict[None, tuple[int, threading.Lock]] = {}


def _opencl() -> OpenCl:
    global _shared
    pid, starting = _starter.get(None) or _starter.setdefault(None, (os.getpid(), threading.Lock()))
    if pid != os.getpid():
        raise LaunchError(
            "The CPU device was in use before this process was forked, and its threads do not survive a fork. "
            'Start the process with "spawn", as in DataLoader(multiprocessing_context="spawn")'
        )
    if _shared is None:
        with starting:
            _shared = _shared or OpenCl()
    return _shared


class CpuLauncher:
    def __init__(self, build: Build, device: Device) -> None:
        self._program, self._device = build.program, device
        self._lock = threading.Lock()
        self._group = _Sizes(build.num_warps * build.sub_group_size, 1, 1)
        self._flush_prints = ctypes.CDLL(None).fflush
        self._failure = (ctypes.c_uint64 * ASSERT_SLOTS)()
        opencl, params = _opencl(), build.program.params
        self._kernel: int | None = opencl.load(build.binary[1:], build.program.name)
        self._is_pointer = [param.type == "ptr" for param in params if not param.hidden]
        self._bound: list[bytes | None] = [None] * len(self._is_pointer)
        for index, param in enumerate(params):
            if param.type == "local":
                opencl.call("clSetKernelArg", self._kernel, index, max(param.size_bytes, 1), None)
            elif param.type == "null":
                opencl.call("clSetKernelArgMemPointerINTEL", self._kernel, index, None)
        for slot in range(ASSERT_SLOTS * build.binary[0]):
            address = ctypes.addressof(self._failure) + 8 * slot
            opencl.call("clSetKernelArgMemPointerINTEL", self._kernel, len(params) + slot, address)

    def __call__(self, grid_x: int, grid_y: int, grid_z: int, stream: int, /, *args: Any) -> None:
        opencl = _opencl()
        values = pack_arguments(self._program, self._device, args)
        x, y, z = self._grid(grid_x, grid_y, grid_z)
        with self._lock:
            if self._kernel is None:
                raise LaunchError(f"Kernel {self._program.name} has been unloaded. Compile it again")
            if not (x and y and z):
                return
            for index, value in enumerate(values):
                if value == self._bound[index]:
                    continue
                if self._is_pointer[index]:
                    opencl.call("clSetKernelArgMemPointerINTEL", self._kernel, index, int.from_bytes(value, "little"))
                else:
                    opencl.call("clSetKernelArg", self._kernel, index, len(value), value)
                self._bound[index] = value
            items = _Sizes(x * self._group[0], y, z)
            try:
                opencl.call(
                    "clEnqueueNDRangeKernel", opencl.queue, self._kernel, 3, None, items, self._group, 0, None, None
                )
            finally:  # after Ctrl-C too, the kernel must end before its tensors can be freed
                opencl.call("clFinish", opencl.queue)
            self._flush_prints(None)
            if self._failure[0]:
                raise self._take_failure()

    def close(self) -> None:
        if _shared and _shared.pid == os.getpid():
            with self._lock:
                kernel, self._kernel = self._kernel, None
                if kernel is not None:
                    _shared.call("clReleaseKernel", kernel)

    def _grid(self, *sizes: int) -> list[int]:
        try:
            grid = [operator.index(size) for size in sizes]
        except TypeError:
            raise ArgumentError(f"The grid of kernel {self._program.name} must hold integers, not {sizes}") from None
        if min(grid) < 0 or max(grid) > _MAX_GRID or grid[0] * grid[1] * grid[2] * self._group[0] >= 2**63:
            raise LimitError(
                f"The grid {sizes} of kernel {self._program.name} is outside the device's limits: 0 to {_MAX_GRID} "
                "programs along each axis, and fewer than 2**63 threads. Give each program more work"
            )
        return grid

    def _take_failure(self) -> DeviceAssertError:
        message, file = (ctypes.string_at(address).decode(errors="replace") for address in self._failure[:2])
        line = self._failure[2]
        self._failure[0] = 0
        return DeviceAssertError(f"{file}:{line}: a device_assert failed in kernel {self._program.name}: {message}")
