"""The device that a tensor lives on: its tiles, and a short way to launch kernels there."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

import xpu_core

from . import _tiles
from ._errors import InputError
from ._layout import ceil_div
from ._tiles import Kind, Tile
from ._triton.launcher import Launcher, launcher_of

_REMEMBERED = 1024


class Cover(NamedTuple):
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
        self.runtime: xpu_core.Runtime | None = None
        if where.type == "cuda":
            if xpu_core.active() is not None:
                self.runtime = xpu_core.ensure_active("cuda")
            properties = torch.cuda.get_device_properties(where)
            self.cores: int = properties.multi_processor_count
            self._budgets = _tiles.cuda_budgets(getattr(properties, "shared_memory_per_block_optin", 48 * 1024))
        elif where.type in ("cpu", "xpu"):
            self.runtime = xpu_core.ensure_active("cpu" if where.type == "cpu" else "xpu")
            target = self.runtime.target
            self.cores = self.runtime.device.compute_units if target is None else target.cores
            self._budgets = _tiles.cpu_budgets() if target is None else _tiles.intel_budgets(target)
        else:
            raise InputError(f"The fused ops do not run on {where}; move the tensors to xpu, cuda or cpu.")
        self._index = where.index or 0
        self._module: Any = torch.get_device_module(where)
        self._has_siblings = self._module.device_count() > 1
        self.tile = functools.lru_cache(_REMEMBERED)(self._tile)
        self.cover = functools.lru_cache(_REMEMBERED)(self._cover)
        self._built: dict[tuple[object, ...], Launcher] = {}

    def _tile(self, kind: Kind, width: int, item_bytes: int) -> Tile:
        """The tile of a kind of kernel, for rows of `width` elements of `item_bytes` each."""
        return _tiles.choose(self._budgets[kind], width, item_bytes)

    def _cover(self, kind: Kind, shape: torch.Size, item_bytes: int) -> Cover:
        """How a kernel that gives each program whole rows covers a tensor."""
        width = shape[-1] if shape else 1
        height, tile = shape[:-1].numel() if width else 0, self.tile(kind, width, item_bytes)
        return Cover(height, width, ceil_div(height, tile.rows), tile.warps, tile.rows, tile.columns, tile.whole_rows)

    def launch(
        self,
        kernel: Any,
        programs: int,
        warps: int,
        tensors: tuple[Tensor | None, ...],
        scalars: tuple[float, ...],
        constants: tuple[int, ...],
    ) -> None:
        """Run `kernel(*tensors, *scalars, *constants)`.

        Triton's own dispatch costs more than a small kernel runs for, so it sees only the first call of each build.
        Our kernels are not specialised on scalars, which leaves dtypes, alignment and constants to tell builds apart.
        """
        if self._has_siblings and self._module.current_device() != self._index:
            with self._module.device(self._index):
                return self.launch(kernel, programs, warps, tensors, scalars, constants)
        signature: list[object] = [id(kernel), warps, constants]
        addresses: list[int | None] = []
        for tensor in tensors:
            if tensor is None:
                addresses.append(None)
                signature.append(None)
            else:
                address = tensor.data_ptr()
                addresses.append(address)
                signature.append((tensor.dtype, "unaligned") if address & 15 else tensor.dtype)
        key = tuple(signature)
        built = self._built.get(key)
        if built is not None:
            run, fixed, get_stream = built
            return run(programs, 1, 1, get_stream(self._index), *fixed, *addresses, *scalars, *constants)
        compiled = kernel[(programs,)](*tensors, *scalars, *constants, num_warps=warps)
        if compiled is not None:  # Triton's interpreter builds nothing.
            self._built[key] = launcher_of(compiled, (*addresses, *scalars, *constants))
        return None


_devices: dict[torch.device, Device] = {}


def device_of(x: Tensor) -> Device:
    """The device of `x`. Activates xpu-core if `x` needs it."""
    device = _devices.get(x.device)
    if device is None or device.runtime is not xpu_core.active():
        device = _devices[x.device] = Device(x.device)
    return device
