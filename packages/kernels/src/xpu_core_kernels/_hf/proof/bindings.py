"""Bindings: what a function's global names referred to when it was traced.

Programs monkey-patch such names, so they are checked before each call.
"""

import dis
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from types import BuiltinFunctionType, CodeType, FunctionType
from typing import Any, NamedTuple

from torch import nn
from torch.compiler import is_compiling

from xpu_core_kernels._hf.proof.guards import MISSING
from xpu_core_kernels._lib.origins import at_trace_time

_SCALARS = (bool, int, float, str)


class Binding(NamedTuple):
    holder: Any
    """An object with this attribute, or a dict with this key."""
    name: Any
    value: Any


def bind(holder: Any, name: Any) -> Binding:
    return Binding(holder, name, _look_up(holder, name))


def _look_up(holder: Any, name: Any) -> Any:
    return holder.get(name, MISSING) if isinstance(holder, dict) else getattr(holder, name, MISSING)


def bind_global(function: Any, name: str) -> Binding:
    """Bind a global through its module if possible. Dynamo adds keys to the dict, which would fail a guard."""
    scope = function.__globals__
    module = sys.modules.get(scope.get("__name__"))
    return bind(module if getattr(module, "__dict__", None) is scope else scope, name)


def bind_code(function: Any) -> list[Binding]:
    """Bind a function's code and defaults, which a notebook's autoreload replaces in place."""
    return [bind(function, "__code__"), bind(function, "__defaults__")]


def bind_all_globals(function: Any) -> list[Binding]:
    names = [step.argval for step in instructions(function.__code__) if step.opname == "LOAD_GLOBAL"]
    return [*bind_code(function), *(bind_global(function, name) for name in names)]


def instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """The instructions of `code`, and of the functions and comprehensions nested in it."""
    yield from own_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from instructions(constant)


@functools.cache
def own_instructions(code: CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]


def checker(bindings: Iterable[Binding]) -> Callable[[], bool]:
    """A function that says whether all are still as they were."""
    every = tuple({(id(each.holder), each.name): each for each in bindings}.values())
    traced = tuple(each for each in every if _is_worth_a_guard(each.value))

    @at_trace_time
    def all_hold() -> bool:
        return _hold(every)

    def are_bound() -> bool:
        # Dynamo guards on each comparison that it traces, so a later reassignment causes a recompile.
        return all_hold() and (not is_compiling() or _hold(traced))

    return are_bound


def _is_worth_a_guard(value: object) -> bool:
    """Whether Dynamo can guard on this value. These types are also the ones that programs replace."""
    is_function = isinstance(value, FunctionType | BuiltinFunctionType | nn.Module)
    return is_function or (type(value) in _SCALARS and value is not MISSING)


def _hold(bindings: tuple[Binding, ...]) -> bool:
    for holder, name, value in bindings:
        now = _look_up(holder, name)
        if type(value) in _SCALARS:
            if type(now) is not type(value) or now != value:
                return False
        elif now is not value:
            return False
    return True
