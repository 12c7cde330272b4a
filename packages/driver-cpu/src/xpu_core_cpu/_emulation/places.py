"""Which device a tensor is on. All lie in the host's memory, and the storage of one on the GPU carries a `Block`.

Callers turn `__torch_function__` off, so that tensors answer truthfully here.
"""

from __future__ import annotations

import enum
import threading
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from xpu_core import MissingComponentError
from xpu_core_cpu._emulation.memory import allocator

XPU = torch.device("xpu", 0)
PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_BLOCK, _PINNED = "_xpu_core_block", "_xpu_core_is_pinned"


class Place(enum.IntEnum):
    """An operator's results go to the highest place among its inputs."""

    HOST = 0
    #: Made by a compiled graph or a C++ gradient formula, where both devices are called `cpu`. Such a tensor shows
    #: and counts as the GPU's, but nothing is refused on its account.
    PRESUMED_GPU = 1
    GPU = 2


HOST, PRESUMED_GPU, GPU = Place


class _Call(threading.local):
    """What the Python call in progress tells the operators that it runs, to which every device is `cpu`."""

    #: The device that it names, if any.
    destination: Place | None = None
    #: The highest place among its tensors. Tensors that it makes from nothing go there.
    source = HOST


call = _Call()


class Block:
    """An allocation on the GPU. It is freed with the storage that holds it, even where only C++ still held that."""

    __slots__ = ("place", "size_bytes")

    def __init__(self, place: Place) -> None:
        self.place, self.size_bytes = place, 0

    def resize(self, size_bytes: int) -> None:
        if size_bytes != self.size_bytes:
            allocator.allocate(size_bytes)
            if self.size_bytes:
                allocator.free(self.size_bytes)
            self.size_bytes = size_bytes

    def __del__(self, free: Any = allocator.free) -> None:  # at exit, the module's names may be gone
        free(self.size_bytes)


def names_xpu(device: object) -> bool:
    """Whether a `device` argument means the GPU."""
    if isinstance(device, int):
        device = torch.device("xpu", device)
    if isinstance(device, str) and device.startswith("xpu"):
        device = torch.device(device)
    if not isinstance(device, torch.device) or device.type != "xpu":
        return False
    if device.index:
        raise MissingComponentError(f"emulate_xpu shows one GPU, so there is no {device}. Use xpu:0")
    return True


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (tuple, list)):
            found += tensors_in(value)
    return found


def block_of(storage: Any) -> Block | None:
    return storage.__dict__.get(_BLOCK)  # type: ignore[no-any-return]


def place_of(tensor: Tensor) -> Place:
    try:
        block = tensor.untyped_storage().__dict__.get(_BLOCK)
    except RuntimeError:  # it has no storage of its own
        return max(map(place_of, _parts(tensor)), default=HOST)
    if block is not None:
        return block.place  # type: ignore[no-any-return]
    return HOST if type(tensor) in PLAIN_TYPES else max(map(place_of, _parts(tensor)), default=HOST)


def put(tensor: Tensor, place: Place) -> None:
    """Count a new tensor as the GPU's, or one that is there already with its present size."""
    has_storage = torch._C._has_storage(tensor)
    parts = [] if type(tensor) is Tensor and has_storage else _parts(tensor)
    for part in parts:
        put(part, place)
    if parts or not has_storage or not tensor.is_cpu:
        return
    storage, has_no_data = tensor.untyped_storage(), is_wrapper(tensor)
    if not has_no_data or storage.device.type == "cpu":  # a fake tensor's storage is on `meta`
        put_storage(storage, place, is_counted=not has_no_data)


def put_storage(storage: Any, place: Place, *, is_counted: bool = True) -> Any:
    attributes = storage.__dict__
    block = attributes.get(_BLOCK) or Block(place)
    block.resize(storage.nbytes() * is_counted)
    if place is GPU:
        block.place = GPU
    attributes[_BLOCK] = block
    return storage


def has_foreign_modes() -> bool:
    """Whether a dispatch mode is on that is neither the emulation's nor a check's."""
    modes = map(torch._C._get_dispatch_stack_at, range(torch._C._len_torch_dispatch_stack()))
    return not all(type(mode).__module__.startswith("xpu_core_cpu.") for mode in modes)


def is_wrapper(tensor: Tensor) -> bool:
    """Whether it is of a subclass that handles operators itself, such as a `DTensor` or a fake tensor."""
    return type(tensor) not in PLAIN_TYPES and torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)


def _parts(tensor: Any) -> list[Tensor]:
    """The tensors that hold the data of a wrapper subclass, a sparse tensor or one inside `vmap` or `grad`."""
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return [torch._C._functorch.get_unwrapped(tensor)]
    if hasattr(tensor, "__tensor_flatten__"):
        try:
            return tensors_in(getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        except AttributeError:  # it is still being constructed
            return []
    if tensor.layout is torch.strided or tensor.is_mkldnn:
        return []
    with torch._C._DisableTorchDispatch(), torch.no_grad():
        return [tensor._values(), tensor._indices()] if tensor.is_sparse else [tensor.values()]


def pin(tensor: Tensor) -> None:
    tensor.untyped_storage().__dict__[_PINNED] = True


def is_pinned(tensor: Tensor) -> bool:
    return torch._C._has_storage(tensor) and _PINNED in tensor.untyped_storage().__dict__
