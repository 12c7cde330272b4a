"""The launcher of a checked build."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

from xpu_core import CheckedKernel, CheckError, Launcher, LimitError, Param
from xpu_core._triton.ir.instrument import Site
from xpu_core._triton.ir.monitor import Event
from xpu_core_cpu._checks import reference, uninit
from xpu_core_cpu._checks.launch import Finding, Instrumented, Launch, verb
from xpu_core_cpu._checks.operands import operand_of, restore

_MAX_PROGRAMS = 2**32 - 1
#: The checks that run a kernel again.
_RERUNS = frozenset({"uninit", "reference"})


class CheckedLauncher:
    def __init__(self, launcher: Launcher, checked: CheckedKernel) -> None:
        facts = checked.metadata["checks"]
        sites = [Site(*site) for site in facts["sites"]]
        self._build = Instrumented(checked.kernel, launcher, sites, [tuple(load) for load in facts["bare_loads"]])
        self._checked, self._checks = checked, checked.checks
        self._params: Sequence[Param] = [param for param in checked.program.params if not param.hidden][:-1]
        self._pointers = [(number, param.name) for number, param in enumerate(self._params) if param.type == "ptr"]
        self._reached = {number for site in sites for number in site.arguments}
        self._follows_all = len(self._params) not in self._reached

    def __call__(self, grid_x: int, grid_y: int, grid_z: int, stream: int, /, *values: Any) -> None:
        try:
            grid = operator.index(grid_x), operator.index(grid_y), operator.index(grid_z)
        except TypeError:
            grid = (0, 0, 0)
        if min(grid) <= 0 or len(values) != len(self._params):  # it does nothing, or says what is wrong
            return self._build.launcher(grid_x, grid_y, grid_z, stream, *values, None)
        if math.prod(grid) > _MAX_PROGRAMS:
            raise LimitError(f"A checked launch may have {_MAX_PROGRAMS} programs, not {grid}. Use a smaller grid")
        checks, operands, sees_all = self._checks, [], self._follows_all
        for number, name in self._pointers:
            if operand := operand_of(number, name, values[number], whole_storage="bounds" not in checks):
                operands.append(operand)
            elif number in self._reached:
                sees_all = False
        launch = Launch(self._build, grid, values, operands)
        if not sees_all:
            self._note("has addresses that are not those of a tensor. Accesses through them are not checked")
        passed_over = self._run_and_compare(launch, sees_all) if _RERUNS.intersection(checks) else self._run(launch)
        if sees_all or any(operand.number in self._reached for operand in operands):
            self._checked.checked([check for check in checks if check not in passed_over])
        return None

    def _run(self, launch: Launch) -> frozenset[str]:
        """Returns the checks that have not seen the launch."""
        if finding := launch.run(races="races" in self._checks):
            raise _race(launch, finding) if finding.event == Event.RACE else _out_of_bounds(launch, finding)
        return _RERUNS

    def _run_and_compare(self, launch: Launch, sees_all: bool) -> frozenset[str]:
        """Returns the checks that could tell nothing."""
        before = launch.results()
        suspects = uninit.suspects_of(launch) if "uninit" in self._checks else []
        self._run(launch)
        if not sees_all:  # a second run could not be undone
            self._note("is not run again for `uninit` or `reference`, as what it writes is not known")
            return _RERUNS
        after, passed_over = launch.results(), set()
        try:
            if suspects and (problem := uninit.check(launch, suspects, before, after)):
                self._note(f"was not checked for `uninit`, as {problem}")
                passed_over.add("uninit")
            timeout_s = self._checked.config.build_timeout_s
            if "reference" in self._checks and (
                problem := reference.check(launch, self._checked, before, after, timeout_s)
            ):
                self._note(f"was not checked against `reference`, as {problem}")
                passed_over.add("reference")
        finally:
            restore(after)
        return frozenset(passed_over)

    def _note(self, text: str) -> None:
        kernel = self._checked.kernel
        self._checked.note(f"Kernel {kernel.name} ({kernel.location}) {text}.")


def _out_of_bounds(launch: Launch, finding: Finding) -> CheckError:
    remedy = "Mask the access, or mend its offset"
    if finding.offset < -(2**30) or finding.offset >= 2**31:
        remedy = "If the offset has wrapped at 2**31, compute it in tl.int64"
    where = f"outside the tensor of {finding.operand.describe()}"
    return launch.error("bounds", finding, f"{finding.describe()}, {where}. The access was stopped. {remedy}")


def _race(launch: Launch, finding: Finding) -> CheckError:
    assert finding.rival is not None
    program, site = finding.rival
    other = f"program {program} {verb(site)} it at {launch.build.location(site.file, site.line)}"
    remedy = "Give each program its own elements, use atomics, or split the kernel in two"
    return launch.error("races", finding, f"{finding.describe()}, and {other}, in no fixed order. {remedy}")
