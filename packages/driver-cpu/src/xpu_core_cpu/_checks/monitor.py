"""The monitor: the functions that the executor calls before each memory access of a checked launch.

They are staged, as `_executor.staging` explains, and so run as machine code.
"""

from __future__ import annotations

import ctypes
import enum
import functools
from dataclasses import dataclass
from typing import Any

from xpu_core_cpu._checks import races
from xpu_core_cpu._executor import jit, staging
from xpu_core_cpu._executor.operations.watching import Answer, Region, bytes_inside
from xpu_core_cpu._executor.staging import I8, Record, Value, Variable, count, give, load, when, where
from xpu_core_cpu._executor.state import Access, Finding, Launch, Machine, Warp, Watch, integers

EVERY_SITE, NO_SITE = -1, -2
#: The size of the table in which 2D block accesses are recognised as seen before.
SEEN_BLOCKS = 1024


class Event(enum.IntEnum):
    OUT_OF_BOUNDS = 1
    PROGRAM_RACE = 2
    WARP_RACE = 3
    #: A load races with another warp's write, which is harmless if the warp throws the value away.
    SUSPECTED_WARP_RACE = 4
    TOUCHED_MARK = 5


class Marks(enum.IntEnum):
    """What happens at the bytes that a region has marked."""

    REPORT_READS = 0
    REPORT_WRITES = 1
    CLEARED_BY_WRITES = 2


class Settings(ctypes.Structure):
    _fields_ = (
        *integers("marks"),
        # For the race check, or 0: a `Synchronisation` for each program, and a `Finding` for each site.
        *integers("programs suspects"),
        # The site whose loads give wrong values where they follow another warp's write with no barrier between.
        *integers("corrupted_site"),
        # A table of hashes, and the function that gets the arguments of `note_block` for each new one.
        *integers("seen_blocks on_block"),
    )


@dataclass(frozen=True)
class _Touch:
    """An access by one lane, or to one row of a 2D block."""

    warp: Record
    machine: Record
    settings: Record
    site: Value
    origin: Value
    region: Record
    address: Value
    #: From the region's start, in bytes.
    offset: Value
    size: Value
    access: Value
    #: The address of what a store would write.
    data: Value

    def describe(self, finding: Record, event: Event, offset: Value, other: Record | None) -> None:
        finding.set(event=event, site=self.site, region=self.origin, offset=offset)
        finding.set(program=self.machine.program, warp=self.warp.index)
        if other is not None:
            finding.set(other_site=other.site, other_program=other.program - 1, other_warp=races.warp_of(other))

    def report(self, event: Event, offset: Value, other: Record | None = None) -> None:
        """A program keeps its first finding, with the lowest offset that has it."""
        kept = Record(Finding, self.machine.address_of("finding"))
        is_same = kept.event.equals(event) & kept.site.equals(self.site) & kept.region.equals(self.origin)
        with when(kept.event.equals(0) | is_same & offset.below(kept.offset)):
            self.describe(kept, event, offset, other)


def _admit(
    warp_address: Value, site: Value, origin: Value, address: Value, size: Value, access: Value, data: Value
) -> None:
    """Returns an `Answer`."""
    warp = Record(Warp, warp_address)
    machine = Record(Machine, warp.machine)
    watch = Record(Watch, Record(Launch, machine.launch).watch)
    region, settings = Record(Region, watch.regions, origin), Record(Settings, watch.settings)
    offset = address - region.start - region.is_local * machine.local_memory
    touch = _Touch(warp, machine, settings, site, origin, region, address, offset, size, access, data)

    with when((access >= Access.ATOMIC) & settings.programs.differs(0)):
        races.note_atomic(settings.programs, machine, warp, site, access)
    inside = bytes_inside(region, offset)
    with when(inside < size):
        touch.report(Event.OUT_OF_BOUNDS, offset + inside)
        give(Answer.REFUSED)
    with when(region.marks):
        _check_marks(touch)
    answer = Variable(Answer.ADMITTED)
    with when(region.shadow):
        for at in count(0, size, staging.integer(1) << region.cell_shift):
            _check_races(touch, at, answer)
    give(answer.value)


