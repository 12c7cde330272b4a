"""Register code while it is being written, with as many registers as it likes."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from xpu_core_cpu._executor.binary import bytes_of
from xpu_core_cpu._executor.state import UNIFORM_BYTES

Registers = tuple[int, ...]
_bytes_of = functools.cache(bytes_of)


class Operation(NamedTuple):
    #: Its name, and the details that its machine code is made for.
    what: tuple[Any, ...]
    immediates: tuple[Any, ...]
    outputs: Registers
    inputs: Registers


class Code:
    """Each register is written once, apart from those that `move` writes. The first ones are the arguments."""

    def __init__(self, warps: int, lanes: int, arguments: int) -> None:
        self.warps, self.lanes, self.arguments = warps, lanes, arguments
        self.operations: list[Operation] = []
        #: For each register, its bytes, and whether all lanes have the same value in it.
        self.sizes, self.is_uniform = [UNIFORM_BYTES] * arguments, [True] * arguments
        self.booleans: set[int] = set()
        #: The values of the registers that hold constants.
        self.known: dict[int, int] = {}
        self.constant_memory, self.local_bytes, self.private_bytes = bytearray(), 0, 0
        #: Addresses of private and constant variables, pointers that were loaded, and pointers made from integers.
        self.variables: set[int] = set()
        self.loaded_pointers: set[int] = set()
        self.made_pointers: set[int] = set()
        #: For an address that was rounded down to a 32-bit word, the address before that.
        self.unrounded: dict[int, int] = {}
        self._constants: dict[int, int] = {}
        self._parts: dict[tuple[int, str], Registers] = {}
        self._wholes: dict[tuple[Registers, str], int] = {}
        self._labels = itertools.count()

    def register(self, kind: str, is_uniform: bool = False) -> int:
        self.sizes.append(UNIFORM_BYTES if is_uniform or kind == "i1" else self.lanes * _bytes_of(kind))
        self.is_uniform.append(is_uniform)
        if kind == "i1":
            self.booleans.add(len(self.sizes) - 1)
        return len(self.sizes) - 1

    def registers(self, kind: str, count: int) -> Registers:
        return tuple(self.register(kind) for _ in range(count))

    def constant(self, bits: int) -> int:
        """It serves for every type. A true boolean is -1."""
        bits &= 2**64 - 1
        if bits not in self._constants:
            self._constants[bits] = self.register("i64", True)
            self.known[self._constants[bits]] = bits
        return self._constants[bits]

    def emit(
        self, what: tuple[Any, ...], immediates: tuple[Any, ...] = (), outputs: Registers = (), inputs: Registers = ()
    ) -> None:
        self.operations.append(Operation(what, immediates, outputs, inputs))

    def pure(self, what: tuple[Any, ...], kind: str, inputs: Registers) -> int:
        """An operation whose result is uniform if its inputs are."""
        output = self.register(kind, all(map(self.is_uniform.__getitem__, inputs)))
        self.operations.append(Operation(what, (), (output,), inputs))
        return output

    def compute(self, function: str, kind: str, *inputs: int) -> int:
        """A function whose inputs and result have one type."""
        return self.pure(("lanewise", function, kind, *[kind] * len(inputs)), kind, inputs)

    def convert(self, value: int, to: str, kind: str, *, signed: bool = False, rounding: str = "rte") -> int:
        return value if to == kind else self.pure(("convert", to, kind, signed, rounding), to, (value,))

    def select(self, kind: str, condition: int, chosen: int, otherwise: int) -> int:
        if condition in self.known:
            return chosen if self.known[condition] else otherwise
        bits = as_bits(kind)
        return self.pure(("lanewise", "select", bits, "i1", bits, bits), bits, (condition, chosen, otherwise))

    def offset(self, address: int, index: int, kind: str, size_bytes: int) -> int:
        if index in self.known:
            bits = int(kind[1:])
            distance = ((self.known[index] ^ 1 << bits - 1) % (1 << bits) - (1 << bits - 1)) * size_bytes
            if not distance:
                return address
            index, kind, size_bytes = self.constant(distance), "i64", 1
        is_power = size_bytes.bit_count() == 1
        scale = self.constant(size_bytes.bit_length() - 1 if is_power else size_bytes)
        what = "lanewise", "offset_by_power" if is_power else "offset", "i64", "i64", kind, "i64"
        return self.pure(what, "i64", (address, index, scale))

    def move(self, target: int, value: int, kind: str) -> None:
        self.emit(("move", as_bits(kind)), (), (target,), (value,))

    def varying(self, values: Sequence[int], kind: str) -> Registers:
        """For the inputs of a large operation, so that it needs machine code for one form only."""
        copies = {value: self.register(kind) for value in dict.fromkeys(values) if self.is_uniform[value]}
        for value, copy in copies.items():
            self.emit(("lanewise", "copy", as_bits(kind), as_bits(kind)), (), (copy,), (value,))
        return tuple(copies.get(value, value) for value in values)

    def field(self, record: str, name: str) -> int:
        output = self.register("i64", True)
        self.emit(("field", record, name), (), (output,))
        return output

    def lane_id(self) -> int:
        output = self.register("i64")
        self.emit(("lane_id",), (), (output,))
        return output

    def local_memory(self, size_bytes: int) -> int:
        start = self.local_bytes + -self.local_bytes % 64
        self.local_bytes = start + size_bytes
        return self.offset(self.field("machine", "local_memory"), self.constant(start), "i64", 1)

    def repack(self, values: Registers, kind: str, to: str) -> Registers:
        """The same bits in values of another size. What was just packed or unpacked is not done again."""
        kind, to = as_bits(kind), as_bits(to)
        old_bits, new_bits = int(kind[1:]), int(to[1:])
        if old_bits > new_bits:
            return tuple(part for whole in values for part in self._unpack(whole, kind, to))
        count = new_bits // old_bits
        if count == 1:
            return values
        return tuple(self._pack(values[at : at + count], kind, to) for at in range(0, len(values), count))

    def _unpack(self, whole: int, kind: str, to: str) -> Registers:
        if parts := self._parts.get((whole, to)):
            return parts
        parts = tuple(self.pure(("unpack", to, kind, at), to, (whole,)) for at in range(int(kind[1:]) // int(to[1:])))
        self._wholes[parts, kind] = whole
        return parts

    def _pack(self, parts: Registers, kind: str, to: str) -> int:
        if (whole := self._wholes.get((parts, to))) is None:
            whole = self.pure(("pack", to, kind), to, parts)
            self._parts[whole, kind] = parts
        return whole

    def new_label(self) -> int:
        return next(self._labels)

    def place(self, label: int) -> None:
        self.emit(("label",), (label,))


@functools.cache
def as_bits(kind: str) -> str:
    """The integer type of the same width."""
    return f"i{kind.lstrip('bfi')}"
