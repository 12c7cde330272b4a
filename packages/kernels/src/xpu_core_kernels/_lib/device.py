"""The device that a tensor lives on: its tiles, and launches there."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xpu_core import Runtime, active, dispatcher, ensure_active
from xpu_core_kernels._lib.errors import InputError
from xpu_core_kernels._lib.layout import access, bulk_width, ceil_div
from xpu_core_kernels._lib.tiles import LANES, Budget, IntelLimits, Tile, Tiling, choose, cuda_budgets

_REMEMBERED = 1024
_RESERVED_SHARED_BYTES = 16384


class Grid(NamedTuple):
    """How a kernel that gives each program whole rows covers matrices."""

    height: int
    programs: int
    tile: Tile
    ends: bool
    constants: tuple[int, ...]
    """ROWS, COLUMNS, BLOCKS, STAGES, VEC and ENDS."""


class Device:
    """One torch device under one xpu-core runtime. CUDA needs none."""

    def __init__(self, where: torch.device) -> None:
        self.runtime: Runtime | None = None
        self._budgets: Callable[[Tiling, int, int, bool], Sequence[Budget]]
        if where.type == "cuda":
            if active() is not None:
                self.runtime = ensure_active("cuda")
            properties = torch.cuda.get_device_properties(where)
            self.cores: int = properties.multi_processor_count
            room = getattr(properties, "shared_memory_per_block_optin", 48 * 1024) - _RESERVED_SHARED_BYTES
            self._budgets = functools.partial(cuda_budgets, room)
        elif where.type in ("cpu", "xpu"):
            self.runtime = ensure_active(where.type)
            target = self.runtime.target
            self.cores = self.runtime.device.compute_units if target is None else target.cores
            self._budgets = lambda tiling, item_bytes, vector, ends: [
                tiling.cpu if target is None else tiling.intel(IntelLimits(target, vector, ends))
            ]
        else:
            raise InputError(f"The fused ops do not run on {where}; move the tensors to xpu, cuda or cpu.")
        self._is_cuda = where.type == "cuda"
        self._index = where.index or 0
        self._module: Any = torch.get_device_module(where)
        self._has_siblings = self._module.device_count() > 1
        self.tile = functools.lru_cache(_REMEMBERED)(self._tile)
        self.grid = functools.lru_cache(_REMEMBERED)(self._grid)
        self._launches: dict[tuple[object, ...], Callable[..., None]] = {}

    def _tile(self, tiling: Tiling, width: int, item_bytes: int, vector: int = 8, ends: bool = False) -> Tile:
        """The tile of a kernel, for rows of `width` elements of `item_bytes` each, with that VEC and ENDS."""
        return choose(self._budgets(tiling, item_bytes, vector, ends), bulk_width(width, ends), item_bytes)

    def access(self, tiling: Tiling, width: int, *strides: int) -> tuple[int, bool]:
        """VEC and ENDS, for inputs with those row strides, and contiguous outputs."""
        vector, ends = access(width, width, *strides)
        return (1, False) if ends and self._is_cuda and width < tiling.narrowest_cut_on_cuda else (vector, ends)

    def _grid(self, tiling: Tiling, elements: int, width: int, item_bytes: int, *strides: int) -> Grid:
        """For inputs with those row strides, and contiguous outputs."""
        vector, ends = self.access(tiling, width, *strides)
        height, tile = elements // width, self.tile(tiling, width, item_bytes, vector, ends)
        constants = (tile.rows, tile.columns, tile.blocks * tile.whole_rows, tile.stages, vector, ends)
        return Grid(height, ceil_div(height, tile.rows), tile, ends, constants)

    def launch(
        self,
        kernel: Any,
        programs: int,
        tile: Tile,
        tensors: tuple[Tensor | None, ...],
        scalars: tuple[float, ...],
        constants: tuple[int, ...],
    ) -> None:
        """Run `kernel(*tensors, *scalars, *constants)`."""
        if self._has_siblings and self._module.current_device() != self._index:
            with self._module.device(self._index):
                return self.launch(kernel, programs, tile, tensors, scalars, constants)
        key = id(kernel), tile, constants
        launch = self._launches.get(key)
        if launch is None:
            named = zip(kernel.arg_names[len(tensors) + len(scalars) :], constants, strict=True)
            lanes = {} if tile.lanes == LANES else {"threads_per_warp": tile.lanes}
            launch = self._launches[key] = dispatcher(kernel, **dict(named), num_warps=tile.warps, **lanes)
        return launch((programs,), *tensors, *scalars)


_devices: dict[torch.device, Device] = {}


def device_of(x: Tensor) -> Device:
    """The device of `x`. Activates xpu-core if `x` needs it."""
    device = _devices.get(x.device)
    if device is None or device.runtime is not active():
        device = _devices[x.device] = Device(x.device)
    return device
