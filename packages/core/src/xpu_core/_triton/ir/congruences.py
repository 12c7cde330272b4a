"""What can be proved of a kernel's scalar integers and addresses: a constant value, or a remainder by some modulus."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from xpu_core._model.block_io import CACHE_LINE
from xpu_core._triton.ir.parser import Operation

#: The operations that make a block pointer and a descriptor.
MAKERS = ("tt.make_tensor_ptr", "tt.make_tensor_descriptor")
_KEEPS_VALUE = re.compile(r"arith\.(ext[su]i|trunci|index_cast\w*)|tt\.(bitcast|int_to_ptr|ptr_to_int|advance)")
_DIVISIBILITY = re.compile(r"tt\.divisibility = (?:dense<)?(\d+)")


@dataclass(frozen=True)
class Congruence:
    """The value is `remainder` plus some multiple of `modulus`. So a modulus of 0 is a constant, and 1 says nothing."""

    remainder: int = 0
    modulus: int = 1

    def __post_init__(self) -> None:
        if self.modulus:
            object.__setattr__(self, "remainder", self.remainder % self.modulus)

    @property
    def constant(self) -> int | None:
        return None if self.modulus else self.remainder

    def is_multiple_of(self, number: int) -> bool:
        return self.remainder % number == self.modulus % number == 0

    def __add__(self, other: Congruence) -> Congruence:
        return Congruence(self.remainder + other.remainder, math.gcd(self.modulus, other.modulus))

    def __mul__(self, other: Congruence | int) -> Congruence:
        other = Congruence(other, 0) if isinstance(other, int) else other
        terms = self.modulus * other.modulus, self.modulus * other.remainder, self.remainder * other.modulus
        return Congruence(self.remainder * other.remainder, math.gcd(*terms))

    def __floordiv__(self, divisor: int) -> Congruence:
        is_exact = divisor > 0 and self.is_multiple_of(divisor)
        return Congruence(self.remainder // divisor, self.modulus // divisor) if is_exact else Congruence()

    def __or__(self, other: Congruence) -> Congruence:
        """What holds of a value that is either of the two."""
        return Congruence(self.remainder, math.gcd(self.modulus, other.modulus, self.remainder - other.remainder))


@dataclass(frozen=True)
class Fact:
    #: Addresses count in bytes.
    number: Congruence = Congruence()
    #: For a block pointer or a descriptor, the operations that may have made it.
    makers: frozenset[Operation] = frozenset()
    #: Whether a subtraction, a negative constant, an argument or a loaded value is among its terms or factors.
    may_be_negative: bool = True

    def __or__(self, other: Fact) -> Fact:
        may_be_negative = self.may_be_negative or other.may_be_negative
        return Fact(self.number | other.number, self.makers | other.makers, may_be_negative)


def element_bytes(type_: str) -> int:
    """Of the first number type that is named in the text."""
    found = re.search(r"(?:\b|(?<=\dx))(?:[su]?i|b?f)(\d+)", type_)
    return max(int(found[1]) // 8, 1) if found else 1


def operand_facts(function: Operation) -> dict[Operation, list[Fact]]:
    """For each operation in a function, what holds of its operands whenever it runs."""
    walk = _Walk()
    walk.region(function, 0, [Fact(_of_argument(type_)) for type_ in function.regions[0][0].arguments.values()])
    return walk.operands


def _of_argument(type_: str) -> Congruence:
    divisibility = int(found[1]) if (found := _DIVISIBILITY.search(type_)) else 1
    if not type_.startswith("!tt.ptr"):
        return Congruence(0, divisibility)
    # Triton records an alignment of 16 bytes at most. Such a tensor nearly always starts where its allocation does.
    return Congruence(0, CACHE_LINE if divisibility >= 16 else max(divisibility, element_bytes(type_)))


class _Walk:
    """Visits operations in order, and a loop's body until nothing changes. Sibling regions reuse names."""

    def __init__(self) -> None:
        self.values: dict[str, Fact] = {}
        self.operands: dict[Operation, list[Fact]] = {}

    def region(self, owner: Operation, index: int, arguments: Sequence[Fact] = ()) -> list[Fact]:
        """From the facts of a region's arguments, those of what it yields."""
        facts: list[Fact] = []
        for block in owner.regions[index]:
            self._define(block.arguments, arguments if block is owner.regions[index][0] else ())
            for operation in block.operations:
                facts = self.operands[operation] = [self.values.get(name, Fact()) for name in operation.operands]
                self._define(operation.results, self._results(operation, facts))
        return facts

    def _define(self, names: Collection[str], facts: Sequence[Fact]) -> None:
        self.values |= dict.fromkeys(names, Fact()) | dict(zip(names, facts, strict=False))

    def _results(self, operation: Operation, facts: list[Fact]) -> list[Fact]:
        if operation.name == "scf.for":
            start, _, step, *carried = facts
            return self._loop(operation, [replace(start, number=start.number + step.number * Congruence())], carried)
        if operation.name == "scf.while":
            return self._loop(operation, [], facts)
        yielded = [self.region(operation, index) for index in range(len(operation.regions))]
        if operation.name == "scf.if":
            return [one | other for one, other in zip(*yielded, strict=False)] if operation.results else []
        if operation.name in MAKERS:
            return [Fact(makers=frozenset({operation}))]
        result = next(_evaluate(operation, facts), Fact())
        if hint := _DIVISIBILITY.search(operation.text):  # from `tl.multiple_of`
            result = Fact(Congruence(0, int(hint[1])))
        return [replace(result, may_be_negative=_may_be_negative(operation, facts, result.number.constant))]

    def _loop(self, loop: Operation, counter: list[Fact], carried: list[Fact]) -> list[Fact]:
        while True:
            yielded, results = self.region(loop, 0, counter + carried), carried
            if loop.name == "scf.while":  # its first region ends with the condition and the values for the body
                results = yielded[1:]
                yielded = self.region(loop, 1, results)
            widened = [one | other for one, other in zip(carried, yielded, strict=False)]
            if widened == carried:
                return results
            carried = widened


