"""Triton kernels on the emulated GPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from xpu_core import ArgumentError, Launcher, Program
from xpu_core_cpu._emulation.graphs import is_in_graph, may_move_to_host
from xpu_core_cpu._emulation.places import GPU, HOST, PRESUMED_GPU, XPU, is_pinned, place_of, put


class DeviceCheckingLauncher:
    """Refuses host tensors unless they are pinned. The launcher inside it sees all tensors as the CPU's."""

    def __init__(self, launcher: Launcher, program: Program) -> None:
        self._launcher, self._kernel_name = launcher, program.name
        self._pointers = [(number, param.name) for number, param in enumerate(program.params) if param.type == "ptr"]
        self.close: Callable[[], None] = launcher.close

    def __call__(self, grid_x: int, grid_y: int, grid_z: int, stream: int, /, *values: Any) -> None:
        with torch._C.DisableTorchFunction():
            # `triton.reinterpret` gives a wrapper that has the tensor as its `base`.
            given = ((name, getattr(values[at], "base", values[at])) for at, name in self._pointers if at < len(values))
            tensors = [(name, each, place_of(each)) for name, each in given if isinstance(each, Tensor)]
            is_on_gpu = any(place is GPU for _, _, place in tensors)
            for name, tensor, place in tensors:
                if place is HOST and _is_out_of_reach(tensor):
                    raise ArgumentError(
                        f"Argument {name} of kernel {self._kernel_name}: the tensor is on cpu, but the kernel runs on "
                        f"{XPU}. Move it with .to('xpu')"
                    )
                if place is PRESUMED_GPU and is_on_gpu and not may_move_to_host.is_set():
                    put(tensor, GPU)
            self._launcher(grid_x, grid_y, grid_z, stream, *values)


def _is_out_of_reach(tensor: Tensor) -> bool:
    if not tensor.numel() or not tensor.is_cpu or is_pinned(tensor):
        return False
    # Inside a subclass's `__torch_dispatch__` our mode is off, and new tensors get their place only when it returns.
    return torch._C._len_torch_dispatch_stack() > 0 and not is_in_graph()
