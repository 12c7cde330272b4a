"""A kernel as register code: what the translator makes, the cache keeps, and a launcher loads."""

from __future__ import annotations

import hashlib
import itertools
import json
import zlib
from dataclasses import dataclass
from typing import Any, NamedTuple


def bytes_of(kind: str) -> int:
    """The room that one value of a type such as `f16` or `i4` takes."""
    return 1 << max(int(kind.lstrip("bfi")) - 1 >> 3, 0).bit_length()


class Form(NamedTuple):
    """A kind of operation. Each form is one function of machine code."""

    name: str
    #: The arguments of the function that stages it, such as types.
    details: tuple[Any, ...]
    #: 1 if the result is uniform.
    lanes: int
    immediates: int
    outputs: int
    #: A letter for each: `u` if it is uniform, and `v` if it varies by lane.
    inputs: str
    #: Whether it asks a monitor before it touches memory.
    is_watched: bool = False

    @property
    def symbol(self) -> str:
        return f"{self.name}.{hashlib.sha256(repr(self).encode()).hexdigest()[:24]}"


class Block(NamedTuple):
    """The shape of a 2D block access: `number` blocks side by side, each of `height` rows of `width` elements."""

    element_bytes: int
    width: int
    height: int
    number: int
    #: `rows`, `transposed` or `packed`.
    arrangement: str

    @property
    def row_bytes(self) -> int:
        return self.width * self.element_bytes

    @property
    def padded_width(self) -> int:
        return self.width if self.arrangement == "transposed" else 1 << (self.width - 1).bit_length()

    @property
    def padded_height(self) -> int:
        if self.arrangement == "packed":
            return self.height + -self.height % (4 // self.element_bytes)
        return 1 << (self.height - 1).bit_length() if self.arrangement == "transposed" else self.height

    @property
    def padded_bytes(self) -> int:
        return self.number * self.padded_height * self.padded_width * self.element_bytes


class Site(NamedTuple):
    """The accesses of one kind at one place in the source. LLVM drops the line of one that it has merged with others.

    `regions` are those that it may reach. With N arguments, they are the arguments' numbers, then N for an address of
    unknown origin, and N + 1 for local memory.
    """

    file: str
    line: int
    column: int
    access: int
    regions: tuple[int, ...]
    smallest_bytes: int
    block: Block | None = None


@dataclass(frozen=True, kw_only=True)
class Binary:
    code: bytes
    #: The first word of an operation is eight times the index of its form.
    forms: list[Form]
    #: The registers that hold constants. They follow those of the arguments.
    presets: bytes
    #: The module's constant variables, such as tables and strings.
    constants: bytes
    sites: list[Site]
    operations: int
    register_bytes: int
    private_bytes: int
    local_bytes: int
    has_barriers: bool
    #: The object code of the scheduler, and then of each form.
    objects: list[bytes]

    def to_bytes(self) -> bytes:
        fields = dict(vars(self))
        parts = [fields.pop("code"), fields.pop("presets"), fields.pop("constants"), *fields.pop("objects")]
        header = json.dumps([fields, [len(part) for part in parts]]).encode()
        return zlib.compress(b"".join([header, b"\n", *parts]), 1)

    @classmethod
    def from_bytes(cls, data: bytes) -> Binary:
        header, _, rest = zlib.decompress(data).partition(b"\n")
        fields, sizes = json.loads(header)
        spans = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        code, presets, constants, *objects = (rest[start:end] for start, end in spans)
        fields["forms"] = [Form(name, tuple(details), *others) for name, details, *others in fields["forms"]]
        fields["sites"] = [
            Site._make([*place, tuple(regions), size, block and Block(*block)])
            for *place, regions, size, block in fields["sites"]
        ]
        return cls(code=code, presets=presets, constants=constants, objects=objects, **fields)
