"""A lock and a cached property that are safe across `fork`.

A child inherits its parent's locks but not the threads that hold them, so an ordinary lock could stay held forever.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")


class ProcessLock:
    """`with lock():` takes a reentrant lock. Each process has its own, so a forked child starts with a free one."""

    def __init__(self) -> None:
        self._locks: dict[int, threading.RLock] = {}

    def __call__(self) -> threading.RLock:
        return self._locks.setdefault(os.getpid(), threading.RLock())


class cached_property(Generic[Value]):
    """Like `functools.cached_property`, without the lock that it shares among all instances before Python 3.12."""

    def __init__(self, compute: Callable[[Any], Value]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: Any, owner: object = None) -> Value:
        if instance is None:
            return self  # type: ignore[return-value]
        value: Value = vars(instance).setdefault(self._compute.__name__, self._compute(instance))
        return value
