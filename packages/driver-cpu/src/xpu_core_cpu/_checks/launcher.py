"""The launcher that runs a kernel under the built-in checks."""

from __future__ import annotations

import functools
import math
from typing import Any

from xpu_core import CheckedKernel, CheckError, Launcher, LimitError
from xpu_core_cpu._checks import block_io, reference, uninit, warp_races
from xpu_core_cpu._checks.launch import Finding, Launch, verb
from xpu_core_cpu._checks.monitor import Event, Marks
from xpu_core_cpu._checks.operands import Snapshot, operand_of, restore
from xpu_core_cpu._executor.kernel import Grid
from xpu_core_cpu._launcher import CHECKER, CpuLauncher

_MAX_PROGRAMS = 2**32 - 1
#: The checks that run a kernel again.
_RERUNS = frozenset({"uninit", "reference"})


class CheckedLauncher:
    """It calls the launcher that it was given, which other plugins may have wrapped, and takes over at the bottom."""

    def __init__(self, launcher: Launcher, checked: CheckedKernel) -> None:
        self._launcher, self._checked, self._checks = launcher, checked, checked.checks
        self._pointers = [(at, param.name) for at, param in enumerate(checked.program.params) if param.type == "ptr"]
        self._masked_lanes = functools.cache(functools.partial(uninit.masked_lanes_of, checked))

    def __call__(self, *grid_stream_and_values: Any) -> None:
        outer = CHECKER.set(self._check)
        try:
            self._launcher(*grid_stream_and_values)
        finally:
            CHECKER.reset(outer)

    def _check(self, launcher: CpuLauncher, grid: Grid, values: tuple[Any, ...], arguments: list[bytes]) -> None:
        if math.prod(grid) > _MAX_PROGRAMS:
            raise LimitError(f"A checked launch may have {_MAX_PROGRAMS} programs, not {grid}. Use a smaller grid")
        whole = "bounds" not in self._checks
        found = (operand_of(number, name, values[number], whole_storage=whole) for number, name in self._pointers)
        launch = Launch(self._checked, launcher, grid, values, arguments, [operand for operand in found if operand])
        reached = {number for site in launch.sites for number in site.regions if number <= len(values)}
        unseen = reached.difference(operand.number for operand in launch.operands)
        if unseen:
            self._note("has addresses that are not those of a tensor. Accesses through them are not checked")
        passed_over = self._run(launch, can_undo=not unseen)
        if not unseen or unseen != reached:
            self._checked.checked([check for check in self._checks if check not in passed_over])

    def _run(self, launch: Launch, *, can_undo: bool) -> set[str]:
        """Returns the checks that could tell nothing."""
        checks = self._checks
        before = launch.results() if can_undo and {"races", *_RERUNS}.intersection(checks) else {}
        unwritten = uninit.unwritten_memory(launch) if "uninit" in checks else []
        marked = uninit.marks_to_clear(launch) if "uninit" in checks else None
        finding = launch.run(
            races="races" in checks, blocks="block_io" in checks, marked=marked, marks=Marks.CLEARED_BY_WRITES
        )
        block_io.check(launch)  # first, since a forbidden access may well be out of bounds too
        if finding:
            raise _out_of_bounds(launch, finding) if finding.event == Event.OUT_OF_BOUNDS else _race(launch, finding)
        if not (launch.suspects or _RERUNS.intersection(checks)):
            return set()
        if not can_undo:
            self._note(
                "is not run again for `uninit`, `reference` or races between warps, as what it writes is not known"
            )
            return set(_RERUNS)
        after = launch.results()
        try:
            return self._run_again(launch, unwritten, before, after)
        finally:
            restore(after)

    def _run_again(
        self, launch: Launch, unwritten: list[uninit.Unwritten], before: Snapshot, after: Snapshot
    ) -> set[str]:
        if launch.suspects and (race := warp_races.confirmed_race(launch, before, after)):
            raise _race(launch, race)
        passed_over = set()
        if "uninit" in self._checks:
            masked_lanes = self._masked_lanes(launch.launcher.device)
            if problem := uninit.check(launch, unwritten, masked_lanes, before, after):
                self._note(f"was not checked for `uninit`, as {problem}")
                passed_over.add("uninit")
        passed = set(self._checks) - passed_over
        if "reference" in self._checks and (problem := reference.check(launch, before, after, passed)):
            self._note(f"was not checked against `reference`, as {problem}")
            passed_over.add("reference")
        return passed_over

    def _note(self, text: str) -> None:
        kernel = self._checked.kernel
        self._checked.note(f"Kernel {kernel.name} ({kernel.location}) {text}.")


def _out_of_bounds(launch: Launch, finding: Finding) -> CheckError:
    remedy = "Mask the access, or mend its offset"
    if finding.offset < -(2**30) or finding.offset >= 2**31:
        remedy = "If the offset has wrapped at 2**31, compute it in tl.int64"
    if finding.operand:
        where = f"outside the tensor of {finding.operand.describe()}"
    else:
        where, remedy = "outside the program's own", "If the line has a tl.gather or a tl.histogram, mend its indices"
    return launch.error("bounds", finding, f"{finding.describe()}, {where}. The access was stopped. {remedy}")


def _race(launch: Launch, finding: Finding) -> CheckError:
    assert finding.rival is not None
    program, warp, site = finding.rival
    other = f"{verb(site)} it at {launch.location(site)}"
    if finding.event == Event.PROGRAM_RACE:
        remedy = "Give each program its own elements, use atomics, or split the kernel in two"
        text = f"{finding.describe()}, and program {program} {other}, in no fixed order. {remedy}"
        return launch.error("races", finding, text)
    if not finding.operand:
        remedy = "Only the compiler uses local memory, so it has left out a barrier. num_warps=1 avoids that"
    elif site is finding.site:
        remedy = "Give each element one value, or use an atomic"
    else:
        remedy = "Put tl.debug_barrier() between the two"
    text = (
        f"warp {finding.warp} of {finding.describe()}, and its warp {warp} {other}, with no barrier between. {remedy}"
    )
    return launch.error("races", finding, text)
