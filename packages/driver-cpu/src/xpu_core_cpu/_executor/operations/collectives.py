"""Operations across the lanes of a warp."""

from __future__ import annotations

import math

from xpu_core_cpu._executor.operations.arithmetic import FUNCTIONS, narrowed, widened
from xpu_core_cpu._executor.operations.operands import Operation
from xpu_core_cpu._executor.staging import I1, Value, bits_of, constant, count, vector, where


def shuffle(op: Operation, kind: str) -> None:
    """Each lane names the lane that it reads."""
    values, sources = op.inputs
    for lane in count(0, op.lanes):
        source = sources.lane("i32", lane).to(lane.type) & op.lanes - 1
        op.outputs[0].set_lane(lane, values.lane(kind, source))


def shuffle_xor(op: Operation, kind: str, distance: int) -> None:
    op.outputs[0].write(_across(op.inputs[0].read(kind), distance))


def _across(values: Value, distance: int) -> Value:
    return values.shuffled([(lane ^ distance) % values.length for lane in range(values.length)])


def _from_below(values: Value, distance: int, filler: float) -> Value:
    lanes = range(values.length)
    has_source = constant(vector(I1, values.length), [int(lane >= distance) for lane in lanes])
    return where(has_source, values.shuffled([max(lane - distance, 0) for lane in lanes]), filler)


def _identity(name: str, values: Value) -> float:
    lowest = 1 << bits_of(values.element) - 1
    known = {"mul": 1, "and": -1, "umin": -1, "smin": lowest - 1, "smax": -lowest, "fmin": math.nan, "fmax": math.nan}
    return float(known.get(name, -0.0)) if values.is_float else known.get(name, 0)


def reduce(op: Operation, name: str, kind: str, extent: str, cluster: int) -> None:
    """`extent` is `cluster` for a result that a cluster of lanes shares, or `inclusive` or `exclusive` for a scan."""
    values = widened(op.inputs[0].read(kind), kind)
    identity = _identity(name, values)
    values = where(op.active.as_booleans(op.lanes), values, identity)
    for step in range(min(cluster, op.lanes).bit_length() - 1):
        others = _across(values, 1 << step) if extent == "cluster" else _from_below(values, 1 << step, identity)
        values = FUNCTIONS[name](values, others)
    op.outputs[0].write(narrowed(_from_below(values, 1, identity) if extent == "exclusive" else values, kind))


OPERATIONS = (shuffle, shuffle_xor, reduce)
