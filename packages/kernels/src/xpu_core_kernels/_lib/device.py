"""The device that a tensor lives on: its tiles, and launches there."""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from triton.errors import TritonError

from xpu_core import BuildError, LimitError, Runtime, Target, XpuCoreError, active, dispatcher, ensure_active
from xpu_core_kernels._lib import rehearsal
from xpu_core_kernels._lib.errors import InputError
from xpu_core_kernels._lib.layout import access, bulk_width, ceil_div
from xpu_core_kernels._lib.origins import at_trace_time
from xpu_core_kernels._lib.recording import Launch, this_thread
from xpu_core_kernels._lib.tiles import LANES, Budget, IntelLimits, Tile, Tiling, choose, cuda_budgets

_Plan = TypeVar("_Plan")
REMEMBERED = 1024
"""How many plans of one kind a device keeps."""
_RESERVED_SHARED_BYTES = 16384


class Grid(NamedTuple):
    """How a kernel that gives each program whole rows covers matrices."""

    height: int
    programs: int
    tile: Tile
    ends: bool
    constants: tuple[int, ...]
    """The kernel's constants ROWS, COLUMNS, BLOCKS, STAGES, VEC and ENDS."""


class Device:
    """One torch device under one xpu-core runtime. CUDA needs none."""

    def __init__(self, where: torch.device) -> None:
        self.runtime: Runtime | None = None
        #: The Intel GPU that kernels are built for.
        self.target: Target | None = None
        #: On CUDA, the bytes of a core's shared memory that may hold blocks loaded ahead.
        self.room = 0
        self._budgets: Callable[[Tiling, int, int, bool], Sequence[Budget]]
        if where.type == "cuda":
            if active() is not None:
                self.runtime = ensure_active("cuda")
            properties = torch.cuda.get_device_properties(where)
            self.cores: int = properties.multi_processor_count
            self.room = getattr(properties, "shared_memory_per_block_optin", 48 * 1024) - _RESERVED_SHARED_BYTES
            self._budgets = functools.partial(cuda_budgets, self.room)
        elif where.type in ("cpu", "xpu"):
            self.runtime = ensure_active(where.type)
            # A runtime answers for the current card, and the cards of a machine may differ.
            is_other = where.type == "xpu" and where.index not in (None, self.runtime.device.index)
            with torch.xpu.device(where.index) if is_other else contextlib.nullcontext():
                self.target = target = self.runtime.target
                self.cores = self.runtime.device.compute_units if target is None else target.cores
            self._budgets = lambda tiling, item_bytes, vector, ends: [
                tiling.cpu if target is None else tiling.intel(IntelLimits(target, vector, ends))
            ]
        else:
            raise InputError(f"The fused ops do not run on {where}; move the tensors to xpu, cuda or cpu.")
        self.is_cuda = where.type == "cuda"
        self._index = where.index or 0
        self._module: Any = torch.get_device_module(where)
        self._has_siblings = self._module.device_count() > 1
        self.tile = functools.lru_cache(REMEMBERED)(self._tile)
        self.grid = functools.lru_cache(REMEMBERED)(self._grid)
        self._launches: dict[tuple[object, ...], Callable[..., None]] = {}
        self._unbuilt: set[tuple[object, ...]] = set()
        self._is_emulated = self.runtime is not None and bool(self.runtime.device.emulates)
        #: What `with_shortcuts` has recorded here.
        self.shortcuts: dict[tuple[object, ...], tuple[Any, ...]] = {}

    def _tile(self, tiling: Tiling, width: int, item_bytes: int, vector: int = 8, ends: bool = False) -> Tile:
        """The tile of a kernel, for rows of `width` elements of `item_bytes` each, with that VEC and ENDS."""
        return choose(self._budgets(tiling, item_bytes, vector, ends), bulk_width(width, ends), item_bytes)

    def access(self, tiling: Tiling, width: int, *strides: int) -> tuple[int, bool]:
        """The constants VEC and ENDS, for inputs with those row strides, and contiguous outputs."""
        vector, ends = access(width, width, *strides)
        return (1, False) if ends and self.is_cuda and width < tiling.narrowest_cut_on_cuda else (vector, ends)

    def _grid(self, tiling: Tiling, elements: int, width: int, item_bytes: int, *strides: int) -> Grid:
        """The launch grid and constants for inputs with those row strides, and contiguous outputs."""
        vector, ends = self.access(tiling, width, *strides)
        height, tile = elements // width, self.tile(tiling, width, item_bytes, vector, ends)
        constants = (tile.rows, tile.columns, tile.blocks * tile.whole_rows, tile.stages, vector, ends)
        return Grid(height, ceil_div(height, tile.rows), tile, ends, constants)

    def launch(
        self,
        kernel: Any,
        programs: int,
        tile: Tile,
        tensors: tuple[object, ...],
        scalars: tuple[float, ...],
        constants: tuple[int, ...],
    ) -> None:
        """Run `kernel(*tensors, *scalars, *constants)`. Each of `tensors` may also be None, or a tuple of arguments."""
        if self._has_siblings and self._module.current_device() != self._index:
            with self._module.device(self._index):
                return self.launch(kernel, programs, tile, tensors, scalars, constants)
        key = id(kernel), tile, constants
        launch = self._launches.get(key)
        is_rehearsal = rehearsal.threads and threading.get_ident() in rehearsal.threads
        if launch is None or is_rehearsal:
            named = zip(kernel.arg_names[len(tensors) + len(scalars) :], constants, strict=True)
            options = {} if tile.lanes == LANES else {"threads_per_warp": tile.lanes}
            if not self.is_cuda:  # Intel's pipeliner reads only the launch's stages, and not a loop's own
                options["num_stages"] = tile.stages
            if is_rehearsal:
                assert self.runtime
                return self.runtime.prebuild(kernel, *tensors, *scalars, *constants, num_warps=tile.warps, **options)
            rehearsal.rehearse(self.runtime, tensors)
            launch = self._launches[key] = dispatcher(kernel, **dict(named), num_warps=tile.warps, **options)
        if recording := this_thread.recording:
            recording.launches.append(Launch(launch, (programs,), tensors, scalars))
        return launch((programs,), *tensors, *scalars)

    def run_first_built(self, kind: tuple[object, ...], plans: Sequence[_Plan], run: Callable[[_Plan], None]) -> None:
        """Run the first plan that builds. A plan that failed is remembered, and skipped for this `kind` of call."""
        failures: dict[_Plan, Exception] = {}
        for plan in plans:
            if self._unbuilt and (*kind, plan) in self._unbuilt and plan is not plans[-1]:
                continue
            try:
                run(plan)
                break
            except (BuildError, LimitError, TritonError) as error:
                if plan is plans[-1] or (isinstance(error, BuildError) and error.stopped):
                    raise
                failures[plan] = error
        for plan, failure in failures.items():
            self._unbuilt.add((*kind, plan))
            cause = str(failure).partition("\n")[0]
            warnings.warn(f"{kind[0]} takes slower tiles, as its best do not build: {cause}", RuntimeWarning, 2)


