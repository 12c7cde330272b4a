"""A line for each build that takes long, where there is no terminal for a spinner."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from xpu_core._report.table import plain

_FIRST_S, _REPEAT_S = 5.0, 30.0


class SlowBuilds:
    """Is told what is being built, and None at the end."""

    def __init__(self, write: Callable[[str], object]) -> None:
        self._write, self._what = write, ""
        self._lock = threading.Lock()
        self._ended: threading.Event | None = None

    def __call__(self, what: str | None) -> None:
        with self._lock:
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
            self._write(f"xpu-core: still building {plain(self._what).plain}, for {time.monotonic() - began:.0f} s\n")
            wait = _REPEAT_S
