"""Launches on the CPU. Tensors are used where they lie, and a launch returns when the kernel has ended."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from xpu_core import ArgumentError, Build, Device, DeviceAssertError, LaunchError, LimitError, pack_arguments
from xpu_core_cpu._executor.binary import Binary
from xpu_core_cpu._executor.kernel import Failure, Grid, LoadedKernel

_MAX_GRID = 2**31 - 1  # program ids are 32-bit
#: A kernel's arithmetic is fused once it has executed this many operations, and so many more for each that it has. By
#: then its launches have taken about half as long as fusing will.
_FUSION_AFTER, _FUSION_AFTER_EACH = 2_000_000, 40_000
#: While a check calls a launcher, this function runs the kernel. It gets the grid, the arguments and their bytes.
CHECKER: ContextVar[Callable[[CpuLauncher, Grid, tuple[Any, ...], list[bytes]], None] | None]
CHECKER = ContextVar("checker", default=None)


class CpuLauncher:
    def __init__(self, build: Build, device: Device, block_alignment: int) -> None:
        self.program, self.device = build.program, device
        self._block_alignment = block_alignment
        self.kernel = self._load(Binary.from_bytes(build.binary))
        self._fusion_after: float = _FUSION_AFTER + _FUSION_AFTER_EACH * self.kernel.binary.operations
        self._is_closed = False

    def __call__(self, grid_x: int, grid_y: int, grid_z: int, stream: int, /, *args: Any) -> None:
        grid, arguments = self._prepare(grid_x, grid_y, grid_z, args)
        if not all(grid):
            return
        if checker := CHECKER.get():
            checker(self, grid, args, arguments)
            return
        if self.kernel.executed > self._fusion_after:
            self._fuse()
        if failure := self.kernel.run(grid, arguments):
            raise self.assert_error(failure)

    def _fuse(self) -> None:
        """Go on with code that is faster, and takes longer to make."""
        from xpu_core_cpu._translator import translate

        self._fusion_after = math.inf
        self.kernel = self._load(translate(self.program, fuses=True))

    def _load(self, binary: Binary) -> LoadedKernel:
        program, threads = self.program, self.device.compute_units
        arguments = sum(not param.hidden for param in program.params)
        return LoadedKernel(
            binary, arguments, program.num_warps, program.sub_group_size, threads, self._block_alignment
        )

    def close(self) -> None:
        self._is_closed = True

    def _prepare(self, grid_x: int, grid_y: int, grid_z: int, args: tuple[Any, ...]) -> tuple[Grid, list[bytes]]:
        """The grid and the arguments' bytes. Raises if the launch cannot be right."""
        name, arguments = self.program.name, pack_arguments(self.program, self.device, args)
        try:
            x, y, z = grid = operator.index(grid_x), operator.index(grid_y), operator.index(grid_z)
        except TypeError:
            raise ArgumentError(f"The grid of kernel {name} must hold integers, not {grid_x, grid_y, grid_z}") from None
        threads = x * y * z * self.program.num_warps * self.program.sub_group_size
        if min(grid) < 0 or max(grid) > _MAX_GRID or threads >= 2**63:
            raise LimitError(
                f"The grid {grid} of kernel {name} is outside the device's limits: 0 to {_MAX_GRID} "
                "programs along each axis, and fewer than 2**63 threads. Give each program more work"
            )
        if self._is_closed:
            raise LaunchError(f"Kernel {name} has been unloaded. Compile it again")
        return grid, arguments

    def assert_error(self, failure: Failure) -> DeviceAssertError:
        name = self.program.name
        return DeviceAssertError(f"{failure.location}: a device_assert failed in kernel {name}: {failure.message}")
