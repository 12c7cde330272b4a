"""Explains why Triton could not vectorise a load or a store, by tracing its address back to the kernel's arguments.

To vectorise, Triton must prove that neighbouring elements are contiguous, aligned and share a mask. This analysis only
supplies a profile's advice, and never affects a build.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from xpu_core import IrOperation

_VALUE = r"%[^\s,:)]+"
_KEEPS_VALUES = re.compile(r"arith\.(ext[su]i|trunci|index_cast\w*)|tt\.(broadcast|bitcast|advance)|.*convert_layout")
_ADDS = ("arith.addi", "arith.subi", "tt.addptr")
#: The operations that create a block pointer or a descriptor, and their operands per axis: size, stride, perhaps
#: offset.
_PER_AXIS = {"tt.make_tensor_ptr": 3, "tt.make_tensor_descriptor": 2}
#: An offset must be a multiple of this to allow a usefully wide access.
_MIN_VECTOR_LENGTH = 4


class Obstacle(NamedTuple):
    kind: Literal["gather", "stride", "alignment", "mask"]
    #: The arguments and numbers that are to blame, where they can be told.
    culprits: tuple[str, ...] = ()


class _Fact(NamedTuple):
    #: The step along each axis that has one, counted from the last axis. None is a step that is not a constant.
    steps: Mapping[int, int | None]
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
        if 1 not in address.steps.values():
            return Obstacle("gather" if address.is_loaded else "stride") if address.steps else None
        mask = others[1:2] if access.name == "tt.store" else others[:1]
        return _blaming("alignment", address) or _blaming("mask", *map(self._fact, mask))

    def is_block_pointer(self, value: str) -> bool:
        return value in self._block_pointers

    def is_tile(self, value: str) -> bool:
        """Whether the addresses are those of a matrix in memory, as far as can be told."""
        address = self._fact(value)
        return not address.is_loaded and 1 in address.steps.values()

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
            return _Fact({0: 1})
        if name == "tt.splat" or _KEEPS_VALUES.fullmatch(name):
            return facts[0]
        if name == "tt.expand_dims":
            rank = text.rpartition("-> tensor<")[2].partition(",")[0].count("x")
            new = rank - 1 - int(re.findall(r"axis = (\d+)", text)[0])
            return facts[0]._replace(steps={axis + (axis >= new): step for axis, step in facts[0].steps.items()})
        if name in ("tt.load", "tt.descriptor_load"):
            return _Fact(dict.fromkeys(facts[0].steps), _UNKNOWN.unaligned, is_loaded=bool(facts[0].steps))
        if name == "arith.muli":
            return _product(*facts)
        unaligned = frozenset().union(*(fact.unaligned for fact in facts)) if facts else _UNKNOWN.unaligned
        steps: Mapping[int, int | None] = {axis: None for fact in facts for axis in fact.steps}
        if name in _ADDS:
            steps = functools.reduce(_added, (fact.steps for fact in facts))
        elif name in ("arith.remsi", "arith.remui"):  # contiguous between the wrap-arounds
            steps = facts[0].steps
        elif name.startswith("arith.div"):
            unaligned = _UNKNOWN.unaligned
        return _Fact(steps, unaligned, is_loaded=any(fact.is_loaded for fact in facts))


def _added(left: Mapping[int, int | None], right: Mapping[int, int | None]) -> dict[int, int | None]:
    """The steps of a sum. A unit step wins: `i % n + i // n * stride` is contiguous between its jumps."""
    return {axis: 1 if 1 in (left.get(axis), right.get(axis)) else None for axis in {*left, *right}}


def _product(left: _Fact, right: _Fact) -> _Fact:
    if 1 in (left.constant, right.constant):
        return left if right.constant == 1 else right
    is_multiple = any(not fact.unaligned and not fact.steps for fact in (left, right))
    unaligned = frozenset() if is_multiple else left.unaligned | right.unaligned | _UNKNOWN.unaligned
    return _Fact(dict.fromkeys([*left.steps, *right.steps]), unaligned, is_loaded=left.is_loaded or right.is_loaded)


def _blaming(kind: Literal["alignment", "mask"], *facts: _Fact) -> Obstacle | None:
    culprits = {name for fact in facts for name in fact.unaligned}
    return Obstacle(kind, tuple(sorted(culprits - {""}))) if culprits else None
