"""Lets a recording see the launches that its thread makes on the CPU device."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from xpu_core._model.types import Launcher

#: Called with a launcher and its arguments, in the launcher's place.
Interceptor = Callable[[Launcher, Sequence[Any]], None]
_interceptor: ContextVar[Interceptor | None] = ContextVar("interceptor", default=None)


@contextlib.contextmanager
def intercepted(interceptor: Interceptor) -> Iterator[None]:
    token = _interceptor.set(interceptor)
    try:
        yield
    finally:
        _interceptor.reset(token)


class Interceptable:
    """A launcher whose calls go to the thread's interceptor, if it has one."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher

    def __call__(self, *args: Any) -> None:
        if interceptor := _interceptor.get():
            interceptor(self._launcher, args)
        else:
            self._launcher(*args)

    def close(self) -> None:
        self._launcher.close()
