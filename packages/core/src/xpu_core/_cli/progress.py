"""Shows long builds on standard error: a spinner in a terminal, and plain lines elsewhere."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from xpu_core._runtime.progress import Activity, SlowBuilds
from xpu_core._runtime.runtime import Runtime


class _Spinner:
    def __init__(self, console: Console) -> None:
        columns = (SpinnerColumn(), TextColumn("Building {task.fields[activity]}", markup=False), TimeElapsedColumn())
        self._progress = Progress(*columns, console=console, transient=True, redirect_stdout=False)
        self._lock, self._pid = threading.Lock(), os.getpid()

    @contextlib.contextmanager
    def __call__(self, activity: Activity) -> Iterator[None]:
        if os.getpid() != self._pid:
            yield
            return
        with self._lock:
            task = self._progress.add_task("", activity=activity)
            self._progress.live.start()
        try:
            yield
        finally:
            with self._lock:
                if len(self._progress.tasks) == 1:
                    self._progress.live.stop()
                self._progress.remove_task(task)


def show_progress(runtime: Runtime) -> None:
    console = Console(stderr=True)
    is_terminal = console.is_interactive and console.file.isatty()
    runtime._progress = _Spinner(console) if is_terminal else SlowBuilds()
