"""Triton IR as a tree of operations, regions and blocks, read from MLIR's printed form.

The printer gives each operation one line, with a region's `{` at the end of a line and its `}` at the start of one.
Text that does not keep to that raises `UnreadableError`.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from xpu_core._model.errors import FormatError

VALUE = r"%[\w.$-]+(?:#\d+)?"
_OPERATION = re.compile(r'(?:(?P<results>%[^=]*?) = )?"?(?P<name>[a-z_]\w*(?:\.\w+)*)"?(?P<rest>(?![\w.]).*)')
_STRING = re.compile(r'(?<=[ (\[])"(?:[^"\\]|\\.)*"(?!\()')
_ASSIGNMENT = re.compile(rf"({VALUE}) = ({VALUE})")
_DECLARATION = re.compile(rf"({VALUE}): ([^%]*)")


class UnreadableError(ValueError):
    """The IR has a form or an operation that is not known here."""


@dataclass(eq=False)
class Block:
    label: str = ""
    #: The type of each argument as text, by name. It is empty where the printed form does not give it.
    arguments: dict[str, str] = field(default_factory=dict)
    operations: list[Operation] = field(default_factory=list)


@dataclass(eq=False)
class Operation:
    name: str
    results: list[str]
    operands: list[str]
    #: All that follows the name, with attributes and types but no strings or locations.
    text: str
    regions: list[list[Block]] = field(default_factory=list)
    #: Its source location's alias, such as `#loc7`.
    location: str = ""
    #: The index of its first line in the text.
    line: int = 0

    def walk(self) -> Iterator[Operation]:
        yield self
        for region in self.regions:
            for block in region:
                for operation in block.operations:
                    yield from operation.walk()


#: Its public name.
IrOperation = Operation


def parse(ir: str) -> Operation:
    """Parse a whole module, and return its top-level operation."""
    top = Block()
    open_operations: list[Operation] = []
    for number, raw in enumerate(ir.split("\n")):
        line = _without_locations(_STRING.sub('""', raw.strip())).strip()
        if not line or raw.startswith(("#", "!", "//")):  # aliases and comments
            continue
        if line.startswith(("}", "^")) and not open_operations:
            raise UnreadableError(f"a stray {line[0]}")
        if line.startswith("}"):
            if line.endswith("{"):
                open_operations[-1].regions.append([Block()])
            else:
                open_operations[-1].location = _location(raw)
                open_operations.pop().text += line
        elif line.startswith("^"):
            _start_block(open_operations[-1].regions[-1], line.partition("//")[0])
        else:
            operation = _operation(line)
            operation.location, operation.line = _location(raw), number
            (open_operations[-1].regions[-1][-1] if open_operations else top).operations.append(operation)
            if operation.regions:
                open_operations.append(operation)
    if open_operations or [operation.name for operation in top.operations] != ["module"]:
        raise UnreadableError("no single, whole module")
    return top.operations[0]


def read_ir(ir: str) -> Operation:
    """The module in this text of Triton's IR, with or without layouts. Raises `FormatError` for an unknown form."""
    try:
        return parse(ir)
    except UnreadableError as error:
        raise FormatError(f"Triton's IR for it has {error}, which this version cannot read") from None


def functions_of(module: Operation) -> list[Operation]:
    functions = module.regions[0][0].operations
    for function in functions:
        if function.name != "tt.func" or not function.regions:
            raise UnreadableError(f"the operation {function.name}")
    return functions


def insert_before(ir: str, operations: Iterable[Operation], text: str) -> str:
    """Insert the line `text` before each of `operations`, which were parsed from `ir`, with their locations."""
    lines = ir.split("\n")
    for operation in operations:
        place = f" loc({operation.location})" * bool(operation.location)
        lines[operation.line] = f"{text}{place}\n{lines[operation.line]}"
    return "\n".join(lines)


def _location(line: str) -> str:
    return line.rpartition(" loc(")[2].removesuffix(")") if line.endswith(")") else ""


def _without_locations(line: str) -> str:
    kept, at = [], 0
    while (start := line.find(" loc(", at)) >= 0:
        kept.append(line[at:start])
        depth, at = 1, start + len(" loc(")
        while depth and at < len(line):
            depth += {"(": 1, ")": -1}.get(line[at], 0)
            at += 1
    return "".join([*kept, line[at:]])


def _start_block(region: list[Block], line: str) -> None:
    if region[-1].operations or region[-1].label:
        region.append(Block())
    region[-1].label = re.split(r"[(:]", line)[0]
    region[-1].arguments = dict(_DECLARATION.findall(line))


def _operation(line: str) -> Operation:
    found = _OPERATION.fullmatch(line)
    if found is None:
        raise UnreadableError(f"the line {line[:60]!r}")
    results: list[str] = []
    for name, count in re.findall(rf"({VALUE})(?::(\d+))?", found["results"] or ""):
        results += [f"{name}#{index}" for index in range(int(count))] if count else [name]
    text = found["rest"]
    if not text.endswith("{"):
        return Operation(found["name"], results, re.findall(VALUE, text), text)
    # The first block's arguments are printed here: as `%name: type` by a function, and as `%name = %value` by a loop.
    arguments = dict(_DECLARATION.findall(text)) | {name: "" for name, _ in _ASSIGNMENT.findall(text)}
    operands = [value for value in re.findall(VALUE, text) if value not in arguments]
    return Operation(found["name"], results, operands, text, [[Block(arguments=arguments)]])
