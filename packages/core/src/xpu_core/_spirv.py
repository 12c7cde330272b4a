"""A reader for what xpu-core needs to know of a SPIR-V module. Numbers are those of the Khronos specification."""

from __future__ import annotations

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from xpu_core._errors import FormatError

MAGIC = b"\x03\x02\x23\x07"
MAX_BYTES = 256 << 20
_HEADER_WORDS = 5

_OP_EXTENSION, _OP_ENTRY_POINT, _OP_EXECUTION_MODE, _OP_CAPABILITY = 10, 15, 16, 17
_OP_TYPE_BOOL, _OP_TYPE_INT, _OP_TYPE_FLOAT, _OP_TYPE_POINTER = 20, 21, 22, 32
_OP_FUNCTION, _OP_FUNCTION_PARAMETER, _OP_FUNCTION_END, _OP_DECORATE = 54, 55, 56, 71
_MODE_SUBGROUP_SIZE = 35
_STORAGE_WORKGROUP = 4
_DECORATION_LINKAGE, _LINKAGE_IMPORT = 41, 1
_CAPABILITY_FLOAT64 = 10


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
        return _CAPABILITY_FLOAT64 in self.capabilities


def read_spirv(data: bytes) -> SpirvModule:
    """Parse a SPIR-V module of at most 256 MiB. Raises `FormatError` if it is damaged."""
    if len(data) > MAX_BYTES:
        raise FormatError(f"The SPIR-V module has {len(data)} bytes; the limit is {MAX_BYTES}")
    if data[:4] != MAGIC or len(data) % 4 or len(data) < 4 * _HEADER_WORDS:
        raise FormatError("Not a SPIR-V module: it must begin with the magic number and hold whole 32-bit words")
    words = array("I", data)
    try:
        return _summarise(tuple(words[:_HEADER_WORDS]), tuple(_split(words)))
    except (IndexError, KeyError):
        raise FormatError("Damaged SPIR-V: an instruction lacks an operand or names an id that is not there") from None


def _split(words: Sequence[int]) -> Iterator[Instruction]:
    at = _HEADER_WORDS
    while at < len(words):
        end = at + (words[at] >> 16)
        if not at < end <= len(words):
            raise FormatError(f"Damaged SPIR-V: the instruction at byte {4 * at} has an impossible length")
        yield Instruction(words[at] & 0xFFFF, tuple(words[at + 1 : end]))
        at = end


def _text(words: Sequence[int]) -> str:
    return array("I", words).tobytes().partition(b"\0")[0].decode(errors="replace")


def _summarise(header: tuple[int, ...], instructions: tuple[Instruction, ...]) -> SpirvModule:
    if not instructions or instructions[-1].opcode != _OP_FUNCTION_END:
        raise FormatError("Truncated SPIR-V: the module does not end with a whole function")
    capabilities, extensions, imports, entry_names, sub_group_sizes = set(), [], {}, {}, {}
    types: dict[int, SpirvParam] = {}
    functions: dict[int, list[SpirvParam]] = {}
    params: list[SpirvParam] = []
    for opcode, operands in instructions:
        if opcode == _OP_CAPABILITY:
            capabilities.add(operands[0])
        elif opcode == _OP_EXTENSION:
            extensions.append(_text(operands))
        elif opcode == _OP_ENTRY_POINT:
            entry_names[operands[1]] = _text(operands[2:])
        elif opcode == _OP_EXECUTION_MODE and operands[1] == _MODE_SUBGROUP_SIZE:
            sub_group_sizes[operands[0]] = operands[2]
        elif opcode == _OP_DECORATE and operands[1] == _DECORATION_LINKAGE and operands[-1] == _LINKAGE_IMPORT:
            imports[_text(operands[2:])] = operands[0]
        elif opcode == _OP_TYPE_BOOL:
            types[operands[0]] = SpirvParam("bool", 1)
        elif opcode in (_OP_TYPE_INT, _OP_TYPE_FLOAT):
            types[operands[0]] = SpirvParam("int" if opcode == _OP_TYPE_INT else "float", operands[1] // 8)
        elif opcode == _OP_TYPE_POINTER:
            types[operands[0]] = SpirvParam("local" if operands[1] == _STORAGE_WORKGROUP else "ptr", 8)
        elif opcode == _OP_FUNCTION:
            params = functions[operands[1]] = []
        elif opcode == _OP_FUNCTION_PARAMETER:
            params.append(types.get(operands[0], SpirvParam("other", 0)))
    return SpirvModule(
        version=f"{header[1] >> 16 & 0xFF}.{header[1] >> 8 & 0xFF}",
        header=header,
        instructions=instructions,
        capabilities=frozenset(capabilities),
        extensions=tuple(extensions),
        imports=imports,
        entry_points=tuple(
            EntryPoint(name, id_, tuple(functions[id_]), sub_group_sizes.get(id_)) for id_, name in entry_names.items()
        ),
    )
