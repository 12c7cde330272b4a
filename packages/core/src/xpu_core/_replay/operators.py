"""Watches PyTorch's operators during a step, and refuses those that a GPU's graph cannot hold."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from xpu_core._model.errors import LaunchError
from xpu_core._model.locks import ProcessLock

#: Calls an operator for the watcher: `around(operator, args, kwargs, run)` must return what `run()` does.
Around = Callable[[Any, Sequence[Any], Mapping[str, Any], Callable[[], Any]], Any]
#: They read a CPU tensor's memory without going through the dispatcher.
_DIRECT_READS = ("tolist", "numpy")
#: Two threads that replaced those methods at once could put them back in the wrong order.
_patching = ProcessLock()
_COPIES = ("aten::_to_copy", "aten::copy_")


@contextlib.contextmanager
def watching_operators(torch_type: str, around: Around = lambda operator, args, kwargs, run: run()) -> Iterator[None]:
    """Raise `LaunchError` where this thread's code would wait for the device, or send it data from the host."""
    thread = threading.current_thread()

    def refusing(name: str) -> Callable[..., Any]:
        stock = getattr(Tensor, name)

        def method(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            if threading.current_thread() is thread:
                raise LaunchError(f"it calls {name}(), which brings a tensor's values to the host")
            return stock(tensor, *args, **kwargs)

        return method

    with contextlib.ExitStack() as undo:
        if torch_type == "cpu":
            undo.enter_context(_patching())
            undo.enter_context(mock.patch.multiple(Tensor, **{name: refusing(name) for name in _DIRECT_READS}))  # type: ignore[call-overload]
        undo.enter_context(_Watcher(torch_type, around))
        yield


def tensors_in(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


class _Watcher(TorchDispatchMode):
    def __init__(self, torch_type: str, around: Around) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._torch_type, self._around = torch_type, around

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Without this, a function from `torch.compile` would run uncompiled."""
        return True

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operator.namespace != "aten":
            return self._around(operator, args, kwargs, lambda: self._look_inside(operator, args, kwargs))
        with self:  # in inference mode, operators that are made of others arrive whole
            result = operator.decompose(*args, **kwargs)
        if result is not NotImplemented:
            return result
        if problem := self._problem_with(operator, args, kwargs):
            raise LaunchError(f"it calls {operator.name()}, which {problem}")
        return self._around(operator, args, kwargs, lambda: operator(*args, **kwargs))

    def _look_inside(self, operator: Any, args: Any, kwargs: Any) -> Any:
        """Run a library's operator so that those which it calls in turn are watched too."""
        if not (tensors := tensors_in((args, kwargs))):
            return operator(*args, **kwargs)
        key = getattr(torch.DispatchKey, self._torch_type.upper() if any(not t.is_cpu for t in tensors) else "CPU")
        with self:
            return operator.redispatch(torch.DispatchKeySet(key), *args, **kwargs)

    def _problem_with(self, operator: Any, args: Any, kwargs: Any) -> str | None:
        name, places = operator.name(), {tensor.device.type for tensor in tensors_in((args, kwargs))}
        if name in _COPIES and len(places | {(kwargs.get("device") or args[0].device).type}) > 1:
            return "copies between the host and the device"
        if self._torch_type not in places:
            return None
        if name == "aten::lift_fresh" and self._torch_type != "cpu":
            return "copies Python's values to the device"
        if torch.Tag.data_dependent_output in operator.tags:
            return "brings a tensor's value to the host"
        if name == "aten::index.Tensor" or (name.startswith("aten::index_put") and args[2].numel() > 1):
            has_mask = any(index.dtype in (torch.bool, torch.uint8) for index in tensors_in(args[1]))
            return "has the host count the true elements of a mask" if has_mask else None
        if torch.Tag.dynamic_output_shape in operator.tags and kwargs.get("output_size") is None:
            return "has a result whose size depends on the data"
        return None
