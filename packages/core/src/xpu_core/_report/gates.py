"""Gates decide whether a run fails: on spills, findings or regressions, or because nothing was really checked."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path

from xpu_core._model.errors import ConfigError
from xpu_core._report.baseline import Baseline
from xpu_core._report.model import KernelReport, Report, finding_lines
from xpu_core._report.source_view import describe

_MAX_RANKS_SHOWN = 8


class Gate:
    """The pass criteria that the options of `run`, `report` and pytest set."""

    def __init__(
        self,
        max_spill_bytes: int | None,
        baseline: Path | None,
        *,
        fail_on: Iterable[str] = (),
        allow_empty: bool = False,
    ) -> None:
        self._fail_on = frozenset(fail_on)
        self._max_spill_bytes, self._allow_empty = max_spill_bytes, allow_empty
        self._baseline = Baseline(Report.load(baseline)) if baseline else None
        self.is_set = max_spill_bytes is not None or baseline is not None or bool(self._fail_on)
        #: Whether the run must make profiles.
        self.needs_profiles = bool(self._fail_on or (self._baseline and self._baseline.has_profiles))
        #: The targets for which the baseline has figures.
        self.covered = self._baseline.targets if self._baseline else None

    def verdict(self, report: Report, *, all_ranks: bool = False) -> list[str]:
        """Every reason for which the report fails. Empty if it passes."""
        return [*self.failures(report.kernels), *self.faults(report), *self.doubts(report, all_ranks=all_ranks)]

    def failures(self, kernels: Sequence[KernelReport]) -> list[str]:
        """A sentence for each kernel that is worse than the baseline or over the limit, and for each finding."""
        regressions = self._baseline.regressions(kernels) if self._baseline else ()
        found = [f"{_name(kernel)} {regression}." for kernel, regression in regressions]
        for kernel in kernels:
            name, limit = _name(kernel), self._max_spill_bytes
            if limit is not None and (kernel.spill_bytes or 0) > limit:
                found.append(f"{name} spills {kernel.spill_bytes} bytes, and the limit is {limit}. {kernel.advice}")
            if kernel.profile:
                found += [f"{name}: {describe(each)}" for each in kernel.profile.findings if each.kind in self._fail_on]
        return found

    def faults(self, report: Report) -> list[str]:
        """The checks' findings. They fail the run only if it asked for checks, not if the program turned them on."""
        return finding_lines(report.check_findings) if report.checks else []

    def doubts(self, report: Report, *, all_ranks: bool = False) -> list[str]:
        """Reasons why a pass would prove nothing, such as an incomplete or empty report. These fail the run too."""
        if not (self.is_set or report.checks):
            return []
        found = [] if report.complete else ["The report is incomplete, so kernels may have gone unseen."]
        if not report.kernels and not self._allow_empty:
            found.append("No kernel was built, so nothing was checked. If that is right, allow it with --allow-empty.")
        elif report.checks and report.checked == () and not self._allow_empty:
            found.append(
                "No launch was checked: no kernel ran, or the report's notes say why each was passed over. "
                "If that is right, allow it with --allow-empty."
            )
        if self.is_set and (kernel := next((k for k in report.kernels if k.spill_bytes is None), None)):
            found.append(f"{kernel.name} ({kernel.location}) has no spill figure, as it was built for {kernel.target}.")
        if self.needs_profiles and (unprofiled := next((k for k in report.kernels if not k.profile), None)):
            why = " ".join(unprofiled.notes) or "Make the report with --profile."
            found.append(f"{unprofiled.name} ({unprofiled.location}) has no profile for {unprofiled.target}. {why}")
        ranks, count = set(report.ranks), report.world_size or 0
        if all_ranks and len(ranks) < count:
            missing = itertools.islice((rank for rank in range(count) if rank not in ranks), _MAX_RANKS_SHOWN)
            found.append(f"Of {count} ranks, no report came from {', '.join(map(str, missing))}.")
        return found

    def warnings(self, report: Report) -> list[str]:
        """Caveats that do not fail the run."""
        idle = [check for check in report.checks if check not in report.checked] if report.checked else []
        unchecked = [f"The {check} check passed over every launch. The report's notes say why." for check in idle]
        return [*self.compiler_changes(report.kernels), *unchecked]

    def compiler_changes(self, kernels: Iterable[KernelReport]) -> list[str]:
        return list(self._baseline.compiler_changes(kernels)) if self._baseline else []


def _name(kernel: KernelReport) -> str:
    return f"{kernel.name} ({kernel.location}) on {kernel.target}"


def check_targets(covered: Sequence[str] | None, targets: Sequence[str]) -> None:
    """Raise unless there is a target to measure and the baseline, if any, covers every target."""
    if not targets:
        raise ConfigError("Gates need a GPU or a target, such as --target bmg")
    if missing := [target for target in targets if covered is not None and target not in covered]:
        raise ConfigError(f"The baseline has no figures for {missing[0]}. Make one with --target {missing[0]}")
