"""The patches to Triton while a runtime is active. Each is a context manager that undoes itself."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import triton
import triton.testing
from triton.backends import backends
from triton.compiler import compiler
from triton.runtime.jit import JITFunction

from xpu_core._model import activations
from xpu_core._model.locks import ProcessLock
from xpu_core._triton import jit
from xpu_core._triton.backend import backend_class, spirv_depends_on_mode, stock_compile
from xpu_core._triton.driver import Driver, HostEvent
from xpu_core._triton.replacing import replaced
from xpu_core._triton.warm import WarmCalls

#: Takes the `src`, `target` and `options` of `triton.compile`.
Compile = Callable[[Any, Any, Any], Any]

_stock_run, _stock_parse = JITFunction.run, JITFunction.parse
_OWNER = "_xpu_core_patches"
_WARM = "_xpu_core_warm_calls"
_JIT_STATE = (*jit.DRIVER_STATE, _OWNER, _WARM)
_parse_lock = ProcessLock()
_silenced: set[int] = set()
_silencing = threading.Lock()


@contextlib.contextmanager
def with_intel_backend(compile_: Compile, driver: Driver) -> Iterator[None]:
    """Install our backend and driver. Intel's need a GPU and compile C++ before they answer anything."""
    spirv_depends_on_mode()  # refuses a backend that xpu-core does not understand
    is_plain = jit.has_plain_specialisation(backend_class())

    def new_warm_calls(function: Any) -> WarmCalls | None:
        return WarmCalls(function, _stock_run, driver.get_current_device) if is_plain else None

    with contextlib.ExitStack() as undo:
        undo.enter_context(_routing(lambda src, target: not target or target.backend == "xpu", compile_))
        undo.enter_context(_JitState(new_warm_calls).installed())
        undo.callback(backends.__setitem__, "intel", backends["intel"])
        backends["intel"] = dataclasses.replace(backends["intel"], compiler=backend_class(), driver=type(driver))
        drivers = triton.runtime.driver
        undo.callback(vars(drivers).update, dict(vars(drivers)))  # reading `active` could start a driver
        drivers.set_active(driver)
        yield


@contextlib.contextmanager
def with_cuda_backend(compile_: Compile) -> Iterator[None]:
    """Route CUDA kernels to `compile_`. Triton's backend and driver stay, and still compile IR files."""

    def is_ours(src: Any, target: Any) -> bool:
        return isinstance(src, compiler.ASTSource) and (not target or target.backend == "cuda")

    with _routing(is_ours, compile_), _JitState(lambda function: None).installed():
        yield


def with_host_events() -> contextlib.AbstractContextManager[None]:
    """Let `do_bench` time the CPU device. Intel's version takes its events from `torch.xpu`, not from the driver."""
    has_own = hasattr(triton.testing, "Event")
    return replaced(triton.testing, "Event", HostEvent) if has_own else contextlib.nullcontext()


@contextlib.contextmanager
def without_prints(backend: ModuleType) -> Iterator[None]:
    """Silence NVIDIA's backend in this thread. It prints a whole PTX when ptxas rejects a trial's register cap.

    Redirecting standard output would silence the user's other threads, so the module gets its own `print` instead.
    """

    def print_unless_silenced(*values: object, **options: Any) -> None:
        if threading.get_ident() not in _silenced:
            print(*values, **options)

    with _silencing:
        _silenced.add(threading.get_ident())
        vars(backend)["print"] = print_unless_silenced
    try:
        yield
    finally:
        with _silencing:
            _silenced.remove(threading.get_ident())
            if not _silenced:
                del vars(backend)["print"]


@contextlib.contextmanager
def _routing(is_ours: Callable[[Any, Any], bool], compile_: Compile) -> Iterator[None]:
    """Replace `triton.compile`, since none of Triton's hooks can substitute another variant of a kernel."""
    with contextlib.ExitStack() as undo:
        for module in (triton, triton.compiler, compiler):
            undo.enter_context(replaced(module, "compile", _compile))
        owner = next(base for base in JITFunction.__mro__ if "parse" in vars(base))
        undo.enter_context(replaced(owner, "parse", _parse))
        activations.stack[-1].route = is_ours, compile_
        yield


@functools.wraps(stock_compile)
def _compile(src: Any, target: Any = None, options: Any = None, **private: Any) -> Any:
    """Looks up the runtime on each call, because callers may keep this function after the runtime has closed."""
    if (activation := activations.current()) and activation.route:
        is_ours, compile_ = activation.route
        if is_ours(src, target):
            return compile_(src, target, options)
    return stock_compile(src, target, options, **private)


@functools.wraps(_stock_parse)
def _parse(function: Any) -> Any:
    """`JITFunction.parse` under a lock, since trial builds parse on threads while Inductor defines the next kernel.

    In some releases of Python 3.11 and 3.12, two concurrent parses raise SystemError: python/cpython#106905.
    """
    with _parse_lock():
        return _stock_parse(function)


@functools.wraps(_stock_run)
def _run_by_thread(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`JITFunction.run` while threads have different runtimes."""
    activation = activations.current()
    return (activation.calls if activation else _stock_run)(function, *args, **kwargs)


class _JitState:
    """Gives each `JITFunction` empty caches under this runtime, and restores its earlier ones afterwards.

    Triton keys those caches by device index alone, so it would otherwise reuse kernels from another driver or runtime.
    """

    def __init__(self, new_warm_calls: Callable[[Any], WarmCalls | None]) -> None:
        self._new_warm_calls = new_warm_calls
        self._lock = ProcessLock()
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._adopted: dict[int, tuple[weakref.ref[Any], dict[str, Any]]] = {}

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        @functools.wraps(_stock_run)
        def run(function: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
            state = function.__dict__
            if state.get(_OWNER) is not self:
                self._adopt(function)
            if warmup or (warm := state.get(_WARM)) is None:
                return _stock_run(function, *args, grid=grid, warmup=warmup, **kwargs)
            return warm.latest(function, grid, args, kwargs) or warm.run(function, grid, args, kwargs)

        def run_copy(function: Any, /, *args: Any, **kwargs: Any) -> Any:
            return run(self._copy_of(function), *args, **kwargs)

        *others, own = activations.stack
        is_alone = all(other.thread is own.thread for other in others)
        own.calls = run if is_alone else run_copy
        with replaced(JITFunction, "run", run if is_alone else _run_by_thread):
            try:
                yield
            finally:
                self._release_all()

    def _copy_of(self, function: Any) -> Any:
        """A copy of the function with its own caches, for when another thread's runtime is using the original's."""
        if id(function) not in self._copies:
            self._copies.setdefault(id(function), (function, copy.copy(function)))
        return self._copies[id(function)][1]

    def _adopt(self, function: Any) -> None:
        """Set aside what the function compiled under another driver."""
        with self._lock():
            state = vars(function)
            if state.get(_OWNER) is self:
                return
            saved = {name: state[name] for name in _JIT_STATE if name in state}
            self._adopted[id(function)] = (weakref.ref(function), saved)
            jit.forget_driver(function)
            state[_WARM] = self._new_warm_calls(function)
            state[_OWNER] = self

    def _release_all(self) -> None:
        with self._lock():
            for reference, saved in self._adopted.values():
                if (function := reference()) is not None:
                    del vars(function)[_OWNER], vars(function)[_WARM]
                    vars(function).update(saved)
            self._adopted.clear()
