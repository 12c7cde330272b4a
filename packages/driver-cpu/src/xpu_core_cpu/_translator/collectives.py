"""Rules for shuffles, reductions and scans within a warp, and for barriers between warps."""

from __future__ import annotations

import functools

from xpu_core_cpu._translator.code import Registers, as_bits
from xpu_core_cpu._translator.codes import GroupOperation, Op, Scope
from xpu_core_cpu._translator.functions import Function, Rule, ignore, with_result
from xpu_core_cpu._translator.module import Type

_REDUCTIONS = {
    "add": (Op.GROUP_NON_UNIFORM_I_ADD, Op.GROUP_NON_UNIFORM_F_ADD),
    "mul": (Op.GROUP_NON_UNIFORM_I_MUL, Op.GROUP_NON_UNIFORM_F_MUL),
    "smin": (Op.GROUP_NON_UNIFORM_S_MIN,),
    "umin": (Op.GROUP_NON_UNIFORM_U_MIN,),
    "fmin": (Op.GROUP_NON_UNIFORM_F_MIN,),
    "smax": (Op.GROUP_NON_UNIFORM_S_MAX,),
    "umax": (Op.GROUP_NON_UNIFORM_U_MAX,),
    "fmax": (Op.GROUP_NON_UNIFORM_F_MAX,),
    "and": (Op.GROUP_NON_UNIFORM_BITWISE_AND, Op.GROUP_NON_UNIFORM_LOGICAL_AND),
    "or": (Op.GROUP_NON_UNIFORM_BITWISE_OR, Op.GROUP_NON_UNIFORM_LOGICAL_OR),
    "xor": (Op.GROUP_NON_UNIFORM_BITWISE_XOR, Op.GROUP_NON_UNIFORM_LOGICAL_XOR),
}
_SCANS: dict[int, str] = {GroupOperation.INCLUSIVE_SCAN: "inclusive", GroupOperation.EXCLUSIVE_SCAN: "exclusive"}


def _across_lanes(function: Function, what: tuple[object, ...], kind: str, *inputs: int) -> int:
    output = function.code.register(kind)
    function.code.emit(what, (), (output,), inputs)
    return output


def _reduce(
    name: str, function: Function, result: Type, scope: int, operation: int, value: int, cluster: int | None = None
) -> Registers:
    lanes = function.module.integer(cluster) if cluster else function.code.lanes
    what = "reduce", name, result.element, _SCANS.get(operation, "cluster"), lanes
    return tuple(_across_lanes(function, what, result.element, each) for each in function.values[value])


def _shuffle(step: str | None, function: Function, result: Type, scope: int, value: int, operand: int) -> Registers:
    """A lane reads the lane that `operand` names, or the one that the function `step` gives for its own and that."""
    code, kind, values = function.code, as_bits(result.element), function.values[value]
    if step == "xor" and (distance := code.known.get(function.one(operand))) is not None:
        return tuple(_across_lanes(function, ("shuffle_xor", kind, distance), kind, each) for each in values)
    source = code.convert(function.one(operand), "i32", function.types[operand].scalar)
    if step:
        source = code.compute(step, "i32", code.convert(code.lane_id(), "i32", "i64"), source)
    wide = "i8" if kind == "i1" else kind
    moved = (
        _across_lanes(function, ("shuffle", wide), wide, code.convert(each, wide, kind), source) for each in values
    )
    return tuple(code.convert(each, kind, wide) for each in moved)


def _barrier(function: Function, scope: int, *fence: int) -> None:
    if function.code.warps > 1 and function.module.integer(scope) != Scope.SUBGROUP:
        function.code.emit(("barrier",))


RULES: dict[int, Rule] = {
    **{op: with_result(functools.partial(_reduce, name)) for name, opcodes in _REDUCTIONS.items() for op in opcodes},
    Op.GROUP_NON_UNIFORM_BROADCAST: with_result(functools.partial(_shuffle, None)),
    Op.GROUP_NON_UNIFORM_SHUFFLE: with_result(functools.partial(_shuffle, None)),
    Op.GROUP_NON_UNIFORM_SHUFFLE_XOR: with_result(functools.partial(_shuffle, "xor")),
    Op.GROUP_NON_UNIFORM_SHUFFLE_UP: with_result(functools.partial(_shuffle, "sub")),
    Op.GROUP_NON_UNIFORM_SHUFFLE_DOWN: with_result(functools.partial(_shuffle, "add")),
    Op.CONTROL_BARRIER: _barrier,
    # A split barrier becomes a whole one, at its wait.
    Op.CONTROL_BARRIER_ARRIVE_INTEL: ignore,
    Op.CONTROL_BARRIER_WAIT_INTEL: _barrier,
}
