"""What an operation sees: its operands, its warp, and the way to the next operation.

A type is named as `i1` to `i64`, `f16`, `bf16`, `f32` or `f64`. A register holds a value for each lane, side by side,
or a single one if it is uniform. Booleans are a mask with a bit for each lane.
"""

from __future__ import annotations

import itertools
from typing import Any

from llvmlite import ir

from xpu_core_cpu._executor import staging
from xpu_core_cpu._executor.binary import Form, bytes_of
from xpu_core_cpu._executor.staging import I1, I32, I64, Record, Value, load, store, vector
from xpu_core_cpu._executor.state import Launch, Machine, Pause, Warp

_FLOATS = {"f16": staging.F16, "bf16": staging.I16, "f32": staging.F32, "f64": staging.F64}


def element_of(kind: str) -> Any:
    """A bfloat16 is held as its bits."""
    return _FLOATS.get(kind) or ir.IntType(int(kind[1:]))


def _stored(kind: str) -> Any:
    return _FLOATS.get(kind) or ir.IntType(8 * bytes_of(kind))


class Register:
    def __init__(self, address: Value, operation: Operation, is_uniform: bool) -> None:
        self.address, self.is_uniform, self._operation = address, is_uniform, operation

    def read(self, kind: str, lanes: int = 0) -> Value:
        lanes = lanes or self._operation.lanes
        if kind == "i1":
            return self.mask().as_booleans(lanes)
        if self.is_uniform:
            return self.first(kind).repeated(lanes)
        return load(self.address, vector(_stored(kind), lanes)).to(element_of(kind))

    def write(self, value: Value) -> None:
        if value.element == I1:
            store(self.address, (value[0].to(I64, signed=True) if value.length == 1 else value.as_mask()).to(I32))
        else:
            store(self.address, value.to(_stored(staging.mangled(value.element))))

    def mask(self) -> Value:
        return load(self.address, I32).to(I64)

    def lane(self, kind: str, lane: Value | int) -> Value:
        address = self.address if self.is_uniform else self.address + lane * bytes_of(kind)
        return load(address, _stored(kind)).to(element_of(kind))

    def set_lane(self, lane: Value, value: Value) -> None:
        store(self.address + lane * (staging.bits_of(value.type) // 8), value)

    def first(self, kind: str) -> Value:
        """The value in the first active lane, for an operand that all lanes should agree on."""
        return self.lane(kind, 0 if self.is_uniform else staging.lowest_bit(self._operation.active))


class Operation:
    """In the code it is a row of 32-bit words: its place in the table, its immediates, its outputs and its inputs."""

    def __init__(self, form: Form, warp: Value, registers: Value, place: Value, table: Value, active: Value) -> None:
        self.lanes, self.is_watched = form.lanes, form.is_watched
        self.warp, self.place, self.active = Record(Warp, warp), place, active
        self._registers, self._table = registers, table
        self.all_lanes = (1 << form.lanes) - 1
        offsets = itertools.count(4, 4)

        def word() -> Value:
            return load(place + next(offsets), I32).to(I64, signed=True)

        self.immediates = [word() for _ in range(form.immediates)]
        self.outputs = [Register(registers + word(), self, False) for _ in range(form.outputs)]
        self.inputs = [Register(registers + word(), self, letter == "u") for letter in form.inputs]
        self.following = place + next(offsets)

    @property
    def machine(self) -> Record:
        return Record(Machine, self.warp.machine)

    @property
    def launch(self) -> Record:
        return Record(Launch, self.machine.launch)

    def lane_numbers(self) -> Value:
        return staging.constant(vector(I64, self.lanes), range(self.lanes))

    def go_to(self, place: Value, active: Value) -> None:
        function = load(self._table + load(place, I32).to(I64))
        arguments = self.warp.address, self._registers, place, self._table, active
        staging.give(staging.call_at(function, *arguments, as_jump=True))

    def pause(self, why: Pause, resume: Value | int) -> None:
        self.warp.set(resume=resume, active=self.active)
        staging.give(why)
