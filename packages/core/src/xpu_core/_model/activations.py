"""The process's active runtimes, and which of them each thread uses.

A thread that called `activate` uses its own runtime, and any other thread uses the most recent one. Each activation
patches Triton on top of the one before, so patches are undone in reverse order even if runtimes close in another.
"""

from __future__ import annotations

import threading
from dataclasses import dataclass, field
from typing import Any

from xpu_core._model.locks import ProcessLock


@dataclass(eq=False)
class Activation:
    """One call of `activate`."""

    runtime: Any
    thread: threading.Thread = field(default_factory=threading.current_thread)
    #: False while it is being set up, when only its own thread may use it.
    is_ready: bool = False
    is_closed: bool = False
    #: Its replacements for `triton.compile` and `JITFunction.run`, set by `_triton.patches`.
    route: Any = None
    calls: Any = None
    #: Its answers to `triton.autotune`, set by `_triton.autotune`.
    tuning: Any = None

    def serves(self, thread: threading.Thread) -> bool:
        """Whether it applies to `thread`. Once its own thread has ended without closing it, it applies to all."""
        return self.thread is thread or not self.thread.is_alive()


stack: list[Activation] = []
lock = ProcessLock()


def current() -> Activation | None:
    """The activation that the calling thread uses."""
    if len(found := stack[:]) == 1 and found[0].is_ready:
        return found[0]
    thread = threading.current_thread()
    found = [each for each in found if not each.is_closed and (each.is_ready or each.thread is thread)]
    if any(each.thread is thread for each in found):
        found = [each for each in found if each.serves(thread)]
    return found[-1] if found else None


def enclosing() -> Activation | None:
    """The activation that a new one would nest in and inherit settings from.

    That is this thread's or the main thread's. Activations of two worker threads are independent of each other.
    """
    threads = threading.current_thread(), threading.main_thread()
    found = [each for each in stack if not each.is_closed and any(map(each.serves, threads))]
    return current() if any(each.thread is threads[0] for each in found) else found[-1] if found else None
