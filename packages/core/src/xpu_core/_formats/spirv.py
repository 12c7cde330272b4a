"""Reads a SPIR-V module's entry points, capabilities and imports. Enums follow the Khronos grammar."""

from __future__ import annotations

import itertools
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from xpu_core._model.errors import FormatError

MAGIC = b"\x03\x02\x23\x07"
MAX_BYTES = 256 << 20
MAX_INSTRUCTIONS = 1 << 21
_HEADER_WORDS = 5


class Op(IntEnum):
    EXTENSION = 10
    ENTRY_POINT = 15
    EXECUTION_MODE = 16
    CAPABILITY = 17
    TYPE_BOOL = 20
    TYPE_INT = 21
    TYPE_FLOAT = 22
    TYPE_POINTER = 32
    FUNCTION = 54
    FUNCTION_PARAMETER = 55
    FUNCTION_END = 56
    DECORATE = 71


class Capability(IntEnum):
    FLOAT64 = 10


class ExecutionMode(IntEnum):
    SUBGROUP_SIZE = 35


class StorageClass(IntEnum):
    WORKGROUP = 4


class Decoration(IntEnum):
    LINKAGE_ATTRIBUTES = 41


class LinkageType(IntEnum):
    IMPORT = 1


_SUMMARISED = frozenset(Op)


class Instruction(NamedTuple):
    opcode: int
    operands: tuple[int, ...]


class SpirvParam(NamedTuple):
    kind: str  # "ptr", "local", "bool", "int", "float" or "other"
    size_bytes: int


@dataclass(frozen=True)
class EntryPoint:
    name: str
    id: int
    params: tuple[SpirvParam, ...]
    sub_group_size: int | None


@dataclass(frozen=True)
class SpirvModule:
    version: str
    header: tuple[int, ...]
    instructions: tuple[Instruction, ...]
    capabilities: frozenset[int]
    extensions: tuple[str, ...]
    #: The ids of functions and variables that a linker must supply, by name.
    imports: dict[str, int]
    entry_points: tuple[EntryPoint, ...]

    @property
    def uses_fp64(self) -> bool:
        return Capability.FLOAT64 in self.capabilities


def read_spirv(data: bytes) -> SpirvModule:
    """Parse a SPIR-V module of at most 256 MiB and 2**21 instructions. Raises `FormatError` if it is damaged."""
    if len(data) > MAX_BYTES:
        raise FormatError(f"The SPIR-V module has {len(data)} bytes; the limit is {MAX_BYTES}")
    if data[:4] != MAGIC or len(data) % 4 or len(data) < 4 * _HEADER_WORDS:
        raise FormatError("Not a SPIR-V module: it must begin with the magic number and hold whole 32-bit words")
    words = array("I", data)
    if words[-1] != 1 << 16 | Op.FUNCTION_END:
        raise FormatError("Truncated SPIR-V: the module does not end with a whole function")
    try:
        return _summarise(words, _starts(words))
    except (IndexError, KeyError):
        raise FormatError("Damaged SPIR-V: an instruction lacks an operand or names an id that is not there") from None


def _starts(words: Sequence[int]) -> list[int]:
    """Where each instruction starts, and where the last ends."""
    starts, at, end = [_HEADER_WORDS], _HEADER_WORDS, len(words)
    for _ in range(MAX_INSTRUCTIONS):
        if at == end:
            return starts
        if not at < (following := at + (words[at] >> 16)) <= end:
            raise FormatError(f"Damaged SPIR-V: the instruction at byte {4 * at} has an impossible length")
        starts.append(at := following)
    raise FormatError(f"The SPIR-V module has more instructions than the limit, {MAX_INSTRUCTIONS}")


def _text(words: Sequence[int]) -> str:
    return array("I", words).tobytes().partition(b"\0")[0].decode(errors="replace")


def _summarise(words: Sequence[int], starts: Sequence[int]) -> SpirvModule:
    """Collect the module's facts. The instruction tuples are costly, so they are built last, after every check."""
    header, spans = tuple(words[:_HEADER_WORDS]), list(itertools.pairwise(starts))
    if not spans or words[spans[-1][0]] & 0xFFFF != Op.FUNCTION_END:
        raise FormatError("Truncated SPIR-V: the module does not end with a whole function")
    capabilities, extensions, imports, entry_names, sub_group_sizes = set(), [], {}, {}, {}
    types: dict[int, SpirvParam] = {}
    functions: dict[int, list[SpirvParam]] = {}
    params: list[SpirvParam] = []
    for start, end in spans:
        if (opcode := words[start] & 0xFFFF) not in _SUMMARISED:
            continue
        operands = words[start + 1 : end]
        if opcode == Op.CAPABILITY:
            capabilities.add(operands[0])
        elif opcode == Op.EXTENSION:
            extensions.append(_text(operands))
        elif opcode == Op.ENTRY_POINT:
            entry_names[operands[1]] = _text(operands[2:])
        elif opcode == Op.EXECUTION_MODE and operands[1] == ExecutionMode.SUBGROUP_SIZE:
            sub_group_sizes[operands[0]] = operands[2]
        elif (
            opcode == Op.DECORATE
            and operands[1] == Decoration.LINKAGE_ATTRIBUTES
            and operands[-1] == LinkageType.IMPORT
        ):
            imports[_text(operands[2:])] = operands[0]
        elif opcode == Op.TYPE_BOOL:
            types[operands[0]] = SpirvParam("bool", 1)
        elif opcode in (Op.TYPE_INT, Op.TYPE_FLOAT):
            types[operands[0]] = SpirvParam("int" if opcode == Op.TYPE_INT else "float", operands[1] // 8)
        elif opcode == Op.TYPE_POINTER:
            types[operands[0]] = SpirvParam("local" if operands[1] == StorageClass.WORKGROUP else "ptr", 8)
        elif opcode == Op.FUNCTION:
            params = functions[operands[1]] = []
        elif opcode == Op.FUNCTION_PARAMETER:
            params.append(types.get(operands[0], SpirvParam("other", 0)))
    entry_points = [
        EntryPoint(name, id_, tuple(functions[id_]), sub_group_sizes.get(id_)) for id_, name in entry_names.items()
    ]
    return SpirvModule(
        version=f"{header[1] >> 16 & 0xFF}.{header[1] >> 8 & 0xFF}",
        header=header,
        instructions=tuple(Instruction(words[at] & 0xFFFF, tuple(words[at + 1 : end])) for at, end in spans),
        capabilities=frozenset(capabilities),
        extensions=tuple(extensions),
        imports=imports,
        entry_points=tuple(entry_points),
    )
