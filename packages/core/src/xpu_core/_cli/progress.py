"""Signs of life on standard error while builds take long: a spinner in a terminal, and plain lines elsewhere."""

from __future__ import annotations

import os
import threading

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from xpu_core._report.table import plain
from xpu_core._runtime.progress import SlowBuilds
from xpu_core._runtime.runtime import Runtime


class _Spinner:
    def __init__(self, console: Console) -> None:
        columns = (SpinnerColumn(), TextColumn("Building {task.description}", markup=False), TimeElapsedColumn())
        self._progress = Progress(*columns, console=console, transient=True, redirect_stdout=False)
        self._task = self._progress.add_task("")
        self._lock, self._pid = threading.Lock(), os.getpid()

    def __call__(self, what: str | None) -> None:
        if os.getpid() != self._pid:
            return
        with self._lock:
            if what is not None:
                if not self._progress.live.is_started:
                    self._progress.reset(self._task)
                self._progress.update(self._task, description=plain(what).plain)
                self._progress.live.start()
            else:
                self._progress.live.stop()


def show_progress(runtime: Runtime) -> None:
    console = Console(stderr=True)
    is_terminal = console.is_interactive and console.file.isatty()
    runtime._progress = _Spinner(console) if is_terminal else SlowBuilds()
