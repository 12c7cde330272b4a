"""A layer's input waits for the backward pass in the host's memory. Both copies overlap the layers' work."""

import functools
import os
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointError

from xpu_core import is_recording
from xpu_core_kernels._hf.warn import warn_once
from xpu_core_kernels._lib.capture import is_capturing

_LEAST_BYTES = 4 * 2**20
"""A smaller input frees too little for the host's time that its copies take."""
_LEAST_WIDTH = 1024
"""A layer's work grows with the square of its width. In a narrower one it would not hide the copy."""
_HOST_SHARE = 0.25
_TRIAL_TENSORS, _TRIAL_ELEMENTS = 3, 2**18
_parked: "weakref.WeakSet[Parked]" = weakref.WeakSet()


def can_park(x: object) -> bool:
    """Whether `x` is a plain tensor on a GPU. Pinned memory cannot be swapped, so it is limited."""
    if type(x) is not Tensor or x.device.type not in ("cuda", "xpu") or x.is_nested or not x.is_contiguous():
        return False
    if is_recording() or is_capturing(x) or _shares_host_memory(x.device):
        return False
    host_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    has_room = _pinned_bytes(x) + sum(each.pinned_bytes for each in _parked) <= _HOST_SHARE * host_bytes
    return has_room and _comes_back_whole(x.device)


@functools.cache
def _comes_back_whole(device: torch.device) -> bool:
    """The first use on each GPU parks tensors that are still being computed, and then overwrites them."""
    try:
        parked: list[Parked] = []
        for number in range(_TRIAL_TENSORS):
            x = torch.zeros(_TRIAL_ELEMENTS, dtype=torch.int32, device=device).add_(number + 1)
            parked.append(Parked(x, weakref.ref(parked[-1]) if parked else None))
            parked[-1].release()
            x.zero_()
        # All are compared before the host waits, so that it is the streams that must keep the order.
        alike = [(parked.pop().get() == number).all() for number in range(_TRIAL_TENSORS, 0, -1)]
        problem = None if all(alike) else "came back changed"
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        problem = f"failed ({error})"
    if problem:
        warn_once(_comes_back_whole, f"layers' inputs stay on {device}, because a trial copy to the host {problem}.")
    return not problem


def _shares_host_memory(device: torch.device) -> bool:
    """On an integrated GPU a copy on the host frees nothing, and pins more than the tensor took."""
    properties = torch.get_device_module(device).get_device_properties(device)
    return bool(getattr(properties, "is_integrated_gpu", False) or getattr(properties, "is_integrated", False))


def is_worth_parking(x: Any) -> bool:
    return (
        type(x) is Tensor
        and not x.is_nested
        and x.nbytes >= _LEAST_BYTES
        and x.shape[-1] >= _LEAST_WIDTH
        and can_park(x)
    )


def _pinned_bytes(x: Tensor) -> int:
    return 1 << (x.nbytes - 1).bit_length()  # PyTorch rounds up to a power of two.


@functools.cache
def _copy_stream(gpu: Any, device: torch.device) -> Any:
    return gpu.Stream(device)


class Held:
    """A tensor that stays where it is. Autograd does not notice changes to what a hook has saved, so this does."""

    __slots__ = ("tensor", "version")

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.version = tensor.detach(), tensor._version

    def get(self) -> Tensor:
        if self.tensor._version != self.version:
            raise CheckpointError(
                f"A tensor of shape {tuple(self.tensor.shape)} that is needed for gradient computation has been "
                "modified by an inplace operation; change a copy of it."
            )
        return self.tensor


class Parked:
    """A tensor on its way to the host. `previous` is the one that the backward pass will need after it."""

    def __init__(self, x: Tensor, previous: "weakref.ref[Parked] | None") -> None:
        self.pinned_bytes, self._previous, self._device = _pinned_bytes(x), previous, x.device
        self._gpu: Any = torch.get_device_module(x.device)
        self._source: Held | None = Held(x)
        self._host = torch.empty(x.shape, dtype=x.dtype, device="cpu", pin_memory=True)
        self._fetched: Tensor | None = None
        self._await_copy = self._copy(self._host, x.detach())
        _parked.add(self)

    def release(self) -> None:
        """Let go of the tensor on the GPU. Call this after the layer's work has been submitted."""
        self._await_copy()
        if self._source is not None and self._source.tensor._version == self._source.version:
            self._source = None

    def get(self) -> Tensor:
        if self._source is not None:
            return self._source.get()
        fetched = self._fetch()
        self._await_copy()
        self._fetched = None
        if (previous := self._previous and self._previous()) and previous._source is None:
            previous._fetch()
        return fetched

    def _fetch(self) -> Tensor:
        if self._fetched is None:
            self._fetched = torch.empty(self._host.shape, dtype=self._host.dtype, device=self._device)
            self._await_copy = self._copy(self._fetched, self._host)
        return self._fetched

    def _copy(self, target: Tensor, source: Tensor) -> Any:
        """Start a copy, and return a function that makes the current stream wait for it.

        The function also runs when this object is dropped, before the allocator can give the memory to another use.
        """
        current, side = self._gpu.current_stream(self._device), _copy_stream(self._gpu, self._device)
        side.wait_stream(current)
        with self._gpu.stream(side):
            target.copy_(source, non_blocking=True)
        wait = weakref.finalize(self, current.wait_event, side.record_event())
        wait.atexit = False
        return wait