def _may_be_negative(operation: Operation, facts: list[Fact], constant: int | None) -> bool:
    """Remainders, and quotients by a variable, are taken to be positive: tiled products find their tiles so."""
    name, signs = operation.name.partition(".")[2], [fact.may_be_negative for fact in facts]
    if constant is not None:
        return constant < 0
    if name == "divsi" and facts[1].number.constant is None:
        return False
    if name in ("get_program_id", "get_num_programs", "remsi", "remui", "divui", "extui"):
        return False
    if name in ("maxsi", "andi"):
        return all(signs)
    if name in ("addi", "muli", "divsi", "minsi", "shli", "shrsi", "extsi", "trunci", "bitcast", "select"):
        return any(signs[name == "select" :])
    return True


def _evaluate(operation: Operation, facts: list[Fact]) -> Iterator[Fact]:
    """Nothing, where nothing is known."""
    name, numbers = operation.name, [fact.number for fact in facts]
    if name == "arith.constant" and (found := re.match(r" (-?\d+) : i", operation.text)):
        yield Fact(Congruence(int(found[1]), 0))
    elif _KEEPS_VALUE.fullmatch(name):
        yield facts[0]
    elif name == "tt.addptr":
        yield Fact(numbers[0] + numbers[1] * element_bytes(operation.text.rpartition("!tt.ptr")[2]))
    elif name in ("arith.addi", "arith.subi"):
        yield Fact(numbers[0] + numbers[1] * (1 if name == "arith.addi" else -1))
    elif name == "arith.muli":
        yield Fact(numbers[0] * numbers[1])
    elif name == "arith.shli" and numbers[1].constant in range(64):
        yield Fact(numbers[0] * (1 << numbers[1].remainder))
    elif name in ("arith.shrsi", "arith.shrui") and numbers[1].constant in range(64):
        yield Fact(numbers[0] // (1 << numbers[1].remainder))
    elif name in ("arith.divsi", "arith.divui"):
        yield Fact(numbers[0] // (numbers[1].constant or 0))
    elif name == "arith.andi":  # the low zeros of either operand stay
        yield Fact(Congruence(0, max(math.gcd(each.remainder, each.modulus, CACHE_LINE) for each in numbers)))
    elif name in ("arith.remsi", "arith.remui"):
        yield Fact(numbers[0] + numbers[1] * Congruence())
    elif re.fullmatch(r"arith\.(min|max)[su]i", name):
        yield facts[0] | facts[1]
    elif name == "arith.cmpi" and operation.text.startswith(" ult,") and numbers[1].constant == 0:
        yield facts[1]  # no unsigned number is less than zero
    elif name == "arith.select":
        yield facts[2] if numbers[0].constant == 0 else facts[1] | facts[2]
