"""A SPIR-V module that can be edited."""

from __future__ import annotations

import itertools
from array import array

from xpu_core import read_spirv
from xpu_core_cpu._codes import Op

Instruction = tuple[int, tuple[int, ...]]


def words_of(text: str) -> tuple[int, ...]:
    data = text.encode()
    return tuple(array("I", data + bytes(4 - len(data) % 4)))


class Module:
    """`declarations` is all that comes before the first function."""

    def __init__(self, spirv: bytes) -> None:
        parsed = read_spirv(spirv)
        code: list[Instruction] = list(parsed.instructions)
        starts = [index for index, (opcode, _) in enumerate(code) if opcode == Op.FUNCTION]
        self.declarations = code[: starts[0]]
        self.functions = [code[start:end] for start, end in itertools.pairwise([*starts, len(code)])]
        self.imports = parsed.imports
        self._header = parsed.header
        self._ids = itertools.count(parsed.header[3])
        self._known: dict[Instruction, int] = {}

    def new_id(self) -> int:
        return next(self._ids)

    def find(self, opcode: int, *operands: int) -> int | None:
        """The id of a type or an import, which comes before its other operands."""
        return next((found[0] for op, found in self.declarations if op == opcode and found[1:] == operands), None)

    def type(self, opcode: int, *operands: int) -> int:
        """The id of a type, which is declared if it is new."""
        key = opcode, operands
        if key not in self._known:
            found = self.find(opcode, *operands)
            if found is None:
                found = self.new_id()
                self.declarations.append((opcode, (found, *operands)))
            self._known[key] = found
        return self._known[key]

    def u32(self, value: int) -> int:
        """The id of a 32-bit constant."""
        key = Op.CONSTANT, (value,)
        if key not in self._known:
            kind, self._known[key] = self.type(Op.TYPE_INT, 32, 0), self.new_id()
            self.declarations.append((Op.CONSTANT, (kind, self._known[key], value & 0xFFFF_FFFF)))
        return self._known[key]

    def variable(self, kind: int, storage: int, decoration: tuple[int, ...] = ()) -> int:
        """The id of a new variable outside any function."""
        pointer, result = self.type(Op.TYPE_POINTER, storage, kind), self.new_id()
        self.declarations.append((Op.VARIABLE, (pointer, result, storage)))
        if decoration:
            first_type = next(at for at, (op, _) in enumerate(self.declarations) if Op.TYPE_VOID <= op < Op.CONSTANT)
            self.declarations.insert(first_type, (Op.DECORATE, (result, *decoration)))
        return result

    def to_bytes(self) -> bytes:
        words = array("I", (*self._header[:3], self.new_id(), self._header[4]))
        for opcode, operands in itertools.chain(self.declarations, *self.functions):
            words.append((len(operands) + 1) << 16 | opcode)
            words.extend(operands)
        return words.tobytes()
