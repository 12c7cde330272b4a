"""The active runtimes of the process, and which of them serves a thread.

A thread that has activated is served by its own, and any other by the latest. They share patches of Triton, so they
are undone in the reverse of their order, whichever is closed first.
"""

from __future__ import annotations

import threading
from dataclasses import dataclass, field
from typing import Any

from xpu_core._model.locks import ProcessLock


@dataclass(eq=False)
class Activation:
    runtime: Any
    thread: threading.Thread = field(default_factory=threading.current_thread)
    is_ready: bool = False
    is_closed: bool = False
    #: What it does with Triton's compilations and calls.
    route: Any = None
    calls: Any = None

    def serves(self, thread: threading.Thread) -> bool:
        """What a thread has left open when it ends holds for all."""
        return self.thread is thread or not self.thread.is_alive()


stack: list[Activation] = []
lock = ProcessLock()


def current() -> Activation | None:
    if len(found := stack[:]) == 1 and found[0].is_ready:
        return found[0]
    thread = threading.current_thread()
    found = [each for each in found if not each.is_closed and (each.is_ready or each.thread is thread)]
    if any(each.thread is thread for each in found):
        found = [each for each in found if each.serves(thread)]
    return found[-1] if found else None


def enclosing() -> Activation | None:
    """The one that a new activation is inside. Those of two threads that run side by side are not inside each other."""
    threads = threading.current_thread(), threading.main_thread()
    found = [each for each in stack if not each.is_closed and any(map(each.serves, threads))]
    return current() if any(each.thread is threads[0] for each in found) else found[-1] if found else None
