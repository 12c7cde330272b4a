"""What Triton would compile for a call, found without compiling, launching or calling any of its hooks."""

from __future__ import annotations

import contextvars
import copy
import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import triton
from triton.runtime.autotuner import Heuristics

from xpu_core._triton import jit
from xpu_core._triton.conventions import Signature


class Call(NamedTuple):
    #: What `triton.compile` would be given.
    src: Any
    options: Mapping[str, Any]
    grid: tuple[int, int, int]
    #: What the launcher would be given.
    values: Sequence[Any]


class _CompilingError(Exception):
    """Leaves `JITFunction.run` at the point where it would compile."""


class _Innermost:
    """Takes the place of the function inside `@triton.heuristics`, and returns the arguments that reach it."""

    @staticmethod
    def run(*args: Any, **kwargs: Any) -> tuple[Sequence[Any], dict[str, Any]]:
        return args, kwargs


def plain_function(kernel: Any) -> Any:
    """The `@triton.jit` function inside any `@triton.heuristics`. None inside a wrapper that may do anything else."""
    while type(kernel) is Heuristics:
        kernel = kernel.fn
    is_plain = isinstance(kernel, triton.JITFunction) and type(kernel).run is triton.JITFunction.run
    return kernel if is_plain else None


class CallReader:
    """For a kernel that has a `plain_function`. It runs Triton's own code on copies of the kernel's objects."""

    def __init__(self, kernel: Any) -> None:
        self._function = function = plain_function(kernel)
        self._heuristics = _without_function(kernel)
        self._twin = twin = copy.copy(function)
        jit.forget_driver(twin)
        jit.compiled_kernels(twin, triton.runtime.driver.active.get_current_device())  # sets `compile` and `ASTSource`
        make_source = twin.ASTSource
        twin.ASTSource = lambda _, *rest: make_source(function, *rest)
        twin.compile, twin.pre_run_hooks, twin._call_hook = _stop, [], lambda *args, **kwargs: None

    def read(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
        """`kwargs` has the `grid`."""
        args, given = self._heuristics.run(*args, **{**kwargs, "warmup": True})
        stock_run = inspect.unwrap(triton.JITFunction.run)
        try:
            # An empty context, as Triton's asynchronous mode would compile on another thread.
            contextvars.Context().run(stock_run, self._twin, *args, **given)
        except _CompilingError as stopped:
            src, options = stopped.args
        names = self._function.arg_names
        bound = self._function.signature.bind(*args, **{name: given[name] for name in names if name in given})
        bound.apply_defaults()
        grid = given["grid"](dict(bound.arguments)) if callable(given["grid"]) else given["grid"]
        x, y, z = map(int, (*grid, 1, 1)[:3])
        scope = {f"a{number}": bound.arguments[name] for number, name in enumerate(names)}
        return Call(src, options, (x, y, z), eval(f"[{', '.join(Signature(src).expressions())}]", scope))


def _stop(src: Any, *, options: Mapping[str, Any], **others: Any) -> None:
    raise _CompilingError(src, options)


def _without_function(kernel: Any) -> Any:
    if type(kernel) is not Heuristics:
        return _Innermost
    twin = copy.copy(kernel)
    twin.fn = _without_function(kernel.fn)
    return twin
