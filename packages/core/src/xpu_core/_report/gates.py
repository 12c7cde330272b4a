"""What fails a run: a limit on spills, a finding, a regression, and a report that proves nothing."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from xpu_core._model.errors import ConfigError
from xpu_core._report.model import KernelReport, Report
from xpu_core._report.profile import Profile
from xpu_core._report.source_view import describe

_RANKS_NAMED = 8


class _Worst(NamedTuple):
    spill_bytes: int
    occupancy: float


class _Traits(NamedTuple):
    """What a profile shows that a kernel must not lose. More is better."""

    dpas: bool
    block_io: bool
    #: Infinite where no load has an address for each lane.
    load_width: float

    @classmethod
    def of(cls, profile: Profile) -> _Traits:
        return cls("dpas" in profile.counts, "block_load" in profile.counts, profile.load_width or math.inf)


class Gate:
    """What the options of `run`, `report` and pytest ask of a report."""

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
        report = Report.load(baseline) if baseline else Report(device="", target=None, kernels=())
        self.is_set = max_spill_bytes is not None or baseline is not None or bool(self._fail_on)
        self._compilers: dict[str, set[str]] = {report.target or "": set()}
        self._worst: dict[tuple[str | None, ...], _Worst] = {}
        self._traits: dict[tuple[str | None, ...], _Traits] = {}
        for old in report.kernels:
            target = old.target or report.target or ""
            self._compilers.setdefault(target, set()).add(old.compiler)
            for key in _keys(old, target):
                own = _Worst(old.spill_bytes or 0, old.occupancy or 0)
                known = self._worst.get(key, own)
                self._worst[key] = _Worst(max(known.spill_bytes, own.spill_bytes), min(known.occupancy, own.occupancy))
                if old.profile:
                    traits = _Traits.of(old.profile)
                    self._traits[key] = _Traits._make(map(min, traits, self._traits.get(key, traits)))
        #: Whether the run must make profiles.
        self.needs_profiles = bool(self._fail_on or self._traits)
        #: The targets for which the baseline has figures.
        self.covered = list(self._compilers) if baseline else None

    def failures(self, kernels: Iterable[KernelReport]) -> list[str]:
        """A sentence for each kernel that is worse than the baseline or over the limit, and for each finding."""
        found = []
        for kernel in kernels:
            name, limit = f"{kernel.name} ({kernel.location}) on {kernel.target}", self._max_spill_bytes
            if self.covered is not None and (regression := self._regression(kernel)):
                found.append(f"{name} {regression}.")
            if limit is not None and (kernel.spill_bytes or 0) > limit:
                found.append(f"{name} spills {kernel.spill_bytes} bytes, and the limit is {limit}. {kernel.advice}")
            if kernel.profile:
                found += [f"{name} {loss}." for loss in self._losses(kernel, _Traits.of(kernel.profile))]
                found += [f"{name}: {describe(each)}" for each in kernel.profile.findings if each.kind in self._fail_on]
        return found

    def doubts(self, report: Report, *, all_ranks: bool = False) -> list[str]:
        """Why a report with no failures would still prove nothing. Checked launches are a gate too."""
        if not (self.is_set or report.checks):
            return []
        found = [] if report.complete else ["The report is incomplete, so kernels may have gone unseen."]
        if not report.kernels and not self._allow_empty:
            found.append("No kernel was built, so nothing was checked. If that is right, allow it with --allow-empty.")
        if self.is_set and (blind := next((k for k in report.kernels if k.spill_bytes is None), None)):
            found.append(f"{blind.name} ({blind.location}) has no spill figure, as it was built for {blind.target}.")
        if self.needs_profiles and (unread := next((k for k in report.kernels if not k.profile), None)):
            why = " ".join(unread.notes) or "Make the report with --profile."
            found.append(f"{unread.name} ({unread.location}) has no profile for {unread.target}. {why}")
        ranks, count = set(report.ranks), report.world_size or 0
        if all_ranks and len(ranks) < count:
            missing = itertools.islice((rank for rank in range(count) if rank not in ranks), _RANKS_NAMED)
            found.append(f"Of {count} ranks, no report came from {', '.join(map(str, missing))}.")
        return found

    def compiler_changes(self, kernels: Iterable[KernelReport]) -> list[str]:
        """A sentence for each target whose figures the baseline has from another compiler only."""
        changes = []
        for target, compiler in dict.fromkeys((kernel.target, kernel.compiler) for kernel in kernels):
            olds = self._compilers.get(target, set()) - {""}
            if olds and compiler not in olds:
                changes.append(
                    f"The baseline for {target} is from another compiler ({'; '.join(sorted(olds))}) than this run "
                    f"({compiler}), so its figures can differ with no change in the kernels. Make a new baseline."
                )
        return changes

    def _losses(self, kernel: KernelReport, now: _Traits) -> Iterator[str]:
        old = next((self._traits[key] for key in _keys(kernel, kernel.target) if key in self._traits), now)
        if old.dpas > now.dpas:
            yield "no longer uses the matrix engine (DPAS)"
        if old.block_io > now.block_io:
            yield "no longer uses 2D block loads"
        if now.load_width < old.load_width < math.inf:
            yield f"has a load width of {now.load_width} bytes a lane, down from {old.load_width}"

    def _regression(self, kernel: KernelReport) -> str | None:
        """A larger spill, or less occupancy for the same. A new kernel must not spill."""
        old = next((self._worst[key] for key in _keys(kernel, kernel.target) if key in self._worst), None)
        spill, (old_spill, old_occupancy) = kernel.spill_bytes or 0, old or (0, 0)
        if spill > old_spill:
            return f"spills {spill} bytes, " + (f"up from {old_spill}" if old else "and is new")
        if spill == old_spill and kernel.occupancy is not None and kernel.occupancy < old_occupancy:
            return f"has {kernel.occupancy:.0%} occupancy, down from {old_occupancy:.0%}"
        return None


def _keys(kernel: KernelReport, target: str | None) -> list[tuple[str | None, ...]]:
    """What a kernel is compared with, best first: the same compiler before the same specialisation."""
    return [
        (target, kernel.name, compiler, signature)
        for compiler in (kernel.compiler, None)
        for signature in (kernel.signature, None)
    ]


def check_targets(covered: Sequence[str] | None, targets: Sequence[str]) -> None:
    """Refuse a gate that would have no figures, or none to compare with."""
    if not targets:
        raise ConfigError("Gates need a GPU or a target, such as --target bmg")
    if missing := [target for target in targets if covered is not None and target not in covered]:
        raise ConfigError(f"The baseline has no figures for {missing[0]}. Make one with --target {missing[0]}")
