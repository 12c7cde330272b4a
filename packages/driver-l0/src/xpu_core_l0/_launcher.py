"""Loads native code on a device. The launch itself is in _host/launcher.c, which `_sycl.shim()` has loaded."""

from __future__ import annotations

import operator
import os
import struct
from contextlib import ExitStack
from typing import Any, NoReturn

from xpu_core import ArgumentError, Device, LaunchError, LimitError, Param, Program, pack_arguments
from xpu_core_l0 import _devices, _native, _sycl
from xpu_core_l0._ze import api, loader
from xpu_core_l0._ze.module import Kernel, Module

#: Triton's program ids are signed 32-bit numbers.
_MAX_PROGRAMS = 2**31 - 1
_NATIVE_CALLS = ("zeKernelSetArgumentValue", "zeCommandListAppendLaunchKernel", "zeCommandListAppendBarrier")
#: A kernel may follow pointers that it reads from memory.
_ANY_MEMORY = (
    api.Flag.KERNEL_INDIRECT_ACCESS_FLAG_HOST
    | api.Flag.KERNEL_INDIRECT_ACCESS_FLAG_DEVICE
    | api.Flag.KERNEL_INDIRECT_ACCESS_FLAG_SHARED
)
_kept_for_graphs: list[ExitStack] = []


class GpuLauncher(_native.Launcher):
    """A kernel in the context of PyTorch's queue. `stream` is a SYCL queue's address, or a `CommandList`'s stream."""

    def __init__(self, program: Program, binary: bytes, device: Device) -> None:
        self.name, self.closed = program.name, False
        self._program, self._device, self._pid = program, device, os.getpid()
        self.place = place = _devices.placement(device.index)
        self._max_grid = [min(limit, _MAX_PROGRAMS) for limit in place.gpu.max_grid]
        group_size = program.num_warps * program.sub_group_size
        _check_limits(program, group_size, place)
        shim = _sycl.shim()
        with ExitStack() as resources:
            try:
                module = resources.enter_context(Module(place.context, place.gpu.handle, binary))
                kernel = resources.enter_context(Kernel(module, program.name))
                _set_fixed_state(kernel, program, group_size)
            except loader.ZeError as error:
                advice = "If the GPU's driver has changed since the build, run `xpu-core cache clear`"
                raise LaunchError(
                    f"Kernel {self.name} cannot be loaded: {error}. {advice}\n{error.log}".strip()
                ) from None
            self._wrapped = wrapped = shim.wrap(place.queue, module.handle, kernel.handle)
            resources.callback(shim.unwrap, wrapped)
            addresses = (*map(loader.address_of, _NATIVE_CALLS), shim.submit_address, kernel.handle, wrapped)
            super().__init__(
                struct.pack("6P4I", *addresses, *self._max_grid, group_size),
                b"".join(map(_describe, program.params)),
                sum(not param.hidden for param in program.params),
            )
            self._resources = resources.pop_all()

    def close(self) -> None:
        if os.getpid() == self._pid and self._shut():  # a forked child must not touch the GPU
            self.closed = True
            # A graph may replay the kernel at any time, and waiting would break a capture in progress. Never unload it.
            if _sycl.shim().is_captured(self._wrapped) or self.place.is_capturing():
                _kept_for_graphs.append(self._resources)
                return
            try:
                self.place.wait()  # a kernel must outlive its launches
            except RuntimeError:  # SYCL refuses while another thread or stream records a graph
                _kept_for_graphs.append(self._resources)
                return
            self._resources.close()

    def _pack(self, args: tuple[Any, ...]) -> bytes:
        """Called by launcher.c for values that it cannot convert itself.

        Validates all, and packs them as 64-bit words.
        """
        try:
            *grid, stream = (operator.index(args[n]) for n in range(4))
        except (IndexError, TypeError):
            raise ArgumentError(f"Kernel {self.name} needs integers for its grid and stream, not {args[:4]}") from None
        if not all(0 <= size <= limit for size, limit in zip(grid, self._max_grid, strict=True)):
            raise LimitError(
                f"The grid {tuple(grid)} of kernel {self.name} is outside 0 to {tuple(self._max_grid)}. "
                "Give each program more work"
            )
        values = pack_arguments(self._program, self._device, args[4:])
        if not 0 < abs(stream) < 2**63:
            raise ArgumentError(f"Kernel {self.name} got stream {stream}. Pass torch.xpu.current_stream().sycl_queue")
        return struct.pack("<4q", *grid, stream) + b"".join(value.ljust(8, b"\0") for value in values)

    def _fail(self, what: str, code: int, detail: bytes) -> NoReturn:
        """Called by launcher.c to raise an error. `what` is a keyword, or the Level Zero call that failed."""
        if what == "keywords":
            raise ArgumentError(f"The launcher of kernel {self.name} takes positional arguments only")
        causes = {
            "closed": "it has been unloaded. Launch it through an active runtime",
            "list": "its command list is closed or has run. Call reset() on the list, or create another",
            "sycl": detail.decode(errors="replace"),
        }
        raise LaunchError(f"Kernel {self.name} cannot be launched: {causes.get(what) or loader.ZeError(what, code)}")


def _check_limits(program: Program, group_size: int, place: _devices.Placement) -> None:
    for need, limit, unit in (
        (program.local_memory_bytes, place.gpu.local_memory_bytes, "bytes of local memory"),
        (group_size, place.gpu.max_work_group_size, "work-items in a group"),
    ):
        if need > limit:
            raise LimitError(
                f"Kernel {program.name} needs {need} {unit}, and {place.gpu.name} has {limit}. "
                "Use smaller blocks or fewer warps"
            )


def _set_fixed_state(kernel: Kernel, program: Program, group_size: int) -> None:
    """Set what is the same for every launch: the group size and the hidden arguments."""
    count = kernel.properties().numKernelArgs
    if count != len(program.params):
        raise LaunchError(
            f"The native code of kernel {program.name} takes {count} arguments, and its SPIR-V {len(program.params)}. "
            "Run `xpu-core cache clear`"
        )
    loader.call("zeKernelSetGroupSize", kernel.handle, group_size, 1, 1)
    loader.call("zeKernelSetIndirectAccess", kernel.handle, _ANY_MEMORY)
    for index, param in enumerate(program.params):
        if param.hidden:
            loader.call("zeKernelSetArgumentValue", kernel.handle, index, param.size_bytes, None)


def _describe(param: Param) -> bytes:
    """The parameter as the `Param` struct of _host/arguments.h."""
    kind = "u" if param.type == "i1" else "f" if param.type == "bf16" else param.type[0]
    return struct.pack("3I", ord(kind), param.size_bytes, int(param.type[1:]) if kind in "iu" else 0)
