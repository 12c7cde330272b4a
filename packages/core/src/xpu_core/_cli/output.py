"""The ending that `run` and `report` share: save the merged report, print it and apply the gates."""

from __future__ import annotations

import argparse
import contextlib
import os
from collections.abc import Sequence

from rich.console import Console

from xpu_core._cli.main import GATE_FAILED, WRONG_USAGE
from xpu_core._report.gates import Gate
from xpu_core._report.model import Report, merge_reports
from xpu_core._report.outputs import Outputs
from xpu_core._report.table import plain, render_table


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Discard further output, so that `| head` does not change the exit code."""
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


def make_console(*, stderr: bool = False) -> Console:
    console = _Console(stderr=stderr, highlight=False)
    return console if console.is_terminal else _Console(stderr=stderr, highlight=False, width=120)


class Output:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        self.files = Outputs(options.report, options.save_tuning, options.baseline)
        self.gate = Gate(options.max_spill, options.baseline, fail_on=options.fail_on, allow_empty=options.allow_empty)

    def finish(self, parts: Sequence[Report], console: Console, *, all_ranks: bool = False) -> int:
        """Save, print and judge the processes' reports. Returns the exit code."""
        report = merge_reports(parts)
        failures = self.gate.verdict(report, all_ranks=all_ranks)
        problems = self.files.save(parts, has_passed=not failures)
        with contextlib.suppress(OSError):  # a full disk, or a terminal that has hung up
            if not self._options.quiet:
                console.print(render_table(report, details=self._options.verbose), crop=False)
            for note in report.notes if self._options.quiet and not report.complete else ():
                console.print(plain(note), soft_wrap=True)
            for warning in self.gate.warnings(report):
                console.print(plain(warning, "yellow"), soft_wrap=True)
            for failure in (*failures, *problems):
                console.print(plain(f"FAILED: {failure}", "red"), soft_wrap=True)
        return GATE_FAILED if failures else WRONG_USAGE if problems else 0
