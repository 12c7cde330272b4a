"""Whether a result depends on values that are not defined: run the kernel again with others in their place."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy

from xpu_core import CheckError, DeviceAssertError, MissingComponentError
from xpu_core._triton.ir.monitor import JUNK, Access, Event
from xpu_core_cpu._checks.launch import Finding, Launch
from xpu_core_cpu._checks.operands import Array, Operand, Snapshot, distance, is_float, restore, rounding_unit


class _Poison(NamedTuple):
    """A byte to repeat in masked-off lanes, which otherwise hold 0, and one for memory, which otherwise holds NaNs."""

    lanes: int
    memory: int


#: A NaN or a 0, then a large number of each sign, in every type. A maximum or a sum can absorb any one of them.
_POISONS = (_Poison(0xFF, 0x00), _Poison(0x7B, 0x7B), _Poison(0xF7, 0xF7))
_NO_LOAD = 2**31
_REPEATS = 3
#: Among this many random integers, one that equals the junk by chance is too likely.
_MANY_WORDS = 4096


class _Junk(NamedTuple):
    operand: Operand
    #: Which of its words nothing has written.
    words: Array


#: Unwritten memory, or the number of a load that has no `other`.
Suspect = _Junk | int
#: The operand and the byte at which two runs differ, or what stopped the second.
_Change = tuple[Operand, int] | Finding | DeviceAssertError


@contextlib.contextmanager
def junk_in_new_tensors() -> Iterator[None]:
    """PyTorch's allocator has a switch for this, which Python cannot reach otherwise."""
    import torch

    try:
        library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libc10.so"))
        switch = ctypes.c_bool.in_dll(library, "FLAGS_caffe2_cpu_allocator_do_junk_fill")
    except (OSError, ValueError) as error:
        raise MissingComponentError(f"This PyTorch cannot mark new memory ({error}). Leave out uninit") from None
    was, switch.value = switch.value, True
    try:
        yield
    finally:
        switch.value = was


def suspects_of(launch: Launch) -> list[Suspect]:
    """Before the kernel runs."""
    suspects: list[Suspect] = []
    for operand in launch.reached_by(Access.LOAD, Access.ATOMIC, Access.ACQUIRE):
        words = _words(operand) == JUNK
        if len(words) > _MANY_WORDS and operand.dtype.name not in ("float32", "float16", "bfloat16"):
            words &= numpy.roll(words, 1) | numpy.roll(words, -1)
        if words.any():
            suspects.append(_Junk(operand, words))
    return [*suspects, *range(len(launch.build.bare_loads))]


def check(launch: Launch, suspects: Sequence[Suspect], before: Snapshot, after: Snapshot) -> str | None:
    """Raises `CheckError`, or returns why nothing can be told. The caller restores the results."""
    for poison in _POISONS:
        if change := _rerun(launch, suspects, poison, before, after):
            if any(_rerun(launch, [], poison, before, after) for _ in range(_REPEATS)):
                return "its results change from run to run"
            alone = ((suspect, _rerun(launch, [suspect], poison, before, after)) for suspect in suspects)
            suspect, change = next(((suspect, its) for suspect, its in alone if its), (suspects[0], change))
            raise _error(launch, suspect, change, before)
    return None


def _words(operand: Operand) -> Array:
    aligned = operand.memory[-operand.start % 4 :]
    return aligned[: len(aligned) // 4 * 4].view(numpy.uint32)


def _rerun(
    launch: Launch, suspects: Sequence[Suspect], poison: _Poison, before: Snapshot, after: Snapshot
) -> _Change | None:
    junk, loads = [s for s in suspects if isinstance(s, _Junk)], [s for s in suspects if isinstance(s, int)]
    restore(before)
    for operand, words in junk:
        _words(operand)[words] = poison.memory * 0x0101_0101
    try:
        given = launch.results()
        which = -1 if len(loads) > 1 else loads[0] if loads else _NO_LOAD
        try:
            if finding := launch.run(poison=poison.lanes * 0x0101_0101_0101_0101, poisoned_load=which):
                return finding
        except DeviceAssertError as error:
            return error
        results = launch.results()
    finally:
        for operand, words in junk:
            _words(operand)[words] = JUNK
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


def _error(launch: Launch, suspect: Suspect, change: _Change, before: Snapshot) -> CheckError:
    writer = None
    if isinstance(change, Finding):
        effect = f"With other values there, {change.describe()}, out of bounds"
    elif isinstance(change, DeviceAssertError):
        effect = f"With other values there, {change}"
    else:
        restore(before)
        writer = launch.writer_of(*change)
        effect = f"{change[0].name}[{change[0].offset_of(change[1])}] depends on it"
        if writer:
            effect += f", as written by program {writer.program} at {launch.build.location(*writer.site[:2])}"
    if isinstance(suspect, _Junk):
        restore(before)
        read = launch.run(junk_in=suspect.operand)
        if not read or read.event != Event.READ_JUNK:  # another argument shares its memory
            site = next(site for site in launch.build.sites if suspect.operand.number in site.arguments)
            read = Finding(
                0, site, suspect.operand, (0, 0, 0), suspect.operand.offset_of(4 * int(suspect.words.argmax()))
            )
        remedy = "Write it first, or make the tensor with torch.zeros"
        return launch.error("uninit", read, f"{read.describe()}, which nothing has written. {effect}. {remedy}")
    file, line, column = launch.build.bare_loads[suspect]
    site = min(launch.build.sites, key=lambda site: (site.line != line, site.column != column, site.access))
    operand = next((operand for operand in launch.operands if operand.number in site.arguments), launch.operands[0])
    seen = change if isinstance(change, Finding) else writer
    site = site if site.line == line else site._replace(file=file, line=line)
    finding = Finding(0, site, operand, seen.program if seen else (0, 0, 0), seen.offset if seen else 0)
    text = f"a masked-off lane of the load from {operand.name} has no defined value. {effect}. Give the load `other=`"
    return launch.error("uninit", finding, text)
