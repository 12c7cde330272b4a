"""The check `reference`: whether Triton's interpreter gives the device's results, apart from rounding.

How much rounding can explain depends on the kernel and its data. So where the two differ, the interpreter runs again
with random errors in each float operation, and the spread of those runs is the allowance.
"""

from __future__ import annotations

import itertools
import mmap
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy

from xpu_core import CheckError
from xpu_core_cpu._checks.fork import run_forked
from xpu_core_cpu._checks.interpreter import interpret
from xpu_core_cpu._checks.interpreter.freedoms import Freedoms
from xpu_core_cpu._checks.launch import Finding, Launch
from xpu_core_cpu._checks.operands import Array, Operand, Snapshot, distance, is_float, restore, rounding_unit
from xpu_core_cpu._executor.state import Access

_NOISY_RUNS = 8
#: An element may differ by this many of its own units of rounding, plus this many times the spread of its tensor.
_UNITS, _SPREADS = 2, 8
#: The checks that find the faults of a kernel's own that can change its result.
_OTHER_CAUSES = ("bounds", "races", "uninit", "block_io")


class _Interpreted(NamedTuple):
    results: Snapshot
    freedoms: Freedoms


def check(launch: Launch, before: Snapshot, after: Snapshot, passed: Collection[str]) -> str | None:
    """Raises `CheckError`, or returns why nothing can be told. The caller restores the results.

    `before` and `after` are the memory around the device's run, and `passed` the checks that found nothing in it.
    """
    if not any(operand.size_bytes for operand in after):
        return None
    exact = _interpreted(launch, before)
    if isinstance(exact, str):
        return f"Triton's interpreter cannot run it ({exact})"
    excess = _unexplained(launch, before, after, exact.results)
    if isinstance(excess, str):
        return f"it differs, and the interpreter could not tell how much rounding explains ({excess})"
    if not excess:
        return None
    watched = _interpreted(launch, before, watch=True)
    if isinstance(watched, str):
        verdict = f"The cause is not known, as the interpreter could not look for undefined operations ({watched})"
    elif racers := _racing_atomics(launch, watched.freedoms):
        return f"it differs, and its atomics let the order of {racers} decide its results"
    else:
        verdict = _verdict(launch, watched.freedoms, passed)
    restore(before)
    operand, values = next(iter(excess.items()))
    raise _error(launch, operand, values, exact.results[operand], after[operand], verdict)


def _unexplained(launch: Launch, before: Snapshot, after: Snapshot, exact: Snapshot) -> dict[Operand, Array] | str:
    """For each tensor that differs by more than rounding, by how much in each element. A text says what failed."""
    differing = (operand for operand, data in exact.items() if not numpy.array_equal(data, after[operand]))
    excess = {operand: _beyond_units(operand, exact[operand], after[operand]) for operand in differing}
    failures = []
    for seed in range(_NOISY_RUNS):
        if not any(values.any() for values in excess.values()):
            break
        noisy = _interpreted(launch, before, noise_seed=seed)
        if isinstance(noisy, str):
            failures.append(noisy)
            continue
        for operand, values in excess.items():
            spread = _beyond_units(operand, exact[operand], noisy.results[operand])
            if is_float(operand.dtype):
                spread = numpy.maximum(spread, spread.max(where=numpy.isfinite(spread), initial=0))
            values[values <= _SPREADS * spread] = 0
    if len(failures) == _NOISY_RUNS:
        return failures[0]
    return {operand: values for operand, values in excess.items() if values.any()}


def _beyond_units(operand: Operand, expected: Array, found: Array) -> Array:
    expected = operand.elements(expected)
    excess: Array = distance(expected, operand.elements(found)) - _UNITS * rounding_unit(expected)
    return excess.clip(min=0)


def _interpreted(launch: Launch, before: Snapshot, **options: Any) -> _Interpreted | str:
    """In a child process, since the interpreter rewrites `triton.language` for good and does not check its accesses."""
    restore(before)
    shared = {
        operand: numpy.frombuffer(mmap.mmap(-1, operand.size_bytes), numpy.uint8)
        for operand in launch.written
        if operand.size_bytes
    }

    def work() -> Freedoms:
        freedoms = interpret(launch.checked, launch.grid, launch.values, **options)
        for operand, data in shared.items():
            data[:] = operand.memory
        return freedoms

    outcome = run_forked(work, launch.checked.config.build_timeout_s)
    return outcome if isinstance(outcome, str) else _Interpreted(shared, outcome)


def _racing_atomics(launch: Launch, freedoms: Freedoms) -> str | None:
    """Who updates one address in no fixed order, if the order can show: in an atomic's result, or in an exchange."""
    if not launch.reached_by(Access.ACQUIRE) and not freedoms.has_exchange:
        return None
    return "programs" if freedoms.programs_contend else "elements" if freedoms.elements_contend else None


def _verdict(launch: Launch, freedoms: Freedoms, passed: Collection[str]) -> str:
    if freedoms.undefined:
        return f"The kernel {' and '.join(sorted(freedoms.undefined))}, so its result is not defined. Mend that first"
    if missing := [name for name in _OTHER_CAUSES if name not in passed]:
        return f"A fault of the kernel's own may be the cause: it has not passed the checks {', '.join(missing)}"
    for loaded, written in itertools.product(launch.reached_by(Access.LOAD), launch.reached_by(Access.STORE)):
        if numpy.may_share_memory(loaded.memory, written.memory):
            return (
                f"The other checks pass, but the kernel loads {loaded.name} where it also stores, and races does not "
                "see the lanes of one warp. Put tl.debug_barrier() around those stores. If the difference stays, "
                "please report it to xpu-core, with the kernel"
            )
    return (
        "The other checks pass, the kernel's hints are true, and it does nothing undefined. So the fault is in the "
        "compiler or in the CPU device: please report it to xpu-core, with the kernel"
    )


def _error(launch: Launch, operand: Operand, excess: Array, expected: Array, found: Array, verdict: str) -> CheckError:
    index = int((excess > 0).argmax())
    byte = index * operand.dtype.itemsize
    site = next(site for site in launch.sites if site.access != Access.LOAD and operand.number in site.regions)
    finding = launch.writer_of(operand, byte)
    what = f"{finding.describe()} as" if finding else f"no program writes {operand.name}[{operand.offset_of(byte)}]:"
    ours, theirs = (operand.elements(data)[index] for data in (found, expected))
    text = (
        f"{what} {ours}, where Triton's interpreter gives {theirs}. "
        f"{numpy.count_nonzero(excess)} elements differ by more than rounding explains. {verdict}"
    )
    return launch.error("reference", finding or Finding(0, site, operand, (0, 0, 0), operand.offset_of(byte)), text)
