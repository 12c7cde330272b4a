"""How the memory operations of a checked launch ask the monitor, which `_checks` supplies."""

from __future__ import annotations

import ctypes
import enum

from xpu_core_cpu._executor.operations.operands import Operation, Register
from xpu_core_cpu._executor.staging import (
    I64,
    Record,
    Value,
    Variable,
    call_at,
    integer,
    lowest_bit,
    repeat_while,
    set_bits,
    when,
    where,
)
from xpu_core_cpu._executor.state import Watch, integers

MAX_GAP_LEVELS = 4
#: A corrupted load XORs an element with the top bytes of one of these, and flips its lowest bit. The first makes a
#: float huge, which a kernel may clamp away. So every other element gets the second, which swaps 0 and about 1.
CORRUPTIONS = 0x5555_5555_5555_5555, 0x3F80_0000_0000_0000


class Answer(enum.IntEnum):
    """As bits."""

    REFUSED = 0
    ADMITTED = 1
    #: A load may happen, and must give wrong values.
    CORRUPTED = 2


class Gap(ctypes.Structure):
    """Of every `pitch` bytes of a strided view, the first `used` belong to it."""

    _fields_ = tuple(integers("pitch used"))


class Region(ctypes.Structure):
    """The memory that may be reached through one argument. Each access names a region as its origin."""

    _fields_ = (
        # Local memory starts where each machine has it.
        *integers("start size_bytes is_local"),
        # With a shadow or marks, the monitor sees every access. Otherwise only those that may lie outside.
        *integers("shadow cell_shift marks"),
        # Outermost first. They end with a pitch of 0.
        ("gaps", Gap * (MAX_GAP_LEVELS + 1)),
    )


def bytes_inside(region: Record, offset: Value) -> Value:
    """How many bytes from `offset` on belong to the region, up to its end or its next gap."""
    within, extent, level = Variable(offset), Variable(region.size_bytes), Variable(0)

    def gap() -> Record:
        return Record(Gap, region.address_of("gaps"), level.value)

    with repeat_while(lambda: gap().pitch.differs(0) & within.value.below(extent.value)):
        within.value, extent.value = within.value.unsigned_rem(gap().pitch), gap().used
        level.value += 1
    return where(within.value.below(extent.value), extent.value - within.value, 0)


def ask(
    op: Operation, origin: Value, address: Value, size: Value | int, access: Value | int, data: Value | int
) -> Value:
    """The `Answer` for one access. `data` is the address of what a store would write."""
    watch = Record(Watch, op.launch.watch)
    return call_at(watch.admit, op.warp.address, op.immediates[0], origin, address, size, access, data)


def lanes_to_ask_for(op: Operation, lanes: Value, origin: Register, address: Register, size: int) -> Value:
    if not origin.is_uniform:
        return lanes
    region = Record(Region, Record(Watch, op.launch.watch).regions, origin.first("i32").to(I64))
    offsets = address.read("i64") - (region.start + region.is_local * op.machine.local_memory)
    start, length = Variable(0), Variable(region.size_bytes)
    with when(Record(Gap, region.address_of("gaps")).pitch), when(lanes):  # of a view, the first lane's row
        start.value = offsets[lowest_bit(lanes)]
        length.value = bytes_inside(region, start.value)
    last = where((region.shadow | region.marks).equals(0), length.value - size, -1)
    return lanes & ~((offsets >= start.value) & (offsets - start.value <= last)).as_mask()


def admitted_lanes(
    op: Operation, lanes: Value, size: int, access: int, data: Value | None = None
) -> tuple[Value, Value]:
    """The lanes that may go ahead, and those of them that are corrupted. `data` has `size` bytes for each lane."""
    origin, address = op.inputs[:2]
    admitted, corrupted = Variable(lanes), Variable(0)
    for lane in set_bits(lanes_to_ask_for(op, lanes, origin, address, size)):
        own = 0 if data is None else data + lane * size
        answer = ask(op, origin.lane("i32", lane), address.lane("i64", lane), size, access, own)
        with when(answer.equals(Answer.REFUSED)):
            admitted.value ^= integer(1) << lane
        with when(answer & Answer.CORRUPTED):
            corrupted.value |= integer(1) << lane
    return admitted.value, corrupted.value
