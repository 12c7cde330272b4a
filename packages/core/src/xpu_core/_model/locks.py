"""What a forked child can use, whatever its parent's other threads were doing."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")


class ProcessLock:
    """`with lock():` takes a reentrant lock that belongs to this process, so a child gets one that nobody holds."""

    def __init__(self) -> None:
        self._locks: dict[int, threading.RLock] = {}

    def __call__(self) -> threading.RLock:
        return self._locks.setdefault(os.getpid(), threading.RLock())


class cached_property(Generic[Value]):
    """Before Python 3.12, that of functools holds one lock for all instances while it computes."""

    def __init__(self, compute: Callable[[Any], Value]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: Any, owner: object = None) -> Value:
        if instance is None:
            return self  # type: ignore[return-value]
        value: Value = vars(instance).setdefault(self._compute.__name__, self._compute(instance))
        return value
