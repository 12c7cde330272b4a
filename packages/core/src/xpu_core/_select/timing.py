"""Timing builds on copies of a launch's tensors, so that the caller's own see exactly one launch."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from xpu_core._backends.protocol import Backend
from xpu_core._model.types import Device

_FEWEST_ROUNDS, _MOST_ROUNDS = 7, 40
_BUDGET_S = 1.0
_ALIGNMENT = 256


class _Copies:
    """Copies of tensors. Tensors that share storage share their copy too, at the same offsets and alignment."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._pairs: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        for tensor in tensors:
            storage = tensor.untyped_storage()
            if storage.data_ptr() not in self._pairs:
                original = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
                room = original.new_empty(original.numel() + _ALIGNMENT)
                skip = (storage.data_ptr() - room.data_ptr()) % _ALIGNMENT
                self._pairs[storage.data_ptr()] = original, room[skip : skip + original.numel()]

    def address(self, tensor: torch.Tensor) -> int:
        base = tensor.untyped_storage().data_ptr()
        return self._pairs[base][1].data_ptr() + tensor.data_ptr() - base if tensor.data_ptr() else 0

    def refill(self) -> None:
        for original, copy in self._pairs.values():
            copy.copy_(original)


def time_launches(
    launches: Sequence[Callable[..., None]],
    values: Sequence[Any],
    is_pointer: Sequence[bool],
    device: Device,
    backend: Backend[Any],
) -> list[list[float]] | str:
    """Samples in milliseconds for each `launch(*values)`, or the reason why they cannot be timed safely.

    The launches take turns, so that a change of the GPU's clock affects them all alike.
    """
    pointers = [value for value, pointer in zip(values, is_pointer, strict=True) if pointer and value is not None]
    if not all(isinstance(value, torch.Tensor) and value.device.type == device.torch_type for value in pointers):
        return "a pointer argument is not a tensor on the device, so its memory cannot be copied"
    interface = backend.interface()
    if getattr(interface, "is_current_stream_capturing", bool)():
        return "a graph is being captured"
    try:
        copies = _Copies(pointers)
        flush = torch.empty(backend.cache_flush_bytes, dtype=torch.uint8, device=device.torch_type)
    except torch.OutOfMemoryError:
        return "copies of its tensors do not fit in memory"
    values = [copies.address(value) if isinstance(value, torch.Tensor) else value for value in values]
    samples: list[list[float]] = [[] for _ in launches]
    began = time.perf_counter()
    for round_ in range(_MOST_ROUNDS + 1):
        if round_ > _FEWEST_ROUNDS and time.perf_counter() - began > _BUDGET_S:
            break
        for launch, times in zip(launches, samples, strict=True):
            start, end = interface.Event(enable_timing=True), interface.Event(enable_timing=True)
            copies.refill()
            flush.zero_()  # empties a GPU's cache, and keeps the GPU busy while the launch is queued
            start.record()
            launch(*values)
            end.record()
            end.synchronize()
            if round_:  # the first round warms up
                times.append(start.elapsed_time(end))
    return samples
