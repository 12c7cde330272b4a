"""The places where PyTorch does not ask a function mode, or would forget it."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.overrides import _get_current_function_mode_stack, _pop_mode, _push_mode
from torch.utils import checkpoint

from xpu_core_cpu._emulation.tensors import EmulatedTensors, mark, names_xpu

_BEFORE_TORCHS_OWN = 5


def replacements() -> list[tuple[Any, dict[str, Any]]]:
    stock = torch.Generator

    class Generators(type(stock)):  # type: ignore[misc]
        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, stock)

    class Generator(stock, metaclass=Generators):  # type: ignore[misc, valid-type]
        def __new__(cls, device: Any = "cpu") -> Any:
            return stock("cpu" if names_xpu(device) else device)

    autocast = {name: _for_cpu_too(getattr(torch, name)) for name in ("set_autocast_enabled", "set_autocast_dtype")}
    return [(torch, {"Generator": Generator, **autocast})]


def _for_cpu_too(setter: Callable[..., None]) -> Callable[..., None]:
    """Autocast goes by where a tensor really is."""
    getter = torch.is_autocast_enabled if setter.__name__.endswith("enabled") else torch.get_autocast_dtype

    def set_both(*args: Any) -> None:
        if args[0] == "xpu" and args[1] != getter("xpu"):
            setter("cpu", *args[1:])
        setter(*args)

    return set_both


@contextlib.contextmanager
def showing_xpu() -> Iterator[None]:
    """A mode belongs to one thread, and is off while it handles a call, such as `backward`."""
    mode = EmulatedTensors()

    def with_mode(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            with contextlib.nullcontext() if mode in _get_current_function_mode_stack() else mode:
                return function(*args, **kwargs)

        return call

    def load(storage: Any, location: str) -> Any:
        return mark(storage, True) if names_xpu(location) else None

    def as_it_is(tensor: torch.Tensor) -> Any:
        """A checkpoint compares a device that it read inside an operator with one that it reads outside."""
        with torch._C.DisableTorchFunction():
            return checkpoint._default_meta_extractor(tensor)

    loaders = [(_BEFORE_TORCHS_OWN, lambda storage: None, load), *torch.serialization._package_registry]
    with (
        mock.patch.object(torch.autograd, "_engine_run_backward", with_mode(torch.autograd._engine_run_backward)),  # type: ignore[attr-defined]
        mock.patch.object(threading.Thread, "_bootstrap_inner", with_mode(threading.Thread._bootstrap_inner)),  # type: ignore[attr-defined]
        mock.patch.object(torch.serialization, "_package_registry", loaders),
        mock.patch.dict(checkpoint._allowed_determinism_checks_to_fns, default=as_it_is),
    ):
        _push_mode(mode)
        try:
            yield
        finally:
            mode.is_on = False
            stack = [_pop_mode() for _ in _get_current_function_mode_stack()]  # the program may have left its own
            for other in reversed(stack):
                if other is not mode:
                    _push_mode(other)
