"""Temporarily replaces PyTorch's functions. In this package, *stock* means PyTorch's original."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from xpu_core_inductor._inductor.probe import require

#: The attribute in which a replacement keeps PyTorch's own function.
MARK = "_xpu_core_stock"


@contextlib.contextmanager
def replaced(path: str, value: object) -> Iterator[None]:
    require(path)
    module, _, attribute = path.partition(":")
    inner, _, name = attribute.rpartition(".")
    owner = require(f"{module}:{inner}")
    saved = vars(owner)[name]
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, saved)


def stock_of(path: str, *parameters: str) -> Any:
    """PyTorch's original function, even if an enclosing block has already replaced it."""
    current = require(path, *parameters)
    return getattr(current, MARK, current)


def in_place_of(stock: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Decorate a replacement, so that it has the original's name and `stock_of` can find the original."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        setattr(functools.update_wrapper(function, stock), MARK, stock)
        return function

    return decorate
