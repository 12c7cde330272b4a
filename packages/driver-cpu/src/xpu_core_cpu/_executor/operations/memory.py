"""Loads, stores and atomics. The first immediate is the site, and the first inputs are the origin and address."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence

from xpu_core_cpu._executor import staging
from xpu_core_cpu._executor.binary import bytes_of
from xpu_core_cpu._executor.operations import watching
from xpu_core_cpu._executor.operations.arithmetic import FUNCTIONS, narrowed, widened
from xpu_core_cpu._executor.operations.operands import Operation, Register, element_of
from xpu_core_cpu._executor.staging import I1, Value, Variable, constant, set_bits, vector, when, where
from xpu_core_cpu._executor.state import Access

#: A whole warp's data is transposed in vectors of this size, which the CPU interleaves in one instruction.
_PIECE_BYTES = 16


@contextlib.contextmanager
def _when_one_run(op: Operation, size: int) -> Iterator[None]:
    """When each lane has the `size` bytes that follow those of the lane before."""
    address = op.inputs[1]
    first = address.lane("i64", 0)
    ends_fit = address.lane("i64", op.lanes - 1).equals(first + (op.lanes - 1) * size)  # a quick test first
    with (
        when(ends_fit),
        when(address.read("i64").equals(op.lane_numbers() * size + first).as_mask().equals(op.all_lanes)),
    ):
        yield


def _transposed(vectors: list[Value], rows: int) -> list[Value]:
    """The vectors hold a matrix row by row. Interleaving their halves, once for each bit of `rows`, transposes it."""
    half, length = len(vectors) // 2, vectors[0].length
    order = [at // 2 + at % 2 * length for at in range(2 * length)]
    for _ in range(rows.bit_length() - 1 if half else 0):
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [low.shuffled(part, high) for low, high in pairs for part in (order[:length], order[length:])]
    return vectors


def _pieces(op: Operation, kind: str, elements: int) -> Iterator[tuple[list[Value], Value, slice]]:
    """A loop over the parts of a whole warp's access: some lanes' addresses, their offset in a register, and which."""
    size = bytes_of(kind)
    lanes = min(_PIECE_BYTES // size, op.lanes)
    step = math.gcd(elements, lanes)
    for first in (
        map(staging.integer, range(0, op.lanes, lanes)) if elements == 1 else staging.count(0, op.lanes, lanes)
    ):
        addresses = [op.inputs[1].lane("i64", first + lane) for lane in range(lanes)]
        for at in range(0, elements, step):
            yield [address + at * size for address in addresses], first * size, slice(at, at + step)


def _load_whole_warp(op: Operation, kind: str) -> None:
    element = element_of(kind)
    if len(op.outputs) == 1:
        with _when_one_run(op, bytes_of(kind)):
            op.outputs[0].write(staging.load(op.inputs[1].lane("i64", 0), vector(element, op.lanes)))
            op.go_to(op.following, op.active)
    for addresses, offset, which in _pieces(op, kind, len(op.outputs)):
        outputs = op.outputs[which]
        rows = [staging.load(address, vector(element, len(outputs))) for address in addresses]
        while len(rows) > len(outputs):
            rows = [low.shuffled(range(2 * low.length), high) for low, high in zip(rows[::2], rows[1::2], strict=True)]
        for output, column in zip(outputs, _transposed(rows, len(addresses)), strict=True):
            staging.store(output.address + offset, column)


def _store_whole_warp(op: Operation, kind: str, values: Sequence[Register]) -> None:
    if len(values) == 1:
        with _when_one_run(op, bytes_of(kind)):
            staging.store(op.inputs[1].lane("i64", 0), values[0].read(kind))
            op.go_to(op.following, op.active)
        for lane in range(op.lanes):
            staging.store(op.inputs[1].lane("i64", lane), values[0].lane(kind, lane))
        return
    for addresses, offset, which in _pieces(op, kind, len(values)):
        lanes, width = len(addresses), which.stop - which.start
        columns = [staging.load(value.address + offset, vector(element_of(kind), lanes)) for value in values[which]]
        rows = _transposed(columns, width)
        for lane, address in enumerate(addresses):
            row, start = divmod(lane * width, lanes)
            staging.store(address, rows[row].shuffled(range(start, start + width)))


def load(op: Operation, kind: str) -> None:
    """Each lane for which the third input holds loads neighbouring elements, one into each output."""
    _, address, predicate = op.inputs
    lanes, element, size = op.active & predicate.mask(), element_of(kind), bytes_of(kind)
    if op.is_watched:
        wanted, (lanes, corrupted) = lanes, watching.admitted_lanes(op, lanes, size * len(op.outputs), Access.LOAD)
        with when(wanted.differs(lanes) | corrupted.differs(0)):
            _load_wrongly(op, kind, lanes, corrupted)
            op.go_to(op.following, op.active)
    if address.is_uniform:
        with when(lanes):
            for at, output in enumerate(op.outputs):
                output.write(staging.load(address.first("i64") + at * size, element).repeated(op.lanes))
        return
    with when(lanes.equals(op.all_lanes)):
        _load_whole_warp(op, kind)
        op.go_to(op.following, op.active)
    for lane in set_bits(lanes):
        start = address.lane("i64", lane)
        for at, output in enumerate(op.outputs):
            output.set_lane(lane, staging.load(start + at * size, element))


def _load_wrongly(op: Operation, kind: str, lanes: Value, corrupted: Value) -> None:
    """Lanes that were refused get zeros."""
    element, size = element_of(kind), bytes_of(kind)
    for output in op.outputs:
        output.write(constant(vector(element, op.lanes), 0))
    even, odd = (pattern >> 64 - 8 * size | 1 for pattern in watching.CORRUPTIONS)
    for lane in set_bits(lanes):
        for at, output in enumerate(op.outputs):
            address = op.inputs[1].lane("i64", lane) + at * size
            error = where((corrupted >> lane).to(I1), where((address & size).equals(0), even, odd), 0)
            output.set_lane(lane, staging.load(address, element) ^ error.to(element))


def store(op: Operation, kind: str) -> None:
    _, address, predicate, *values = op.inputs
    lanes, size = op.active & predicate.mask(), bytes_of(kind)

    def store_lane(lane: Value, start: Value) -> None:
        for at, value in enumerate(values):
            staging.store(start + at * size, value.lane(kind, lane))

    if op.is_watched:
        whole = size * len(values)
        data = staging.stack_bytes(whole * op.lanes)
        for lane in set_bits(watching.lanes_to_ask_for(op, lanes, op.inputs[0], address, whole)):
            store_lane(lane, data + lane * whole)
        lanes, _ = watching.admitted_lanes(op, lanes, whole, Access.STORE, data)
    with when(lanes.equals(op.all_lanes)):
        _store_whole_warp(op, kind, values)
        op.go_to(op.following, op.active)
    for lane in set_bits(lanes):
        store_lane(lane, address.lane("i64", lane))


def atomic(op: Operation, name: str, kind: str, watched_bytes: int) -> None:
    """`name` is `load`, `exchange`, `compare_exchange`, or a function that combines the old value with the new.

    Triton makes an atomic on 16 bits from one on the word around them. So the monitor has an address of its own.
    """
    origin, watched, address, value, expected = op.inputs
    bits = f"i{8 * bytes_of(kind)}"
    for lane in set_bits(op.active):
        is_admitted = staging.integer(1)
        if op.is_watched:
            start = watched.lane("i64", lane)
            is_admitted = watching.ask(op, origin.lane("i32", lane), start, watched_bytes, op.immediates[1], 0)
        old = Variable(expected.lane(bits, lane))  # a refused compare-exchange seems to succeed, so that its loop ends
        with when(is_admitted):
            old.value = _update(name, kind, address.lane("i64", lane), value.lane(bits, lane), old.value)
        op.outputs[0].set_lane(lane, old.value)


def _update(name: str, kind: str, address: Value, value: Value, expected: Value) -> Value:
    """Returns the old value."""
    emit, memory = staging.builder(), staging.pointer(address, value.type)

    def exchange_if(old: Value, new: Value) -> Value:
        return Value(emit.extract_value(emit.cmpxchg(memory, old.ir, new.ir, "seq_cst"), 0))

    if name == "compare_exchange":
        return exchange_if(expected, value)
    seen = Variable(Value(emit.load_atomic(memory, "seq_cst", bytes_of(kind))))
    if name != "load":
        assumed = Variable(~seen.value)
        with staging.repeat_while(lambda: seen.value.differs(assumed.value)):
            assumed.value = seen.value
            operands = (widened(each.view(element_of(kind)), kind) for each in (assumed.value, value))
            new = value if name == "exchange" else narrowed(FUNCTIONS[name](*operands), kind).view(value.type)
            seen.value = exchange_if(assumed.value, new)
    return seen.value


OPERATIONS = (load, store, atomic)
