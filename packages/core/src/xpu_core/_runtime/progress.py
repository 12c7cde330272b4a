"""Tracks the kernels that are being built, and prints a line for slow ones where there is no spinner."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

from xpu_core._model.errors import printable

_FIRST_S, _REPEAT_S = 5.0, 30.0


class Activity:
    """A context manager around one kernel's builds. It is displayed while at least one thread is inside it."""

    def __init__(self, what: str, display: Display) -> None:
        self.what, self._display = what, display
        self._lock, self._threads, self._shown = threading.Lock(), 0, contextlib.ExitStack()

    def __str__(self) -> str:
        return printable(self.what)

    def __enter__(self) -> None:
        with self._lock:
            if not self._threads:
                self._shown.enter_context(self._display(self))
            self._threads += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._threads -= 1
            if not self._threads:
                self._shown.close()


Display = Callable[[Activity], AbstractContextManager[None]]


class SlowBuilds:
    """A `Display` that prints a line after 5 s and then every 30 s. With `patient`, the first also waits 30 s."""

    def __init__(self, descriptor: int = 2, prefix: str = "", *, patient: bool = False) -> None:
        self._descriptor, self._prefix, self._patient = descriptor, prefix, patient

    @contextlib.contextmanager
    def __call__(self, activity: Activity) -> Iterator[None]:
        ended = threading.Event()
        threading.Thread(target=self._watch, args=(activity, ended), daemon=True).start()
        try:
            yield
        finally:
            ended.set()

    def _watch(self, activity: Activity, ended: threading.Event) -> None:
        began, wait = time.monotonic(), _REPEAT_S if self._patient else _FIRST_S
        while not ended.wait(wait):
            line = f"xpu-core: still building {activity}, for {time.monotonic() - began:.0f} s\n"
            with contextlib.suppress(OSError):  # the reader has closed the pipe
                os.write(self._descriptor, (self._prefix + line).encode())
            wait = _REPEAT_S
