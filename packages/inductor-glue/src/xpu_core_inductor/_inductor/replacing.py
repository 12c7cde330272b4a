"""Putting a function of ours in the place of one of PyTorch's, for a while."""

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
    """PyTorch's own function, also where an outer block has replaced it."""
    current = require(path, *parameters)
    return getattr(current, MARK, current)


def in_place_of(stock: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        setattr(functools.update_wrapper(function, stock), MARK, stock)
        return function

    return decorate
