"""Whether Triton's interpreter gives the device's results, apart from rounding.

How much rounding can explain depends on the kernel and its data. So where the two differ, the interpreter runs again
with random errors in each float operation, and the spread of those runs is the measure.
"""

from __future__ import annotations

import mmap

import numpy

from xpu_core import CheckedKernel, CheckError
from xpu_core_cpu._checks.fork import run_forked
from xpu_core_cpu._checks.interpreter import interpret
from xpu_core_cpu._checks.launch import Finding, Launch
from xpu_core_cpu._checks.operands import Array, Operand, Snapshot, distance, is_float, restore, rounding_unit
from xpu_core_cpu._executor.state import Access

_NOISY_RUNS = 8
#: The allowance for an element, in its own units of rounding and in spreads of its tensor.
_UNITS, _SPREADS = 2, 8


def check(launch: Launch, source: CheckedKernel, before: Snapshot, after: Snapshot, timeout_s: float) -> str | None:
    """Raises `CheckError`, or returns why nothing can be told. The caller restores the results."""
    if not any(operand.size_bytes for operand in after):
        return None
    restore(before)
    exact = _interpreted(launch, source, None, timeout_s)
    if isinstance(exact, str):
        return f"Triton's interpreter cannot run it ({exact})"
    excess = {
        operand: _beyond_units(operand, data, after[operand])
        for operand, data in exact.items()
        if not numpy.array_equal(data, after[operand])
    }
    failures = []
    for seed in range(_NOISY_RUNS):
        excess = {operand: values for operand, values in excess.items() if values.any()}
        if not excess:
            return None
        restore(before)
        noisy = _interpreted(launch, source, seed, timeout_s)
        if isinstance(noisy, str):
            failures.append(noisy)
            continue
        for operand, values in excess.items():
            spread = _beyond_units(operand, exact[operand], noisy[operand])
            if is_float(operand.dtype):
                spread = numpy.maximum(spread, spread.max(where=numpy.isfinite(spread), initial=0))
            values[values <= _SPREADS * spread] = 0
    for operand, values in excess.items():
        if values.any():
            if len(failures) == _NOISY_RUNS:
                return f"it differs, and the interpreter could not tell how much rounding explains ({failures[0]})"
            if launch.reached_by(Access.ACQUIRE):
                return "it differs, and its atomics let the order of programs decide its results"
            restore(before)
            raise _error(launch, operand, values, exact[operand], after[operand])
    return None


def _beyond_units(operand: Operand, expected: Array, found: Array) -> Array:
    expected = operand.elements(expected)
    excess: Array = distance(expected, operand.elements(found)) - _UNITS * rounding_unit(expected)
    return excess.clip(min=0)


def _interpreted(launch: Launch, source: CheckedKernel, seed: int | None, timeout_s: float) -> Snapshot | str:
    """In a child, since the interpreter rewrites `triton.language` for good, and does not check its accesses."""
    shared = {
        operand: numpy.frombuffer(mmap.mmap(-1, operand.size_bytes), numpy.uint8)
        for operand in launch.written
        if operand.size_bytes
    }

    def work() -> None:
        interpret(source, launch.grid, launch.values, noise_seed=seed)
        for operand, data in shared.items():
            data[:] = operand.memory

    return run_forked(work, timeout_s) or shared


def _error(launch: Launch, operand: Operand, excess: Array, expected: Array, found: Array) -> CheckError:
    index = int((excess > 0).argmax())
    byte = index * operand.dtype.itemsize
    site = next(site for site in launch.sites if site.access != Access.LOAD and operand.number in site.regions)
    finding = launch.writer_of(operand, byte)
    what = f"{finding.describe()} as" if finding else f"no program writes {operand.name}[{operand.offset_of(byte)}]:"
    ours, theirs = (operand.elements(data)[index] for data in (found, expected))
    text = (
        f"{what} {ours}, where Triton's interpreter gives {theirs}. "
        f"{numpy.count_nonzero(excess)} elements differ by more than rounding explains. If two of the kernel's "
        "accesses touch one address, put tl.debug_barrier() between them. If not, and the other checks pass, and the "
        "kernel's hints and divisions are valid, the fault is a compiler's: report it to Intel's Triton"
    )
    return launch.error("reference", finding or Finding(0, site, operand, (0, 0, 0), operand.offset_of(byte)), text)
