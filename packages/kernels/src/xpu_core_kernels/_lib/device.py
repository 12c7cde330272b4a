"""The device that a tensor lives on: its tiles, and launches there."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xpu_core import Runtime, active, dispatcher, ensure_active
from xpu_core_kernels._lib.errors import InputError
from xpu_core_kernels._lib.layout import ceil_div
from xpu_core_kernels._lib.tiles import Budget, IntelLimits, Tile, Tiling, choose

_REMEMBERED = 1024
_RESERVED_SHARED_BYTES = 16384


class Grid(NamedTuple):
    """A tensor as a matrix, and its tile. An empty one has no programs."""

    height: int
    width: int
    programs: int
    warps: int
    rows: int
    columns: int
    whole_rows: bool


class Device:
    """One torch device under one xpu-core runtime. CUDA needs none."""

    def __init__(self, where: torch.device) -> None:
        self.runtime: Runtime | None = None
        self._budget: Callable[[Tiling], Budget]
        if where.type == "cuda":
            if active() is not None:
                self.runtime = ensure_active("cuda")
            properties = torch.cuda.get_device_properties(where)
            self.cores: int = properties.multi_processor_count
            room = getattr(properties, "shared_memory_per_block_optin", 48 * 1024) - _RESERVED_SHARED_BYTES
            self._budget = lambda tiling: tiling.cuda(room)
        elif where.type in ("cpu", "xpu"):
            self.runtime = ensure_active(where.type)
            target = self.runtime.target
            self.cores = self.runtime.device.compute_units if target is None else target.cores
            self._budget = lambda tiling: tiling.cpu if target is None else tiling.intel(IntelLimits(target))
        else:
            raise InputError(f"The fused ops do not run on {where}; move the tensors to xpu, cuda or cpu.")
        self._index = where.index or 0
        self._module: Any = torch.get_device_module(where)
        self._has_siblings = self._module.device_count() > 1
        self.tile = functools.lru_cache(_REMEMBERED)(self._tile)
        self.grid = functools.lru_cache(_REMEMBERED)(self._grid)
        self._launches: dict[tuple[object, ...], Callable[..., None]] = {}

    def _tile(self, tiling: Tiling, width: int, item_bytes: int) -> Tile:
        """The tile of a kernel, for rows of `width` elements of `item_bytes` each."""
        return choose(self._budget(tiling), width, item_bytes)

    def _grid(self, tiling: Tiling, shape: torch.Size, item_bytes: int) -> Grid:
        """How a kernel that gives each program whole rows covers a tensor."""
        width = shape[-1] if shape else 1
        height, tile = shape[:-1].numel() if width else 0, self.tile(tiling, width, item_bytes)
        return Grid(height, width, ceil_div(height, tile.rows), tile.warps, tile.rows, tile.columns, tile.whole_rows)

    def launch(
        self,
        kernel: Any,
        programs: int,
        warps: int,
        tensors: tuple[Tensor | None, ...],
        scalars: tuple[float, ...],
        constants: tuple[int, ...],
    ) -> None:
        """Run `kernel(*tensors, *scalars, *constants)`."""
        if self._has_siblings and self._module.current_device() != self._index:
            with self._module.device(self._index):
                return self.launch(kernel, programs, warps, tensors, scalars, constants)
        key = id(kernel), warps, constants
        launch = self._launches.get(key)
        if launch is None:
            named = zip(kernel.arg_names[len(tensors) + len(scalars) :], constants, strict=True)
            launch = self._launches[key] = dispatcher(kernel, **dict(named), num_warps=warps)
        return launch((programs,), *tensors, *scalars)


_devices: dict[torch.device, Device] = {}


def device_of(x: Tensor) -> Device:
    """The device of `x`. Activates xpu-core if `x` needs it."""
    device = _devices.get(x.device)
    if device is None or device.runtime is not active():
        device = _devices[x.device] = Device(x.device)
    return device
