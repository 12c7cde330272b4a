"""Where a function was written, which tells a library's own from one that a program has put in its place."""

from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])


def at_trace_time(function: _Function) -> _Function:
    """`torch.compile` calls it while tracing, and keeps the result.

    This is `torch.compiler.assume_constant_result`, which would import all of Dynamo with this package.
    """
    vars(function)["_dynamo_marked_constant"] = True
    return function


def home_of(function: object) -> str:
    """The name of the module that defines a function, even under `functools.wraps`. Empty for other callables."""
    return _home_of(function) if isinstance(function, (FunctionType, BuiltinFunctionType)) else ""


@at_trace_time
def _home_of(function: Any) -> str:
    return str(function.__globals__.get("__name__", "") if isinstance(function, FunctionType) else function.__module__)


def is_pytorchs(function: object) -> bool:
    return home_of(function).partition(".")[0] == "torch"