def _check_marks(touch: _Touch) -> None:
    meaning, marks = touch.settings.marks, touch.region.marks
    with when(touch.access.differs(where(meaning.equals(Marks.REPORT_READS), Access.STORE, Access.LOAD))):
        for offset in count(touch.offset, touch.offset + touch.size):
            with when(meaning.equals(Marks.CLEARED_BY_WRITES)):
                staging.store(marks + offset, staging.constant(I8, 0))
            with when(load(marks + offset, I8)):
                touch.report(Event.TOUCHED_MARK, offset)


def _check_races(touch: _Touch, at: Value, answer: Variable) -> None:
    """For the element that is `at` bytes into the access.

    Where a tensor has fewer elements than the program has threads, several warps hold copies of it. They may all store
    the same value, which is no race. And they all load it, though perhaps only one uses what it got.
    """
    region, settings, offset = touch.region, touch.settings, touch.offset + at
    cell, is_shared = Record(races.Cell, region.shadow, offset >> region.cell_shift), region.is_local.equals(0)
    ours = races.now(settings.programs, touch.machine, touch.warp, touch.site)
    for theirs, earlier in races.conflicts(cell, touch.access):
        with when(is_shared & races.programs_race(earlier, ours, settings.programs)):
            touch.report(Event.PROGRAM_RACE, offset, earlier)
        with when(races.warps_race(earlier, ours)):
            if theirs == Access.LOAD:
                _suspect(touch, earlier.site, offset, earlier)
                continue
            with staging.either(touch.access.equals(Access.LOAD)) as (loading, writing):
                with loading:
                    _suspect(touch, touch.site, offset, earlier)
                    with when(settings.corrupted_site.equals(EVERY_SITE) | settings.corrupted_site.equals(touch.site)):
                        answer.value |= Answer.CORRUPTED
                with writing, when(_changes_anything(touch, at) if theirs == Access.STORE else staging.integer(1)):
                    touch.report(Event.WARP_RACE, offset, earlier)
    races.remember(cell, touch.access, ours, settings.programs, is_shared)


def _suspect(touch: _Touch, load_site: Value, offset: Value, other: Record) -> None:
    suspect = Record(Finding, touch.settings.suspects, load_site)
    with when(suspect.event.equals(0)):
        touch.describe(suspect, Event.SUSPECTED_WARP_RACE, offset, other)


def _changes_anything(touch: _Touch, at: Value) -> Value:
    """An atomic always may."""
    changes = Variable(touch.access.differs(Access.STORE))
    with when(~changes.value):
        for byte in count(at, at + (staging.integer(1) << touch.region.cell_shift)):
            changes.value |= load(touch.data + byte, I8).differs(load(touch.address + byte, I8))
    return changes.value


def _note_block(
    warp: Value,
    site: Value,
    origin: Value,
    base: Value,
    width: Value,
    height: Value,
    pitch: Value,
    x: Value,
    whole: Value,
) -> None:
    """Passes a 2D block access on to Python, unless the hardware's rules could not tell it from one before."""
    machine = Record(Machine, Record(Warp, warp).machine)
    settings = Record(Settings, Record(Watch, Record(Launch, machine.launch).watch).settings)
    digest = site + 1
    for part in (base & 63, width, height, pitch, x & 3, whole):
        digest = (digest ^ digest >> 29) * 0x5851_F42D_4C95_7F2D + part
    slot = settings.seen_blocks + (digest ^ digest >> 32).unsigned_rem(SEEN_BLOCKS) * 8
    with when(settings.on_block), when(load(slot).differs(digest)):
        staging.store(slot, digest)
        staging.call_at(settings.on_block, machine.program, site, origin, base, width, height, pitch, x, whole)
    give(0)


@functools.cache
def monitor_functions() -> tuple[int, ...]:
    """The addresses for a `Watch`."""

    def stage(body: Any, module: Any, name: str) -> None:
        with staging.function(module, name, body.__code__.co_argcount) as parameters:
            body(*parameters)

    return tuple(
        jit.address_of(body.__name__, jit.object_code(body.__name__, functools.partial(stage, body)))
        for body in (_admit, _note_block)
    )
