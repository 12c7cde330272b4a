"""Loads, stores and atomics. The first immediate is the site, and the first inputs are the origin and address."""

from __future__ import annotations

from xpu_core_cpu._executor import staging
from xpu_core_cpu._executor.binary import bytes_of
from xpu_core_cpu._executor.operations import watching
from xpu_core_cpu._executor.operations.arithmetic import FUNCTIONS, narrowed, widened
from xpu_core_cpu._executor.operations.operands import Operation, element_of
from xpu_core_cpu._executor.staging import I1, Value, Variable, constant, set_bits, vector, when, where
from xpu_core_cpu._executor.state import Access


def _is_one_run(op: Operation, lanes: Value, size: int) -> Value:
    """Whether all lanes take part, each with the `size` bytes that follow those of the lane before."""
    addresses = op.inputs[1].read("i64")
    return (addresses.equals(op.lane_numbers() * size + addresses[0]).as_mask() & lanes).equals(op.all_lanes)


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
    if len(op.outputs) == 1:
        with when(_is_one_run(op, lanes, size)):
            op.outputs[0].write(staging.load(address.lane("i64", 0), vector(element, op.lanes)))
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
    for lane in set_bits(lanes):
        error = where((corrupted >> lane).to(I1), int.from_bytes(bytes([watching.CORRUPTION] * size), "little"), 0)
        for at, output in enumerate(op.outputs):
            value = staging.load(op.inputs[1].lane("i64", lane) + at * size, element)
            output.set_lane(lane, value ^ error.to(element))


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
    if len(values) == 1:
        with when(_is_one_run(op, lanes, size)):
            staging.store(address.lane("i64", 0), values[0].read(kind))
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
