"""Marking what the package exports."""

from collections.abc import Callable
from typing import Any, TypeVar

_Exported = TypeVar("_Exported", bound=Callable[..., Any])

#: What each op computes, in plain PyTorch: the reference of the tests and the baseline of the benchmarks.
FORMULAS: dict[str, Callable[..., Any]] = {}


def public(exported: _Exported) -> _Exported:
    """Make pickles name a class or a function by its public path, so that they outlive a move of its file."""
    exported.__module__ = "xpu_core_kernels"
    return exported


def formula_of(op: str) -> Callable[[_Exported], _Exported]:
    def register(formula: _Exported) -> _Exported:
        FORMULAS[op] = formula
        return formula

    return register
