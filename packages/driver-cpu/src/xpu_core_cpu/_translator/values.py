"""Rules for arithmetic, conversions and composites. A vector is a tuple of registers, so rearranging one is free."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from xpu_core_cpu._translator.code import Registers
from xpu_core_cpu._translator.codes import Decoration, FPRoundingMode, Op
from xpu_core_cpu._translator.functions import Function, Rule, with_result
from xpu_core_cpu._translator.module import Type

#: The names are those of the executor's `arithmetic.FUNCTIONS`.
_LANEWISE = {
    "neg": (Op.S_NEGATE, Op.F_NEGATE),
    "add": (Op.I_ADD, Op.F_ADD),
    "sub": (Op.I_SUB, Op.F_SUB),
    "mul": (Op.I_MUL, Op.F_MUL, Op.VECTOR_TIMES_SCALAR),
    "udiv": (Op.U_DIV,),
    "divide": (Op.F_DIV,),
    "urem": (Op.U_MOD,),
    "srem": (Op.S_REM,),
    "fmod": (Op.F_REM,),
    "shl": (Op.SHIFT_LEFT_LOGICAL,),
    "ushr": (Op.SHIFT_RIGHT_LOGICAL,),
    "sshr": (Op.SHIFT_RIGHT_ARITHMETIC,),
    "and": (Op.LOGICAL_AND,),
    "or": (Op.BITWISE_OR, Op.LOGICAL_OR),
    "xor": (Op.BITWISE_XOR, Op.LOGICAL_NOT_EQUAL),
    "invert": (Op.NOT, Op.LOGICAL_NOT),
    "bitreverse": (Op.BIT_REVERSE,),
    "ctpop": (Op.BIT_COUNT,),
    "eq": (Op.I_EQUAL, Op.LOGICAL_EQUAL, Op.PTR_EQUAL, Op.F_ORD_EQUAL),
    "ne": (Op.I_NOT_EQUAL, Op.PTR_NOT_EQUAL, Op.F_ORD_NOT_EQUAL),
    "lt": (Op.S_LESS_THAN, Op.F_ORD_LESS_THAN),
    "le": (Op.S_LESS_THAN_EQUAL, Op.F_ORD_LESS_THAN_EQUAL),
    "gt": (Op.S_GREATER_THAN, Op.F_ORD_GREATER_THAN),
    "ge": (Op.S_GREATER_THAN_EQUAL, Op.F_ORD_GREATER_THAN_EQUAL),
    "ult": (Op.U_LESS_THAN,),
    "ule": (Op.U_LESS_THAN_EQUAL,),
    "ugt": (Op.U_GREATER_THAN,),
    "uge": (Op.U_GREATER_THAN_EQUAL,),
    "ordered": (Op.ORDERED,),
    "is_nan": (Op.IS_NAN,),
    "is_inf": (Op.IS_INF,),
    "is_finite": (Op.IS_FINITE,),
    "sign_bit": (Op.SIGN_BIT_SET,),
    "to_tf32": (Op.ROUND_F_TO_TF32_INTEL,),
}
#: A comparison that holds for a NaN is the opposite of one that does not.
_OPPOSITES = {
    Op.UNORDERED: "ordered",
    Op.F_UNORD_EQUAL: "ne",
    Op.F_UNORD_NOT_EQUAL: "eq",
    Op.F_UNORD_LESS_THAN: "ge",
    Op.F_UNORD_LESS_THAN_EQUAL: "gt",
    Op.F_UNORD_GREATER_THAN: "le",
    Op.F_UNORD_GREATER_THAN_EQUAL: "lt",
}
_UNDEFINED_COMPONENT = 0xFFFF_FFFF


def lanewise(name: str, function: Function, result: Type, *operands: int) -> Registers:
    """For each element of the result. An operand that is a scalar serves for all."""
    values, kind, pure = [function.values[each] for each in operands], result.element, function.code.pure
    what = "lanewise", name, kind, *[function.types[each].element for each in operands]
    if not result.length:
        return (pure(what, kind, sum(values, ())),)
    return tuple(pure(what, kind, tuple(each[at % len(each)] for each in values)) for at in range(result.length))


def _opposite(name: str, function: Function, result: Type, *operands: int) -> Registers:
    return tuple(function.code.compute("invert", "i1", each) for each in lanewise(name, function, result, *operands))


def fold(name: str, function: Function, result: Type, vector: int) -> Registers:
    return (functools.reduce(functools.partial(function.code.compute, name, result.scalar), function.values[vector]),)


def _and(function: Function, result: Type, value: int, mask: int) -> Registers:
    masked = lanewise("and", function, result, value, mask)
    if function.code.known.get(function.one(mask)) == 2**64 - 4:
        function.code.unrounded[masked[0]] = function.one(value)
    return masked


def _signed_quotient(function: Function, result: Type, dividend: int, divisor: int) -> Registers:
    code = function.code
    known = code.known.get(function.one(divisor), 0)
    if result.scalar and known.bit_count() == 1 and known.bit_length() < int(result.scalar[1:]):
        power = code.constant(known.bit_length() - 1)
        return (code.compute("sdiv_by_power", result.scalar, function.one(dividend), power),)
    return lanewise("sdiv", function, result, dividend, divisor)


def _select(function: Function, result: Type, condition: int, chosen: int, otherwise: int) -> Registers:
    conditions = function.values[condition]
    parts = zip(result.leaves, function.values[chosen], function.values[otherwise], strict=True)
    return tuple(
        function.code.select(kind, conditions[at % len(conditions)], *pair)
        for at, ((_, kind), *pair) in enumerate(parts)
    )


def _conversion(*, signed: bool = False, to: str = "", source: str = "", rounding: str = "rte") -> Rule:
    """`to` and `source` stand for types that SPIR-V gives as integers."""

    def translate(function: Function, result: Type, value: int) -> Registers:
        named = function.module.decorations.get((function.result, Decoration.FP_ROUNDING_MODE))
        mode = FPRoundingMode(named[0]).name.lower() if named else rounding
        kinds = to or result.element, source or function.types[value].element
        return tuple(
            function.code.convert(each, *kinds, signed=signed, rounding=mode) for each in function.values[value]
        )

    return with_result(translate)


def _to_pointer(function: Function, result: Type, value: int) -> Registers:
    pointers = tuple(
        function.code.convert(each, "i64", function.types[value].element) for each in function.values[value]
    )
    function.code.made_pointers.update(pointers)
    return pointers


def _bitcast(function: Function, result: Type, value: int) -> Registers:
    return function.code.repack(function.values[value], function.types[value].element, result.element)


def _span(kind: Type, indices: Sequence[int]) -> tuple[int, int]:
    """Where a member's registers start and end among those of its composite."""
    start = 0
    for index in indices:
        before = kind.members[:1] if kind.length else kind.members[:index]
        start += sum(len(member.leaves) for member in before) * (index if kind.length else 1)
        kind = kind.member(index)[1]
    return start, start + len(kind.leaves)


