"""What `run` and `report` do with a report: show it, store it, and hold it against limits."""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

from xpu_core._formats.tuning import read_tuning
from xpu_core._model.errors import ConfigError
from xpu_core._report.gates import check_comparable, compiler_changes, failures_of
from xpu_core._report.model import Report, check_report_path
from xpu_core._report.table import plain, render_table


def make_console(*, stderr: bool = False) -> Console:
    console = Console(stderr=stderr, highlight=False)
    return console if console.is_terminal else Console(stderr=stderr, highlight=False, width=120)


class Output:
    """Made before the work, so that a wrong path is found before an hour of builds and not after."""

    def __init__(self, options: argparse.Namespace, targets: Sequence[str]) -> None:
        self._options = options
        self._reports = [_writable(check_report_path(path)) for path in options.report]
        self._tuning = _writable(options.save_tuning) if options.save_tuning else None
        if self._tuning and self._tuning.exists():
            read_tuning(self._tuning)
        self._baseline = Report.load(options.baseline) if options.baseline else None
        if not targets and (options.max_spill is not None or self._baseline):
            raise ConfigError("--max-spill and --baseline need spill figures, and so a GPU or a target: --target bmg")
        if self._baseline:
            check_comparable(self._baseline, targets)

    def finish(self, report: Report, console: Console) -> bool:
        """Return whether the report passes."""
        options = self._options
        if not options.quiet:
            console.print(render_table(report, details=options.verbose))
        for change in compiler_changes(report, self._baseline) if self._baseline else ():
            console.print(plain(change, "yellow"), soft_wrap=True)
        failures = failures_of(report, self._baseline, options.max_spill)
        for failure in failures:
            console.print(plain(f"FAILED: {failure}", "red"), soft_wrap=True)
        for path in self._reports:
            report.save(path)
        if self._tuning:
            report.save_tuning(self._tuning)
        return not failures


def _writable(path: Path) -> Path:
    path = path.absolute()  # the program may change its working folder
    folder = next(parent for parent in path.parents if parent.exists())
    if path.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise ConfigError(f"Cannot write {path}. Choose a file in a folder that you may write to")
    return path
