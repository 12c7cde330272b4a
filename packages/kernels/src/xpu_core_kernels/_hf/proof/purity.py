"""Rejects code whose behaviour a trace would not capture: side effects, and reads of global state."""

import builtins
import functools
import itertools
import re
from collections.abc import Mapping
from types import FunctionType, ModuleType
from typing import Any

from torch import nn

from xpu_core_kernels._hf.proof.bindings import Binding, bind, bind_code, bind_global, instructions
from xpu_core_kernels._hf.proof.guards import MISSING, is_constant
from xpu_core_kernels._lib.origins import home_of

_EFFECTS = {
    "STORE_ATTR|STORE_SUBSCR|STORE_SLICE|STORE_GLOBAL|DELETE_ATTR|DELETE_SUBSCR": "stores a value",
    "SETUP_WITH|BEFORE_WITH|LOAD_SPECIAL": "has a with block",
    "SETUP_FINALLY|CHECK_EXC_MATCH|POP_EXCEPT": "handles exceptions",
    "IMPORT_NAME": "imports a module",
}
_AMBIENT = re.compile(r"_?(is|get|set|are)_\w+|\w*seed|distributed|cuda|xpu|backends|autograd|utils")
_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
_LIBRARIES = ("torch", "math", "operator", "_operator")
_BUILTINS = ("abs", "enumerate", "float", "getattr", "hasattr", "int", "len", "list", "range", "slice", "tuple", "zip")


class UnprovenError(Exception):
    """Its text ends the sentence "The module was left alone, because ..."."""


def require_pure(function: object, read: list[Binding]) -> None:
    """Raise unless `function` and all that it calls are pure. Appends the bindings that it relied on to `read`."""
    if isinstance(function, functools.partial):
        function = function.func
    if isinstance(function, FunctionType):
        functions = [function]
        for each in functions:
            functions += [named for named in _checked(each, read) if named not in functions]
    elif not _is_library(function):
        raise UnprovenError(f"it calls a {type(function).__name__}")


def _checked(function: FunctionType, read: list[Binding]) -> list[FunctionType]:
    """Check one function, and return the functions that it refers to, which must be checked too.

    A library's code is trusted, but its globals are still bound, since a program may replace them.
    """
    is_trusted, named = _is_library(function), []
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    steps = list(instructions(function.__code__))
    read += bind_code(function)
    for value in () if is_trusted else (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
        named += [] if is_constant(value) else _used("a default argument that may change", value, read)
    for position, step in enumerate(steps):
        name = step.argval
        if not is_trusted:
            _require_no_effect(step.opname, name, cells)
        if step.opname == "LOAD_GLOBAL":
            read.append(bind_global(function, name))
        elif step.opname == "LOAD_DEREF" and name in cells:
            read.append(bind(cells[name], "cell_contents"))
        else:
            continue
        value = vars(builtins).get(name) if read[-1].value is MISSING else read[-1].value
        named += [] if is_trusted else _used(name, value, read)
        for attribute in itertools.takewhile(lambda each: each.opname in _ATTRIBUTE, steps[position + 1 :]):
            if not isinstance(value, ModuleType | FunctionType):
                break
            read.append(bind(value, attribute.argval))
            value = read[-1].value
            if callable(value) and not isinstance(value, type) and not _is_library(value):
                raise UnprovenError(f"it uses {attribute.argval}, which something has exchanged")
    return named


def _require_no_effect(operation: str, name: Any, cells: Mapping[str, object]) -> None:
    for operations, effect in _EFFECTS.items():
        if operation in operations.split("|"):
            raise UnprovenError(f"it {effect}")
    if operation == "STORE_DEREF" and name in cells:
        raise UnprovenError("it stores a value")
    if operation in _ATTRIBUTE and _AMBIENT.fullmatch(name):
        raise UnprovenError(f"it uses {name}")


def _used(name: str, value: Any, read: list[Binding]) -> list[FunctionType]:
    """Refuses a value that a trace cannot follow, and gives the functions in one that it can."""
    if isinstance(value, FunctionType) and not _is_library(value):
        return [value]
    if name.isupper() and isinstance(value, dict):
        read += [bind(value, key) for key in value]
        return [function for key in value for function in _in_table(name, value.get(key), read)]
    if _AMBIENT.fullmatch(name) or not _is_harmless(name, value):
        raise UnprovenError(f"it uses {name}")
    return []


def _in_table(name: str, entry: Any, read: list[Binding]) -> list[FunctionType]:
    """A table of activations holds classes of modules, some with their arguments."""
    cls = entry[0] if isinstance(entry, tuple) and entry else entry
    if isinstance(cls, type) and issubclass(cls, nn.Module):
        read.append(bind(cls, "forward"))
    elif not is_constant(entry):
        return _used(name, entry, read)
    return []


def _is_library(value: object) -> bool:
    if isinstance(value, ModuleType):
        home: object = value.__name__
    else:
        home = home_of(value) if isinstance(value, FunctionType) else getattr(value, "__module__", None)
    return not isinstance(value, type) and str(home).partition(".")[0] in _LIBRARIES


def _is_harmless(name: str, value: object) -> bool:
    if name.isupper() and type(value) in (int, float):
        return True
    if isinstance(value, type) and issubclass(value, Exception):
        return True
    return _is_library(value) or (name in _BUILTINS and value is getattr(builtins, name))
