"""When two accesses to one element race.

Shadow memory keeps the last accesses of each element, so the answer does not depend on the order in which programs and
warps happen to run. These functions are staged: they become part of the monitor's machine code. A launch under this
check has one host thread.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from typing import NamedTuple

from xpu_core_cpu._executor.staging import I1 as BOOLEAN
from xpu_core_cpu._executor.staging import Record, Value, constant, either, when, where
from xpu_core_cpu._executor.state import Access, integers

_WARP_BITS = 9


class Stamp(ctypes.Structure):
    """Who accessed an element, where in the source, and when."""

    _fields_ = (
        ("program", ctypes.c_uint32),  # its number plus one, so that 0 stands for no access
        ("turn", ctypes.c_uint32),  # the barriers that its program had passed, and in the low bits its warp
        ("site", ctypes.c_uint16),
        ("releases", ctypes.c_uint16),  # the atomics that its program had done
    )


class Cell(ctypes.Structure):
    """An element's last accesses. `other_load` is by another warp or program than `load`."""

    _fields_ = tuple((name, Stamp) for name in ("store", "atomic", "load", "other_load"))


class Synchronisation(ctypes.Structure):
    """How many atomics a program has done, the site after the last, and whether it has used the result of one."""

    _fields_ = tuple(integers("releases release_site has_acquired"))


class Now(NamedTuple):
    """The fields of the current access's `Stamp`."""

    program: Value
    turn: Value
    site: Value
    releases: Value


def now(programs: Value, machine: Record, warp: Record, site: Value) -> Now:
    """`programs` is the address of a `Synchronisation` for each program."""
    turn = (machine.barriers << _WARP_BITS | warp.index) & 0xFFFF_FFFF
    return Now(machine.program + 1, turn, site, Record(Synchronisation, programs, machine.program).releases)


def warp_of(stamp: Record) -> Value:
    return stamp.turn & (1 << _WARP_BITS) - 1


def note_atomic(programs: Value, machine: Record, warp: Record, site: Value, access: Value) -> None:
    own = Record(Synchronisation, programs, machine.program)
    own.has_acquired |= where(access.equals(Access.ACQUIRE), 1, 0)
    own.set(releases=own.releases + where(warp.index.equals(0), 1, 0), release_site=site + 1)


def programs_race(earlier: Record, ours: Now, programs: Value) -> Value:
    """Between programs, only atomics give an order.

    An earlier access is ordered before ours if an atomic followed it in its own program, and our program has used the
    result of an atomic, as with a lock or a ticket.
    """
    is_foreign = earlier.program.differs(0) & earlier.program.differs(ours.program)
    theirs = Record(Synchronisation, programs, where(is_foreign, earlier.program, ours.program) - 1)
    # Warp 0 runs first, so its atomic can precede in time an access of another warp that it follows in the source.
    is_released = (theirs.releases & 0xFFFF).differs(earlier.releases) | (theirs.release_site > earlier.site)
    has_acquired = Record(Synchronisation, programs, ours.program - 1).has_acquired.differs(0)
    return is_foreign & ~(is_released & has_acquired)


def warps_race(earlier: Record, ours: Now) -> Value:
    """Between the warps of a program, only a barrier gives an order. The lanes of one warp run in step."""
    difference = earlier.turn ^ ours.turn
    return earlier.program.equals(ours.program) & difference.differs(0) & (difference < 1 << _WARP_BITS)


def conflicts(cell: Record, access: Value) -> Iterator[tuple[Access, Record]]:
    """Runs a loop's body for each earlier access that would race with this one if nothing ordered them."""
    is_load, is_atomic = access.equals(Access.LOAD), access >= Access.ATOMIC
    for theirs, name, matters in (
        (Access.STORE, "store", constant(BOOLEAN, 1)),
        (Access.ATOMIC, "atomic", ~is_atomic),
        (Access.LOAD, "load", ~is_load),
        (Access.LOAD, "other_load", ~is_load),
    ):
        earlier = _stamp(cell, name)
        with when(matters & earlier.program.differs(0)):
            yield theirs, earlier


def remember(cell: Record, access: Value, ours: Now, programs: Value, is_shared: Value) -> None:
    """`is_shared` is false for local memory, of which each program has its own."""
    with either(access.equals(Access.LOAD)) as (loading, writing):
        with loading:
            last, other = _stamp(cell, "load"), _stamp(cell, "other_load")
            is_new_reader = last.program.differs(ours.program) | last.turn.differs(ours.turn)
            # A load that any store of ours would race with is the more useful one to keep.
            with when(is_new_reader & ~(is_shared & programs_race(other, ours, programs))):
                other.set(**{name: getattr(last, name) for name in Now._fields})
            last.set(**ours._asdict())
        with writing:
            slot = where(access.equals(Access.STORE), cell.address_of("store"), cell.address_of("atomic"))
            Record(Stamp, slot).set(**ours._asdict())


def _stamp(cell: Record, name: str) -> Record:
    return Record(Stamp, cell.address_of(name))
