"""Recordings on the CPU device: a list of launches and of PyTorch's operators.

A replay runs them on the same memory with the same scalars, and none of the step's Python. So whatever would be stale
in a GPU's graph is stale here too.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from xpu_core._model import launches
from xpu_core._replay.operators import tensors_in, watching_operators


class CallRecording:
    def __init__(self, step: Callable[[], Any]) -> None:
        self._calls: list[Callable[[], object]] = []
        self._launch_count = 0
        with launches.intercepted(self._launch), watching_operators("cpu", self._operator):
            self.output = step()

    def replay(self) -> None:
        with torch.inference_mode(), torch.autocast("cpu", enabled=False):  # the recorded calls include their casts
            for call in self._calls:
                call()

    def close(self) -> None:
        self.output, self._calls = None, []

    def _launch(self, launcher: Callable[..., None], args: Sequence[Any]) -> None:
        with torch._C._DisableTorchDispatch():  # a check may compute with the tensors
            launcher(*args)
            self._calls.append(functools.partial(launcher, *_pinned(args)))
        self._launch_count += 1

    def _operator(self, operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any], run: Callable[[], Any]) -> Any:
        calls_before, launches_before, given = len(self._calls), self._launch_count, _pinned((args, kwargs))
        result = run()
        if self._launch_count > launches_before:
            return result  # a library's operator that launches Triton kernels, whose parts are now recorded
        # Any other may work where no watcher sees it, so it is repeated whole.
        del self._calls[calls_before:]
        if operator is torch.ops.aten.lift_fresh.default:  # a constant, which the step may go on to change
            self._calls.append(functools.partial(_pinned(result).copy_, result.clone()))
        elif torch.Tag.inplace_view not in operator.tags and "empty" not in operator.name():
            inputs = {_memory_of(tensor) for tensor in tensors_in(given)}
            new = {at: _pinned(out) for at, out in enumerate(tensors_in(result)) if _memory_of(out) not in inputs}
            if new or operator._schema.is_mutable:
                self._calls.append(functools.partial(_repeat, operator, given[0], given[1], new))
        return result


def _repeat(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any], outputs: Mapping[int, Tensor]) -> None:
    """Run an operator again, and put its results where those of the first run lie."""
    results = tensors_in(operator(*args, **kwargs))
    for at, output in outputs.items():
        output.copy_(results[at])


def _pinned(values: Any) -> Any:
    """With each tensor replaced by a view of its present memory, which a later `tensor.data = ...` does not move."""
    return tree_map_only(Tensor, Tensor.detach, values)


def _memory_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
