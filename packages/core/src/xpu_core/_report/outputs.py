"""The files that a run leaves: its reports and its tuning file."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from xpu_core._formats.files import check_writable
from xpu_core._formats.tuning import read_tuning
from xpu_core._model.errors import XpuCoreError
from xpu_core._report.journal import read_journal
from xpu_core._report.model import Report, check_report_path, merge_reports

#: After a mid-run save, wait this many times its duration, so that saving takes at most a tenth of the run.
_SAVE_INTERVAL_FACTOR = 10


class Outputs:
    """Checks the paths when created, so that a wrong one fails before an hour of builds rather than after."""

    def __init__(self, reports: Sequence[Path], tuning: Path | None, baseline: Path | None) -> None:
        self._reports = [check_report_path(path).absolute() for path in reports]  # the working folder may change
        self._tuning = tuning and tuning.absolute()
        self._baseline = baseline and os.path.realpath(baseline)
        for path in filter(None, [*self._reports, self._tuning]):
            check_writable(_expand(path, 0))
        if self._tuning and _expand(self._tuning, 0).exists():
            read_tuning(_expand(self._tuning, 0))
        self._saved_bytes, self._next_save = 0, 0.0

    def save(self, parts: Sequence[Report], *, has_passed: bool) -> list[str]:
        """Merge the processes' reports and write each file. Returns an error message for each that failed.

        A run that failed its gate does not overwrite the baseline, or the next run would pass.
        """
        problems = []
        for pattern in filter(None, [self._tuning, *self._reports]):
            for path, report in _by_path(pattern, parts).items():
                try:
                    if pattern is self._tuning:
                        report.save_tuning(path)
                    elif has_passed or os.path.realpath(path) != self._baseline:
                        report.save(path)
                except XpuCoreError as error:
                    problems.append(str(error))
        return problems

    def save_so_far(self, journal: Path, own: Callable[[], Report] | None = None) -> None:
        """Save the journal's current state, marked incomplete, in case the run is killed before its final save."""
        began = time.monotonic()
        if not (self._reports or self._tuning) or began < self._next_save:
            return
        size_bytes = sum(path.stat().st_size for path in journal.glob("*.jsonl"))
        if size_bytes != self._saved_bytes and (parts := read_journal(journal, own=own and own())):
            reason = f"its run had not ended. If that was killed, `xpu-core report {journal}` has all that it decided"
            self.save([parts[0].incomplete(reason), *parts[1:]], has_passed=False)
            self._saved_bytes, self._next_save = size_bytes, began + (time.monotonic() - began) * _SAVE_INTERVAL_FACTOR


def _expand(pattern: Path, rank: int) -> Path:
    return Path(str(pattern).replace("{rank}", str(rank)).replace("{host}", socket.gethostname()))


def _by_path(pattern: Path, parts: Sequence[Report]) -> dict[Path, Report]:
    """The merged report for each path that `pattern` expands to. Processes with no rank join the lowest rank."""
    first = min((rank for part in parts for rank in part.ranks), default=0)
    groups: dict[Path, list[Report]] = {}
    for part in parts:
        groups.setdefault(_expand(pattern, part.ranks[-1] if part.ranks else first), []).append(part)
    return {path: merge_reports(group) for path, group in groups.items()}
