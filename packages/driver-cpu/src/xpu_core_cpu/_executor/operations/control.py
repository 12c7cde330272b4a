"""Branches, barriers, ids and the ways out of a kernel.

Blocks are laid out so that every branch leads down, apart from one `repeat` at the end of each loop. When lanes
disagree, those that are furthest up run first. So they meet the others again where their paths join.
"""

from __future__ import annotations

import ctypes

from xpu_core_cpu._executor.operations.arithmetic import widened
from xpu_core_cpu._executor.operations.operands import Operation
from xpu_core_cpu._executor.staging import (
    F64,
    I32,
    I64,
    Record,
    Value,
    Variable,
    call,
    count,
    either,
    integer,
    repeat_while,
    set_bits,
    when,
    where,
)
from xpu_core_cpu._executor.state import Pause, Waiting

_ENTRY = ctypes.sizeof(Waiting)


def _leave_waiting(op: Operation, place: Value, lanes: Value) -> None:
    at = Variable(op.warp.nearest)
    with repeat_while(lambda: Record(Waiting, at.value).place < place):
        at.value -= _ENTRY
    found = Record(Waiting, at.value)
    with either(found.place.equals(place)) as (joining, alone):
        with joining:
            found.lanes |= lanes
        with alone:
            top = op.warp.nearest
            for down in count(0, top - found.address, _ENTRY):
                moved = Record(Waiting, top - down)
                Record(Waiting, moved.address, 1).set(place=moved.place, lanes=moved.lanes)
            Record(Waiting, found.address, 1).set(place=place, lanes=lanes)
            op.warp.nearest = top + _ENTRY


def _send(op: Operation, place: Value, lanes: Value) -> None:
    """Send lanes to a place, and go on with the lanes that are then furthest up."""
    with when(place < Record(Waiting, op.warp.nearest).place):
        op.go_to(place, lanes)
    _leave_waiting(op, place, lanes)
    nearest = Record(Waiting, op.warp.nearest)
    op.warp.nearest = nearest.address - _ENTRY
    op.go_to(nearest.place, nearest.lanes)


def jump(op: Operation) -> None:
    _send(op, op.place + op.immediates[0], op.active)


def branch(op: Operation) -> None:
    if_true, if_false = (op.place + distance for distance in op.immediates)
    taken = op.inputs[0].mask() & op.active
    with when(taken.equals(op.active)):
        _send(op, if_true, taken)
    with when(taken):
        _leave_waiting(op, if_true, taken)
    _send(op, if_false, op.active ^ taken)


def repeat(op: Operation) -> None:
    (distance,) = op.immediates
    machine = op.machine
    machine.fuel += distance >> 4  # the distance is negative, and an operation has about 16 bytes
    with when(machine.fuel < 0):
        op.pause(Pause.OUT_OF_FUEL, op.place + distance)
    op.go_to(op.place + distance, op.active)


def move(op: Operation, kind: str) -> None:
    """For a phi. Unlike arithmetic, it leaves the inactive lanes of its output alone."""
    (target,), value = op.outputs, op.inputs[0].read(kind)
    with when(op.active.equals(op.all_lanes)):
        target.write(value)
        op.go_to(op.following, op.active)
    target.write(where(op.active.as_booleans(op.lanes), value, target.read(kind)))


def barrier(op: Operation) -> None:
    op.pause(Pause.AT_BARRIER, op.following)


def end(op: Operation) -> None:
    op.pause(Pause.AT_END, 0)


def assert_fail(op: Operation) -> None:
    message, file, line = op.inputs
    op.machine.set(assert_message=message.first("i64"), assert_file=file.first("i64"), assert_line=line.first("i32"))
    op.pause(Pause.FAILED, 0)


def print_(op: Operation, *kinds: str) -> None:
    """The inputs are the format and the values, which are promoted as C does."""
    values = [widened(register.read(kind), kind) for register, kind in zip(op.inputs, kinds, strict=True)]
    for lane in set_bits(op.active):
        call("printf", I32, *(value[lane].to(F64 if value.is_float else I64) for value in values), variadic=True)
    call("fflush", I32, integer(0))


def field(op: Operation, record: str, name: str) -> None:
    """A field of the launch, the machine or the warp, as a uniform value."""
    op.outputs[0].write(getattr(getattr(op, record), name))


def lane_id(op: Operation) -> None:
    op.outputs[0].write(op.lane_numbers())


def private_address(op: Operation) -> None:
    """Of each lane's copy of a variable."""
    offset, size = op.immediates
    op.outputs[0].write(op.lane_numbers() * size + (op.warp.registers + op.launch.private_offset + offset))


OPERATIONS = (jump, branch, repeat, move, barrier, end, assert_fail, print_, field, lane_id, private_address)
