"""Refuses code that does something which a trace would miss: a side effect, or a question about the state of things."""

import builtins
import dis
import functools
import re
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, ModuleType

_EFFECTS = {
    "STORE_ATTR|STORE_SUBSCR|STORE_SLICE|STORE_GLOBAL|DELETE_ATTR|DELETE_SUBSCR": "stores a value",
    "SETUP_WITH|BEFORE_WITH|LOAD_SPECIAL": "has a with block",
    "SETUP_FINALLY|CHECK_EXC_MATCH|POP_EXCEPT": "handles exceptions",
    "IMPORT_NAME": "imports a module",
}
_AMBIENT = re.compile(r"_?(is|get|set|are)_\w+|\w*seed|distributed|cuda|xpu|backends|autograd|utils")
_LIBRARIES = ("torch", "math", "operator", "_operator")
_BUILTINS = ("abs", "enumerate", "float", "getattr", "hasattr", "int", "len", "list", "range", "slice", "tuple", "zip")


class UnprovenError(Exception):
    """Its text ends the sentence "The module was left alone, because ..."."""


def require_pure(function: object) -> None:
    if isinstance(function, functools.partial):
        function = function.func
    if isinstance(function, FunctionType):
        if reason := _impurity(function):
            raise UnprovenError(f"it {reason}")
    elif not _is_library(function):
        raise UnprovenError(f"it calls a {type(function).__name__}")


@functools.cache
def _impurity(root: FunctionType) -> str | None:
    """Why `root`, or a function that it names, cannot be traced."""
    functions = [root]
    for function in functions:
        if _is_library(function):
            continue
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        for step in _instructions(function.__code__):
            name = step.argval
            for operations, effect in _EFFECTS.items():
                if step.opname in operations.split("|"):
                    return effect
            if step.opname == "STORE_DEREF" and name in cells:
                return "stores a value"
            if step.opname in ("LOAD_ATTR", "LOAD_METHOD") and _AMBIENT.fullmatch(name):
                return f"uses {name}"
            if step.opname == "LOAD_GLOBAL":
                value = function.__globals__.get(name, vars(builtins).get(name))
            elif step.opname == "LOAD_DEREF" and name in cells:
                value = cells[name].cell_contents
            else:
                continue
            if isinstance(value, FunctionType) and not _is_library(value):
                functions += [] if value in functions else [value]
            elif _AMBIENT.fullmatch(name) or not _is_harmless(name, value):
                return f"uses {name}"
    return None


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _is_library(value: object) -> bool:
    home = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    return not isinstance(value, type) and str(home).partition(".")[0] in _LIBRARIES


def _is_harmless(name: str, value: object) -> bool:
    if name.isupper() and (type(value) in (int, float) or isinstance(value, Mapping)):
        return True
    if isinstance(value, type) and issubclass(value, Exception):
        return True
    return _is_library(value) or (name in _BUILTINS and value is getattr(builtins, name))