_devices: dict[torch.device, Device] = {}


def device_of(x: Tensor) -> Device:
    """The device of `x`. Activates xpu-core if `x` needs it."""
    device = _devices.get(x.device)
    return _device_at(x.device) if device is None or device.runtime is not active() else device


def ready_device(x: Tensor) -> Device | None:
    """The device of `x`, if this thread may allocate and launch there directly, and is not recording a call."""
    device = _devices.get(x.device)
    if device is None or device.runtime is not active() or device._is_emulated:
        return None
    is_current = not device._has_siblings or device._module.current_device() == device._index
    return device if is_current and not (rehearsal.threads or this_thread.recording) else None


def _device_at(where: torch.device) -> Device:
    device = _devices.get(where)
    if device is None or device.runtime is not active():
        device = _devices[where] = Device(where)
    return device


@at_trace_time
def activate_for_graph(where: torch.device) -> bool:
    """Activate xpu-core while a graph is traced. At its first run, Inductor would already have built its kernels."""
    if where.type in ("cpu", "xpu") and not getattr(torch.compiler, "is_exporting", bool)():
        with contextlib.suppress(XpuCoreError):  # running the graph raises it again, without Dynamo's traceback
            ensure_active(where.type)
    return True


@at_trace_time
def leaves_matrix_engine_idle(where: torch.device) -> bool:
    """Whether the GPU has a matrix engine that PyTorch's products use and `tl.dot` does not, as on dg2 and arl-h."""
    runtime = active()
    target = _device_at(where).target if where.type == "xpu" else runtime.target if runtime else None
    # Intel's Triton writes DPAS only for 16 lanes, and the engine's width is the smallest sub-group's.
    return target is not None and "dpas" in target.features and min(target.sub_group_sizes) < 16
