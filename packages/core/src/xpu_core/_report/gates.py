"""The checks that fail a run: a limit on spills, and a comparison with an earlier report."""

from __future__ import annotations

from collections.abc import Iterable

from xpu_core._model.errors import ConfigError
from xpu_core._report.model import KernelReport, Report


def _named(kernel: KernelReport) -> str:
    return f"{kernel.name} ({kernel.location}) on {kernel.target}"


def failures_of(report: Report, baseline: Report | None, max_spill_bytes: int | None) -> list[str]:
    """A sentence for each failure of the checks that are asked for."""
    failures = regressions(report, baseline) if baseline else []
    return failures if max_spill_bytes is None else failures + over_limit(report.kernels, max_spill_bytes)


def compiler_changes(report: Report, baseline: Report) -> list[str]:
    """A sentence for each target whose figures the baseline has from another compiler only."""
    changes = []
    for target, compiler in dict.fromkeys((kernel.target, kernel.compiler) for kernel in report.kernels):
        olds = {old.compiler for old in baseline.kernels if (old.target or baseline.target) == target} - {""}
        if olds and compiler not in olds:
            changes.append(
                f"The baseline for {target} is from another compiler ({'; '.join(sorted(olds))}) than this run "
                f"({compiler}), so its figures can differ with no change in the kernels. Make a new baseline."
            )
    return changes


def over_limit(kernels: Iterable[KernelReport], max_spill_bytes: int) -> list[str]:
    return [
        f"{_named(kernel)} spills {kernel.spill_bytes} bytes, and the limit is {max_spill_bytes}. {kernel.advice}"
        for kernel in kernels
        if (kernel.spill_bytes or 0) > max_spill_bytes
    ]


def check_comparable(baseline: Report, targets: Iterable[str]) -> None:
    covered = {kernel.target or baseline.target for kernel in baseline.kernels} | {baseline.target}
    if missing := [target for target in targets if target not in covered]:
        raise ConfigError(f"The baseline has no figures for {missing[0]}. Make one with --target {missing[0]}")


def regressions(report: Report, baseline: Report) -> list[str]:
    """Kernels that spill more, or have less occupancy for the same spill, than in the baseline.

    A kernel is compared with its own specialisation, or else with the worst of its name. A new kernel must not spill.
    """
    by_name: dict[tuple[str | None, str], list[KernelReport]] = {}
    for old in baseline.kernels:
        by_name.setdefault((old.target or baseline.target, old.name), []).append(old)
    found = []
    for kernel in report.kernels:
        namesakes = by_name.get((kernel.target, kernel.name), [])
        namesakes = [old for old in namesakes if old.compiler == kernel.compiler] or namesakes
        olds = [old for old in namesakes if old.signature == kernel.signature] or namesakes
        spill, old_spill = kernel.spill_bytes or 0, max((old.spill_bytes or 0 for old in olds), default=0)
        old_occupancy = min((old.occupancy or 0 for old in olds), default=0)
        if spill > old_spill:
            found.append(
                f"{_named(kernel)} spills {spill} bytes, " + (f"up from {old_spill}." if olds else "and is new.")
            )
        elif spill == old_spill and kernel.occupancy is not None and kernel.occupancy < old_occupancy:
            found.append(f"{_named(kernel)} has {kernel.occupancy:.0%} occupancy, down from {old_occupancy:.0%}.")
    return found