def _extract(function: Function, result: Type, composite: int, *indices: int) -> Registers:
    start, end = _span(function.types[composite], indices)
    return function.values[composite][start:end]


def _insert(function: Function, result: Type, part: int, composite: int, *indices: int) -> Registers:
    (start, end), old = _span(result, indices), function.values[composite]
    return old[:start] + function.values[part] + old[end:]


def _shuffle(function: Function, result: Type, first: int, second: int, *components: int) -> Registers:
    both, zero = function.values[first] + function.values[second], function.code.constant(0)
    return tuple(zero if component == _UNDEFINED_COMPONENT else both[component] for component in components)


def _is_index(function: Function, index: int, at: int) -> int:
    kind, code = function.types[index].scalar, function.code
    if function.one(index) in code.known:
        return code.constant(-(code.known[function.one(index)] == at))
    return code.pure(("lanewise", "eq", "i1", kind, kind), "i1", (function.one(index), code.constant(at)))


def _extract_dynamic(function: Function, result: Type, vector: int, index: int) -> Registers:
    found, *others = function.values[vector]
    for at, other in enumerate(others, 1):
        found = function.code.select(result.scalar, _is_index(function, index, at), other, found)
    return (found,)


def _insert_dynamic(function: Function, result: Type, vector: int, part: int, index: int) -> Registers:
    return tuple(
        function.code.select(result.element, _is_index(function, index, at), function.one(part), old)
        for at, old in enumerate(function.values[vector])
    )


def _same(function: Function, result: Type, value: int, *hints: int) -> Registers:
    return function.values[value]


_WITH_RESULT: dict[int, Callable[..., Registers]] = {
    **{opcode: functools.partial(lanewise, name) for name, opcodes in _LANEWISE.items() for opcode in opcodes},
    **{opcode: functools.partial(_opposite, name) for opcode, name in _OPPOSITES.items()},
    **dict.fromkeys((Op.COPY_OBJECT, Op.PTR_CAST_TO_GENERIC, Op.GENERIC_CAST_TO_PTR), _same),
    **dict.fromkeys((Op.EXPECT_KHR, Op.ARITHMETIC_FENCE_EXT), _same),
    Op.UNDEF: lambda function, result: (function.code.constant(0),) * len(result.leaves),
    Op.ANY: functools.partial(fold, "or"),
    Op.ALL: functools.partial(fold, "and"),
    Op.BITWISE_AND: _and,
    Op.S_DIV: _signed_quotient,
    Op.SELECT: _select,
    Op.CONVERT_U_TO_PTR: _to_pointer,
    Op.BITCAST: _bitcast,
    Op.COMPOSITE_CONSTRUCT: lambda function, result, *parts: sum((function.values[part] for part in parts), ()),
    Op.COMPOSITE_EXTRACT: _extract,
    Op.COMPOSITE_INSERT: _insert,
    Op.VECTOR_SHUFFLE: _shuffle,
    Op.VECTOR_EXTRACT_DYNAMIC: _extract_dynamic,
    Op.VECTOR_INSERT_DYNAMIC: _insert_dynamic,
}
RULES: dict[int, Rule] = {
    **{opcode: with_result(translate) for opcode, translate in _WITH_RESULT.items()},
    **dict.fromkeys((Op.U_CONVERT, Op.F_CONVERT, Op.CONVERT_U_TO_F, Op.CONVERT_PTR_TO_U), _conversion()),
    **dict.fromkeys((Op.S_CONVERT, Op.CONVERT_S_TO_F), _conversion(signed=True)),
    Op.CONVERT_F_TO_U: _conversion(rounding="rtz"),
    Op.CONVERT_F_TO_S: _conversion(rounding="rtz", signed=True),
    Op.CONVERT_F_TO_BF16_INTEL: _conversion(to="bf16"),
    Op.CONVERT_BF16_TO_F_INTEL: _conversion(source="bf16"),
}
