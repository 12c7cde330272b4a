"""A line for each build that takes long, where there is no terminal for a spinner."""

from __future__ import annotations

import contextlib
import os
import threading
import time

from xpu_core._model.errors import printable
from xpu_core._model.locks import ProcessLock

_FIRST_S, _REPEAT_S = 5.0, 30.0


class SlowBuilds:
    """Is told what is being built, and None at the end."""

    def __init__(self, descriptor: int = 2, prefix: str = "") -> None:
        self._descriptor, self._prefix, self._what = descriptor, prefix, ""
        self._lock = ProcessLock()
        self._ended: threading.Event | None = None

    def __call__(self, what: str | None) -> None:
        with self._lock():
            self._what = what or self._what
            if what is not None and self._ended is None:
                self._ended = threading.Event()
                threading.Thread(target=self._watch, args=(self._ended,), daemon=True).start()
            elif what is None and self._ended is not None:
                self._ended.set()
                self._ended = None

    def _watch(self, ended: threading.Event) -> None:
        began, wait = time.monotonic(), _FIRST_S
        while not ended.wait(wait):
            line = f"xpu-core: still building {printable(self._what)}, for {time.monotonic() - began:.0f} s\n"
            with contextlib.suppress(OSError):  # nobody reads any more
                os.write(self._descriptor, (self._prefix + line).encode())
            wait = _REPEAT_S
