"""A SPIR-V module, sorted into its types, constants, variables and functions."""

from __future__ import annotations

import functools
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from xpu_core import BuildError, read_spirv
from xpu_core_cpu._executor.binary import bytes_of
from xpu_core_cpu._translator.codes import Decoration, Op

Instruction = tuple[int, tuple[int, ...]]
#: By width, and then by encoding if there is one.
_FLOATS = {(16,): "f16", (16, 0): "bf16", (32,): "f32", (64,): "f64"}


def unsupported(what: str) -> BuildError:
    return BuildError(f"the CPU device cannot execute {what}. With build_only it is still built for its target")


@dataclass(frozen=True, eq=False)
class Type:
    """A scalar, with a name such as `f32`, or a composite. A pointer is an `i64` with a `pointee`."""

    size_bytes: int = 0
    alignment: int = 1
    scalar: str = ""
    #: A vector or an array has one member, `length` times. A structure has each once, at its offset.
    members: tuple[Type, ...] = ()
    length: int = 0
    offsets: tuple[int, ...] = ()
    pointee: Type | None = None
    storage: int = 0

    @functools.cached_property
    def leaves(self) -> tuple[tuple[int, str], ...]:
        """The offset and the name of each scalar in it. A value has one register for each."""
        if self.scalar:
            return ((0, self.scalar),)
        members = (self.member(index) for index in range(self.length or len(self.members)))
        return tuple((start + offset, name) for start, member in members for offset, name in member.leaves)

    @functools.cached_property
    def element(self) -> str:
        """Of a scalar or a vector."""
        return self.scalar or self.members[0].element

    def member(self, index: int) -> tuple[int, Type]:
        """Its offset and its type."""
        if self.length:
            return index * self.members[0].size_bytes, self.members[0]
        return self.offsets[index], self.members[index]


class Global(NamedTuple):
    """A constant or a variable. The operands are those after its type and its id."""

    opcode: int
    type: Type
    operands: tuple[int, ...]
    type_id: int


@dataclass
class Body:
    result: Type
    parameters: list[tuple[int, Type]] = field(default_factory=list)
    #: By label, the entry first.
    blocks: dict[int, list[Instruction]] = field(default_factory=dict)


class Module:
    def __init__(self, spirv: bytes) -> None:
        parsed = read_spirv(spirv)
        self.entry_points = {entry.name: entry.id for entry in parsed.entry_points}
        self.imports = {number: name for name, number in parsed.imports.items()}
        #: File names, and the names of extended instruction sets.
        self.strings: dict[int, str] = {}
        self.decorations: dict[tuple[int, int], tuple[int, ...]] = {}
        self.types: dict[int, Type] = {}
        self.globals: dict[int, Global] = {}
        self.functions: dict[int, Body] = {}
        first = next(at for at, (opcode, _) in enumerate(parsed.instructions) if opcode == Op.FUNCTION)
        for opcode, operands in parsed.instructions[:first]:
            self._declare(opcode, operands)
        self._read_functions(parsed.instructions[first:])

    def _declare(self, opcode: int, operands: tuple[int, ...]) -> None:
        if opcode == Op.DECORATE:
            self.decorations[operands[0], operands[1]] = operands[2:]
        elif opcode in (Op.STRING, Op.EXT_INST_IMPORT):
            text = array("I", operands[1:]).tobytes().partition(b"\0")[0]
            self.strings[operands[0]] = text.decode(errors="surrogateescape")
        elif Op.TYPE_VOID <= opcode <= Op.TYPE_POINTER:
            self.types[operands[0]] = self._type(opcode, *operands)
        elif opcode == Op.UNDEF or Op.CONSTANT_TRUE <= opcode <= Op.VARIABLE:
            self.globals[operands[1]] = Global(opcode, self.types[operands[0]], operands[2:], operands[0])

    def _type(self, opcode: int, number: int, *operands: int) -> Type:
        if opcode in (Op.TYPE_BOOL, Op.TYPE_INT, Op.TYPE_FLOAT):
            name = _FLOATS.get(operands) if opcode == Op.TYPE_FLOAT else f"i{operands[0] if operands else 1}"
            if name is None or bytes_of(name) > 8:
                raise unsupported(f"{operands[0]}-bit {'floats' if opcode == Op.TYPE_FLOAT else 'integers'}")
            return Type(bytes_of(name), bytes_of(name), name)
        if opcode == Op.TYPE_POINTER:
            return Type(8, 8, "i64", pointee=self.types.get(operands[1], Type()), storage=operands[0])
        if opcode == Op.TYPE_VECTOR:
            member, length = self.types[operands[0]], operands[1]
            size = member.size_bytes << (length - 1).bit_length()
            return Type(size, size, members=(member,), length=length)
        if opcode == Op.TYPE_ARRAY:
            member, length = self.types[operands[0]], self.integer(operands[1])
            return Type(member.size_bytes * length, member.alignment, members=(member,), length=length)
        if opcode == Op.TYPE_STRUCT:
            return _structure(
                [self.types[each] for each in operands], (number, Decoration.C_PACKED) in self.decorations
            )
        return Type()

    def _read_functions(self, instructions: Sequence[Instruction]) -> None:
        body, block = Body(Type()), list[Instruction]()
        function, parameter, label, end = map(int, (Op.FUNCTION, Op.FUNCTION_PARAMETER, Op.LABEL, Op.FUNCTION_END))
        for instruction in instructions:
            opcode, operands = instruction
            if opcode == label:
                block = body.blocks[operands[0]] = []
            elif opcode == function:
                body = self.functions[operands[1]] = Body(self.types[operands[0]])
            elif opcode == parameter:
                body.parameters.append((operands[1], self.types[operands[0]]))
            elif opcode == end:
                block = []
            else:
                block.append(instruction)

    def integer(self, constant: int) -> int:
        """The bits of a scalar constant."""
        return int.from_bytes(self.bytes_of(constant), "little")

    def bytes_of(self, constant: int) -> bytes:
        """A constant as it lies in memory."""
        opcode, kind, operands, _ = self.globals[constant]
        data = bytearray(kind.size_bytes)
        if opcode == Op.CONSTANT:
            return array("I", operands).tobytes()[: kind.size_bytes]
        if opcode == Op.CONSTANT_COMPOSITE:
            for index, part in enumerate(operands):
                start, member = kind.member(index)
                data[start : start + member.size_bytes] = self.bytes_of(part)
        elif opcode == Op.CONSTANT_TRUE:
            data[0] = 1
        elif opcode not in (Op.CONSTANT_FALSE, Op.CONSTANT_NULL, Op.UNDEF):
            raise unsupported("a table of addresses")
        return bytes(data)


def _structure(members: Sequence[Type], is_packed: bool) -> Type:
    offsets, end = [], 0
    for member in members:
        offsets.append(end if is_packed else end + -end % member.alignment)
        end = offsets[-1] + member.size_bytes
    alignment = 1 if is_packed else max((member.alignment for member in members), default=1)
    return Type(end + -end % alignment, alignment, members=tuple(members), offsets=tuple(offsets))
