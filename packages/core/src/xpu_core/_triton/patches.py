"""Every change that an active runtime makes to Triton, and its undoing."""

from __future__ import annotations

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
from xpu_core._triton import jit
from xpu_core._triton.backend import backend_class, spirv_depends_on_mode, stock_compile
from xpu_core._triton.driver import Driver, HostEvent
from xpu_core._triton.warm import WarmCalls

if TYPE_CHECKING:
    from xpu_core._runtime import Runtime

_stock_run = JITFunction.run
_OWNER = "_xpu_core_patches"
_WARM = "_xpu_core_warm_calls"
_JIT_STATE = (*jit.DRIVER_STATE, _OWNER, _WARM)


@functools.wraps(stock_compile)
def _compile(src: Any, target: Any = None, options: Any = None, **private: Any) -> Any:
    """Callers may keep this function after the runtime has closed, so it looks for the runtime each time."""
    runtime = active()
    ours = "cuda" if runtime and runtime.device.torch_type == "cuda" else "xpu"
    is_cuda_file = ours == "cuda" and not isinstance(src, compiler.ASTSource)
    if runtime is None or is_cuda_file or (target is not None and target.backend != ours):
        return stock_compile(src, target, options, **private)
    return runtime._compile_for(src, target, options)


class Patches:
    """One runtime's hold on Triton. Kernels that it compiled are kept apart from those of any other driver."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._undo = contextlib.ExitStack()
        self._lock = threading.Lock()
        self._adopted: dict[int, tuple[weakref.ref[Any], dict[str, Any]]] = {}
        self._new_warm_calls: Callable[[], WarmCalls | None] = lambda: None

    def apply(self) -> None:
        for module in (triton, triton.compiler, compiler):
            self._set(module, "compile", _compile)
        self._set(JITFunction, "run", self._make_run())
        self._undo.callback(self._release_all)
        if self._runtime.device.torch_type == "cuda":
            return
        spirv_depends_on_mode()  # refuses a backend that xpu-core does not understand
        self._undo.callback(backends.__setitem__, "intel", backends["intel"])
        backends["intel"] = dataclasses.replace(backends["intel"], compiler=backend_class(), driver=Driver)
        drivers = triton.runtime.driver
        self._undo.callback(vars(drivers).update, dict(vars(drivers)))  # reading `active` could start a driver
        driver = Driver(self._runtime)
        drivers.set_active(driver)
        if jit.has_plain_specialisation(backend_class()):
            self._new_warm_calls = lambda: WarmCalls(_stock_run, driver.get_current_device, driver.get_current_stream)
        if self._runtime.device.kind == "cpu" and hasattr(triton.testing, "Event"):
            self._set(triton.testing, "Event", HostEvent)  # Intel's do_bench would ask torch.xpu for one

    def remove(self) -> None:
        self._undo.close()

    def _set(self, owner: Any, name: str, value: Any) -> None:
        self._undo.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)

    def _make_run(self) -> Callable[..., Any]:
        @functools.wraps(_stock_run)
        def run(function: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
            state = function.__dict__
            if state.get(_OWNER) is not self:
                self._adopt(function)
            if warmup or state[_WARM] is None:
                return _stock_run(function, *args, grid=grid, warmup=warmup, **kwargs)
            return state[_WARM].run(function, grid, args, kwargs)

        return run

    def _adopt(self, function: Any) -> None:
        """Set aside what the function compiled under another driver."""
        with self._lock:
            state = vars(function)
            if state.get(_OWNER) is self:
                return
            saved = {name: state[name] for name in _JIT_STATE if name in state}
            self._adopted[id(function)] = (weakref.ref(function), saved)
            jit.forget_driver(function)
            state[_WARM] = self._new_warm_calls()
            state[_OWNER] = self

    def _release_all(self) -> None:
        with self._lock:
            for reference, saved in self._adopted.values():
                if (function := reference()) is not None:
                    del vars(function)[_OWNER], vars(function)[_WARM]
                    vars(function).update(saved)
            self._adopted.clear()
