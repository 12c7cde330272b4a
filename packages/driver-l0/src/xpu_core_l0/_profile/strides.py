"""Explains why Triton could not vectorise a load or a store, by tracing its address back to the kernel's arguments.

To vectorise, Triton must prove that neighbouring elements are contiguous, aligned and share a mask. This analysis only
supplies a profile's advice, and never affects a build.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from xpu_core import IrOperation

_VALUE = r"%[^\s,:)]+"
_KEEPS_VALUES = re.compile(r"arith\.(ext[su]i|trunci|index_cast\w*)|tt\.(broadcast|bitcast|advance)|.*convert_layout")
_ADDS = ("arith.addi", "arith.subi", "tt.addptr")
_DIVIDES = re.compile(r"arith\.(floordiv|div|shr)[su]i")
#: The operations that create a block pointer or a descriptor, and their operands per axis: size, stride, perhaps
#: offset.
_PER_AXIS = {"tt.make_tensor_ptr": 3, "tt.make_tensor_descriptor": 2}
#: An offset must be a multiple of this to allow a usefully wide access.
_MIN_VECTOR_LENGTH = 4


#: How a value changes from one element to the next along an axis: by one, by a fixed stride, only now and then as
#: `i // 32` does, or in some other way.
_Step = Literal["unit", "stride", "shared", "irregular"]
#: The step of a sum is the first of these that one of its terms has. So `i % n + i // n * stride` is contiguous.
_DOMINANCE: tuple[_Step, ...] = ("irregular", "stride", "unit", "shared")


class Obstacle(NamedTuple):
    kind: Literal["gather", "stride", "shared", "irregular", "alignment", "mask"]
    #: The arguments and numbers that are to blame, where they can be told.
    culprits: tuple[str, ...] = ()


class _Fact(NamedTuple):
    #: The step along each axis that has one, counted from the last axis.
    steps: Mapping[int, _Step]
    #: The names and numbers that keep it from being provably aligned. An empty name is a value such as the program id.
    unaligned: frozenset[str] = frozenset()
    constant: int | None = None
    is_loaded: bool = False


_UNKNOWN = _Fact({}, frozenset({""}))


class Strides:
    def __init__(self, function: IrOperation, names: Sequence[str]) -> None:
        self._facts: dict[str, _Fact] = {}
        arguments = function.regions[0][0].arguments
        for (value, type_), name in zip(arguments.items(), names, strict=False):
            self._facts[value] = _Fact({}, frozenset() if "tt.divisibility" in type_ else frozenset({name}))
        self._block_pointers: dict[str, IrOperation] = {}
        for operation in function.walk():
            self._visit(operation)

    def obstacle(self, access: IrOperation) -> Obstacle | None:
        pointer, *others = access.operands
        if made := self._block_pointers.get(pointer):
            rank = (len(made.operands) - 1) // _PER_AXIS[made.name]
            strides = [self._fact(value) for value in made.operands[1 + rank : 1 + 2 * rank]]
            if all(stride.constant != 1 for stride in strides):
                return Obstacle("stride")
            rest = [self._fact(made.operands[0]), *(stride for stride in strides if stride.constant != 1)]
            return _blaming("alignment", *rest)
        address = self._fact(pointer)
        steps = set(address.steps.values())
        if "unit" not in steps:
            if "shared" in steps:
                return Obstacle("shared")
            if "irregular" in steps:
                return Obstacle("gather" if address.is_loaded else "irregular")
            return Obstacle("stride") if steps else None
        mask = others[1:2] if access.name == "tt.store" else others[:1]
        return _blaming("alignment", address) or _blaming("mask", *map(self._fact, mask))

    def is_block_pointer(self, value: str) -> bool:
        return value in self._block_pointers

    def is_tile(self, value: str) -> bool:
        """Whether the addresses are those of a matrix in memory, as far as can be told."""
        address = self._fact(value)
        return not address.is_loaded and "unit" in address.steps.values()

    def _fact(self, value: str) -> _Fact:
        return self._facts.get(value, _UNKNOWN)

    def _visit(self, operation: IrOperation) -> None:
        if operation.name in ("scf.for", "scf.while"):
            self._enter_loop(operation)
        elif len(operation.results) == 1:
            result, fact = operation.results[0], self._evaluate(operation)
            self._facts[result] = fact._replace(unaligned=frozenset()) if "tt.divisibility" in operation.text else fact
            if operation.name in _PER_AXIS:
                self._block_pointers[result] = operation
            elif operation.name == "tt.advance" and operation.operands[0] in self._block_pointers:
                self._block_pointers[result] = self._block_pointers[operation.operands[0]]

    def _enter_loop(self, loop: IrOperation) -> None:
        """Loop-carried values are assumed to keep the facts of their initial values."""
        for inner, outer in re.findall(rf"({_VALUE}) = ({_VALUE})", loop.text):
            self._facts[inner] = self._fact(outer)
            if outer in self._block_pointers:
                self._block_pointers[inner] = self._block_pointers[outer]
        if counter := re.search(rf"({_VALUE}) = ({_VALUE}) to {_VALUE} step ({_VALUE})", loop.text):
            start, step = self._fact(counter[2]), self._fact(counter[3])
            self._facts[counter[1]] = _Fact({}, start.unaligned | (_UNKNOWN if step.constant == 1 else step).unaligned)

    def _evaluate(self, operation: IrOperation) -> _Fact:
        name, text, facts = operation.name, operation.text, [self._fact(value) for value in operation.operands]
        if name == "arith.constant":
            if not (number := re.match(r" (?:dense<)?(-?\d+)>? :", text)):
                return _Fact({})
            return _Fact({}, frozenset([number[1]] if int(number[1]) % _MIN_VECTOR_LENGTH else []), int(number[1]))
        if name == "tt.make_range":
            return _Fact({0: "unit"})
        if name == "tt.splat" or _KEEPS_VALUES.fullmatch(name):
            return facts[0]
        if name == "tt.expand_dims":
            rank = text.rpartition("-> tensor<")[2].partition(",")[0].count("x")
            new = rank - 1 - int(re.findall(r"axis = (\d+)", text)[0])
            return facts[0]._replace(steps={axis + (axis >= new): step for axis, step in facts[0].steps.items()})
        if name in ("tt.load", "tt.descriptor_load"):
            return _Fact(_scrambled(facts[0]), _UNKNOWN.unaligned, is_loaded=bool(facts[0].steps))
        if name in ("arith.muli", "arith.shli"):
            return _product(*facts) if name == "arith.muli" else _product(facts[0], _power_of_two(facts[1]))
        unaligned = frozenset().union(*(fact.unaligned for fact in facts)) if facts else _UNKNOWN.unaligned
        if _DIVIDES.fullmatch(name):
            unaligned = _UNKNOWN.unaligned
        return _Fact(_steps(name, facts), unaligned, is_loaded=any(fact.is_loaded for fact in facts))


def _steps(name: str, facts: Sequence[_Fact]) -> Mapping[int, _Step]:
    if name == "arith.subi":  # counting down is no unit step
        return _added([facts[0].steps, _changed(facts[1], "unit", "irregular")])
    if name in _ADDS:
        return _added([fact.steps for fact in facts])
    if len(facts) == 2 and not facts[1].steps:
        low_bits = facts[1].constant
        if name.startswith("arith.rem") or (name == "arith.andi" and low_bits and not low_bits & low_bits + 1):
            return facts[0].steps  # contiguous between the wrap-arounds
        if _DIVIDES.fullmatch(name):
            return _scrambled(facts[0]._replace(steps=_changed(facts[0], "unit", "shared")))
    return _added([_scrambled(fact) for fact in facts])


def _added(terms: Sequence[Mapping[int, _Step]]) -> dict[int, _Step]:
    axes = {axis for term in terms for axis in term}
    return {axis: min((term[axis] for term in terms if axis in term), key=_DOMINANCE.index) for axis in axes}


def _changed(fact: _Fact, old: _Step, new: _Step) -> dict[int, _Step]:
    return {axis: new if step == old else step for axis, step in fact.steps.items()}


def _scrambled(fact: _Fact) -> dict[int, _Step]:
    """The steps of any function of a value: neighbours that were equal stay equal."""
    return {axis: "shared" if step == "shared" else "irregular" for axis, step in fact.steps.items()}


def _power_of_two(exponent: _Fact) -> _Fact:
    value = 1 << exponent.constant if exponent.constant is not None and 0 <= exponent.constant < 64 else None
    is_multiple = value is not None and value % _MIN_VECTOR_LENGTH == 0
    return _Fact(_scrambled(exponent), frozenset() if is_multiple else _UNKNOWN.unaligned, value)


def _product(left: _Fact, right: _Fact) -> _Fact:
    if 1 in (left.constant, right.constant):
        return left if right.constant == 1 else right
    is_multiple = any(not fact.unaligned and not fact.steps for fact in (left, right))
    unaligned = frozenset() if is_multiple else left.unaligned | right.unaligned | _UNKNOWN.unaligned
    if left.steps and right.steps:
        steps = _added([_scrambled(left), _scrambled(right)])
    else:
        steps = _changed(left if left.steps else right, "unit", "stride")
    return _Fact(steps, unaligned, is_loaded=left.is_loaded or right.is_loaded)


def _blaming(kind: Literal["alignment", "mask"], *facts: _Fact) -> Obstacle | None:
    culprits = {name for fact in facts for name in fact.unaligned}
    return Obstacle(kind, tuple(sorted(culprits - {""}))) if culprits else None
