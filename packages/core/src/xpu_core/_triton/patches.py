"""Every change that an active runtime makes to Triton, and its undoing."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import triton
import triton.testing
from triton.backends import backends
from triton.compiler import compiler
from triton.runtime.jit import JITFunction

from xpu_core._activation import active
from xpu_core._triton.backend import backend_class
from xpu_core._triton.driver import Driver, HostEvent

if TYPE_CHECKING:
    from xpu_core._runtime import Runtime

stock_compile = compiler.compile
_stock_run = JITFunction.run
_OWNER = "_xpu_core_patches"
# What a JITFunction remembers of a driver: the first name from Triton 3.3 on, the next two before.
_JIT_STATE = ("device_caches", "cache", "binder", _OWNER)


@functools.wraps(stock_compile)
def _compile(src: Any, target: Any = None, options: Any = None, **private: Any) -> Any:
    """Callers may keep this function after the runtime has closed, so it looks for the runtime each time."""
    runtime = active()
    ours = "cuda" if runtime and runtime.device.torch_type == "cuda" else "xpu"
    if runtime is None or (target is not None and target.backend != ours):
        return stock_compile(src, target, options, **private)
    return runtime.compile(src, options)


class Patches:
    """One runtime's hold on Triton. Kernels that it compiled are kept apart from those of any other driver."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._undo = contextlib.ExitStack()
        self._lock = threading.Lock()
        self._adopted: dict[int, tuple[weakref.ref[Any], dict[str, Any]]] = {}

    def apply(self) -> None:
        for module in (triton, triton.compiler, compiler):
            self._set(module, "compile", _compile)
        self._set(JITFunction, "run", self._make_run())
        self._undo.callback(self._release_all)
        if self._runtime.device.torch_type == "cuda":
            return
        self._undo.callback(backends.__setitem__, "intel", backends["intel"])
        backends["intel"] = dataclasses.replace(backends["intel"], compiler=backend_class(), driver=Driver)
        drivers = triton.runtime.driver
        self._undo.callback(vars(drivers).update, dict(vars(drivers)))  # reading `active` could start a driver
        drivers.set_active(Driver(self._runtime))
        if self._runtime.device.kind == "cpu" and hasattr(triton.testing, "Event"):
            self._set(triton.testing, "Event", HostEvent)  # Intel's do_bench would ask torch.xpu for one

    def remove(self) -> None:
        self._undo.close()

    def _set(self, owner: Any, name: str, value: Any) -> None:
        self._undo.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)

    def _make_run(self) -> Callable[..., Any]:
        @functools.wraps(_stock_run)
        def run(function: Any, /, *args: Any, **kwargs: Any) -> Any:
            if function.__dict__.get(_OWNER) is not self:
                self._adopt(function)
            return _stock_run(function, *args, **kwargs)

        return run

    def _adopt(self, function: Any) -> None:
        """Set aside what the function compiled under another driver."""
        with self._lock:
            state = vars(function)
            if state.get(_OWNER) is self:
                return
            saved = {name: state[name] for name in _JIT_STATE if name in state}
            self._adopted[id(function)] = (weakref.ref(function), saved)
            if "device_caches" in state:
                state["device_caches"] = collections.defaultdict(function.create_binder)
            else:
                state.update(cache=collections.defaultdict(dict), binder=None)
            state[_OWNER] = self

    def _release_all(self) -> None:
        with self._lock:
            for reference, saved in self._adopted.values():
                if (function := reference()) is not None:
                    del vars(function)[_OWNER]
                    vars(function).update(saved)
            self._adopted.clear()
