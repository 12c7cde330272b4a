"""`mode="reduce-overhead"` for inference: a compiled graph is recorded for each shape of its inputs, and replayed."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

import xpu_core

#: Each recording keeps the memory of the graph's intermediate values, so the oldest of these gives way to a new one.
_MAX_KEPT = 8
#: Making one costs several calls. A graph that has needed this many sees too many shapes to gain from more.
_MAX_MADE = 32
_MAX_SEEN = 1024
Call = Callable[[list[Any]], Sequence[Any]]


class Replayed:
    """Takes the place of Inductor's `call`.

    The arguments at `fixed`, which are weights or are `mutated`, are used where they lie, and a recording serves only
    calls that have them at the same addresses. The others are copied in, and the results are copied out.
    """

    def __init__(
        self,
        call: Call,
        torch_type: str,
        activation: Callable[[], AbstractContextManager[xpu_core.Runtime]],
        *,
        fixed: Collection[int],
        mutated: Collection[int],
    ) -> None:
        self._call, self._torch_type, self._activation, self._mutated = call, torch_type, activation, mutated
        self._module: Any = getattr(torch, torch_type)
        self._fixed = frozenset({*fixed, *mutated})
        self._seen: set[object] = set()
        self._recordings: dict[object, _Recording] = {}
        self._made, self._cannot_record = 0, False
        self._lock = threading.Lock()

    def __call__(self, args: list[Any]) -> Sequence[Any]:
        if self._cannot_record or xpu_core.is_recording() or self._is_captured():
            return self._call(args)
        key = (self._stream(), *(_key(value, at in self._fixed) for at, value in enumerate(args)))
        with self._lock:
            if recording := self._recordings.get(key) or self._record(key, args):
                return recording.run(args)
        return self._call(args)

    def forget(self) -> None:
        """Drop the recordings, whose kernels belong to a runtime that has been replaced."""
        with self._lock:
            self._recordings.clear()
            self._made = 0

    def _record(self, key: object, args: list[Any]) -> _Recording | None:
        """At the second call of a kind, since many shapes come only once."""
        if key not in self._seen or self._made >= _MAX_MADE:
            if len(self._seen) >= _MAX_SEEN:
                self._seen.clear()
            self._seen.add(key)
            return None
        tensors = {at: value for at, value in enumerate(args) if isinstance(value, Tensor)}
        with self._activation() as runtime:
            if self._torch_type != "cpu" and any(tensor.is_cpu for tensor in tensors.values()):
                self._cannot_record = True  # a replay would keep the first values that the host has read
                runtime.note("A compiled graph runs without replay, as one of its inputs is on the CPU.")
                return None
            recording = _Recording(self._call, args, tensors.keys() - self._fixed, self._mutated)
        self._made, self._cannot_record = self._made + 1, bool(recording.replay.problem)
        if self._cannot_record:
            return None
        if len(self._recordings) >= _MAX_KEPT:
            self._recordings.pop(next(iter(self._recordings)), None)
        for at in tensors.keys() & self._fixed:  # so that a model that is deleted gives its memory back
            weakref.finalize(tensors[at], self._recordings.pop, key, None)
        return self._recordings.setdefault(key, recording)

    def _stream(self) -> object:
        """Replays on two streams would share their buffers in no order."""
        return None if self._torch_type == "cpu" else self._module.current_stream()

    def _is_captured(self) -> bool:
        """Whether the caller is capturing a graph of its own."""
        return self._torch_type != "cpu" and getattr(self._module, "is_current_stream_capturing", bool)()


class _Recording:
    def __init__(self, call: Call, args: list[Any], copied: Collection[int], mutated: Collection[int]) -> None:
        with torch.inference_mode(False):  # so that later calls can write to them in either mode
            self._buffers = {at: _span(args[at]).detach().clone() for at in copied}
        own = list(args)
        for at, buffer in self._buffers.items():
            own[at] = buffer.as_strided(args[at].shape, args[at].stride())

        def compiled_graph() -> Sequence[Any]:
            return call(list(own))  # `call` empties the list that it gets

        self.replay = xpu_core.record(compiled_graph, [args[at] for at in mutated])
        #: The index of each argument by the address of its memory, for results that are views of arguments.
        self._arguments = {_memory_of(value): at for at, value in enumerate(own) if isinstance(value, Tensor)}
        self._offsets = [value.storage_offset() if isinstance(value, Tensor) else 0 for value in own]
        own.clear()  # the weights are the model's to keep

    def run(self, args: list[Any]) -> Sequence[Any]:
        for at, buffer in self._buffers.items():
            buffer.copy_(_span(args[at]).detach())
        copies: dict[int, Tensor] = {}
        return [self._result(out, args, copies) if isinstance(out, Tensor) else out for out in self.replay()]

    def _result(self, output: Tensor, args: list[Any], copies: dict[int, Tensor]) -> Tensor:
        """The caller's own tensor for an output, which the next replay leaves alone. Outputs keep sharing memory."""
        memory, offset = _memory_of(output), output.storage_offset()
        if not output.numel():
            return torch.empty_like(output)
        if (at := self._arguments.get(memory)) is not None:
            base, offset = args[at], offset + args[at].storage_offset() - self._offsets[at]
        elif (base := copies.get(memory)) is None:
            elements = output.untyped_storage().nbytes() // output.itemsize
            base = copies[memory] = output.as_strided((elements,), (1,), 0).clone()
        typed: Tensor = base if base.dtype == output.dtype else base.view(output.dtype)
        return typed.as_strided(output.shape, output.stride(), offset)


def _key(value: Any, is_fixed: bool) -> object:
    if not isinstance(value, Tensor):
        return value
    return value.shape, value.stride(), is_fixed and value.data_ptr()


def _span(tensor: Tensor) -> Tensor:
    """The memory from the tensor's first element to its last, which can be copied whatever its strides are."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((last + 1 if tensor.numel() else 0,), (1,))


def _memory_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
