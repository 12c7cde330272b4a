"""Whether a result depends on values that are not defined: run the kernel again with others in their place."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy

from xpu_core import CheckedKernel, CheckError, Device, DeviceAssertError
from xpu_core_cpu._checks.launch import Finding, Launch
from xpu_core_cpu._checks.monitor import Event
from xpu_core_cpu._checks.operands import Array, Operand, Snapshot, distance, is_float, restore, rounding_unit
from xpu_core_cpu._checks.unwritten import ledger_of, unwritten_bytes
from xpu_core_cpu._executor.state import Access
from xpu_core_cpu._launcher import CpuLauncher


class _Poison(NamedTuple):
    """A byte to repeat in masked-off lanes, which otherwise hold 0, and one for memory, which otherwise holds NaNs."""

    lanes: int
    memory: int


#: A NaN or a 0, then a large number of each sign, in every type. A maximum or a sum can absorb any one of them.
_POISONS = (_Poison(0xFF, 0x00), _Poison(0x7B, 0x7B), _Poison(0xF7, 0xF7))
_EVERY_LOAD, _NO_LOAD = -1, 2**31
_REPEATS = 3


class Unwritten(NamedTuple):
    operand: Operand
    #: For each of its bytes, whether nothing has written it.
    flags: Array


class MaskedLanes(NamedTuple):
    """A build whose masked-off lanes can be filled, and the location and column of each load that has no `other`."""

    launcher: CpuLauncher
    loads: Sequence[tuple[str, int]]


#: Unwritten memory, or the number of a load that has no `other`.
_Suspect = Unwritten | int
#: The operand and the byte at which two runs differ, or what stopped the second.
_Change = tuple[Operand, int] | Finding | DeviceAssertError


def masked_lanes_of(kernel: CheckedKernel, device: Device) -> MaskedLanes | None:
    found = kernel.with_filled_lanes()
    return MaskedLanes(CpuLauncher(found[0], device, kernel.target.block_io_alignment), found[1]) if found else None


def unwritten_memory(launch: Launch) -> list[Unwritten]:
    """Before the kernel runs."""
    read = launch.reached_by(Access.LOAD, Access.ATOMIC, Access.ACQUIRE)
    return [Unwritten(operand, flags) for operand in read if (flags := unwritten_bytes(operand)) is not None]


def marks_to_clear(launch: Launch) -> dict[Operand, Array]:
    """Lets the monitor enter the kernel's writes in the ledger."""
    return {operand: flags for operand in launch.written if (flags := ledger_of(operand)) is not None}


def check(
    launch: Launch, unwritten: Sequence[Unwritten], lanes: MaskedLanes | None, before: Snapshot, after: Snapshot
) -> str | None:
    """Raises `CheckError`, or returns why nothing can be told. The caller restores the results."""
    suspects: list[_Suspect] = [*unwritten, *range(len(lanes.loads) if lanes else 0)]
    if not suspects:
        return None
    if lanes:  # another build may round differently
        restore(before)
        launch.of_build(lanes.launcher, 0, _NO_LOAD).run()
        after = launch.results()

    def rerun(chosen: Sequence[_Suspect], poison: _Poison) -> _Change | None:
        loads = [each for each in chosen if isinstance(each, int)]
        which = _EVERY_LOAD if len(loads) > 1 else loads[0] if loads else _NO_LOAD
        fill = int.from_bytes(bytes([poison.lanes] * 8), "little", signed=True)
        memory = [each for each in chosen if isinstance(each, Unwritten)]
        return _rerun(launch.of_build(lanes.launcher, fill, which) if lanes else launch, memory, poison, before, after)

    for poison in _POISONS:
        if change := rerun(suspects, poison):
            if any(rerun([], poison) for _ in range(_REPEATS)):
                return "its results change from run to run"
            alone = ((suspect, rerun([suspect], poison)) for suspect in suspects)
            suspect, change = next(((suspect, its) for suspect, its in alone if its), (suspects[0], change))
            effect, seen = _effect(launch, change, before)
            if isinstance(suspect, Unwritten):
                raise _memory_error(launch, suspect, effect, before)
            assert lanes is not None
            raise _lane_error(launch, *lanes.loads[suspect], effect, seen)
    return None


def _rerun(
    launch: Launch, memory: Sequence[Unwritten], poison: _Poison, before: Snapshot, after: Snapshot
) -> _Change | None:
    restore(before)
    originals = [operand.memory[flags] for operand, flags in memory]
    for operand, flags in memory:
        operand.memory[flags] = poison.memory
    try:
        given = launch.results()
        try:
            if finding := launch.run():
                return finding
        except DeviceAssertError as error:
            return error
        results = launch.results()
    finally:
        for (operand, flags), original in zip(memory, originals, strict=True):
            operand.memory[flags] = original
    summed = launch.reached_by(Access.ATOMIC, Access.ACQUIRE)
    for operand, data in results.items():
        if not numpy.array_equal(data, after[operand]):
            start, first, restart, second = (
                operand.elements(each[operand]) for each in (before, after, given, results)
            )
            changed = distance(first, second) > (_slack(first) if operand in summed else 0)
            changed &= (distance(start, first) > 0) | (distance(restart, second) > 0)
            if changed.any():
                return operand, int(changed.argmax()) * operand.dtype.itemsize
    return None


def _slack(sums: Array) -> float:
    """Atomics add in any order. A poison changes a sum by far more than that does."""
    return 64 * float(rounding_unit(sums).max()) if is_float(sums.dtype) else 0


def _effect(launch: Launch, change: _Change, before: Snapshot) -> tuple[str, Finding | None]:
    """What other values do, in words, and the access at which that shows."""
    if isinstance(change, Finding):
        return f"With other values there, {change.describe()}, out of bounds", change
    if isinstance(change, DeviceAssertError):
        return f"With other values there, {change}", None
    restore(before)
    effect = f"{change[0].name}[{change[0].offset_of(change[1])}] depends on it"
    if writer := launch.writer_of(*change):
        effect += f", as written by program {writer.program} at {launch.location(writer.site)}"
    return effect, writer


def _memory_error(launch: Launch, suspect: Unwritten, effect: str, before: Snapshot) -> CheckError:
    operand, flags = suspect
    restore(before)
    read = launch.run(marked={operand: flags})
    if not read or read.event != Event.TOUCHED_MARK:  # another argument shares its memory
        site = next(site for site in launch.sites if operand.number in site.regions)
        read = Finding(0, site, operand, (0, 0, 0), operand.offset_of(int(flags.argmax())))
    remedy = "Write it first, or make the tensor with torch.zeros"
    return launch.error("uninit", read, f"{read.describe()}, which nothing has written. {effect}. {remedy}")


def _lane_error(launch: Launch, location: str, column: int, effect: str, seen: Finding | None) -> CheckError:
    site = min(launch.sites, key=lambda site: (launch.location(site) != location, site.column != column, site.access))
    operand = next((operand for operand in launch.operands if operand.number in site.regions), launch.operands[0])
    finding = Finding(0, site, operand, seen.program if seen else (0, 0, 0), seen.offset if seen else 0)
    text = f"a masked-off lane of the load from {operand.name} has no defined value. {effect}. Give the load `other=`"
    return launch.error("uninit", finding, text, location)
