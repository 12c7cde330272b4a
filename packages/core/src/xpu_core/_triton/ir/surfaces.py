"""The block pointers and descriptors of a kernel, with what can be proved of their shapes, strides and offsets."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field

from xpu_core._model.block_io import CACHE_LINE, BlockAccess
from xpu_core._triton.ir.congruences import MAKERS, Congruence, Fact, element_bytes, operand_facts
from xpu_core._triton.ir.parser import Operation, functions_of, parse

#: The operations that take a surface and then an offset for each axis.
_TAKE_OFFSETS = ("tt.advance", "tt.descriptor_load", "tt.descriptor_store")
PADS_WITH_NAN = "padding = 2"


@dataclass(eq=False)
class Surface:
    """A tensor in memory, as `maker` describes it."""

    maker: Operation
    base: Congruence
    shape: list[Congruence]
    strides: list[Congruence]
    #: The operations that may take it, each with the offsets that it gives, if any.
    uses: dict[Operation, list[Fact]] = field(default_factory=dict)

    @property
    def element_bytes(self) -> int:
        return element_bytes(self.maker.text.rpartition(":")[2])

    @property
    def column_axis(self) -> int | None:
        """The axis along which it is contiguous."""
        return next((axis for axis in reversed(range(len(self.shape))) if self.strides[axis].constant == 1), None)

    @property
    def row_axis(self) -> int | None:
        """None unless its last two axes form a matrix that is row-major or column-major."""
        others = [axis for axis in range(len(self.shape))[-2:] if axis != self.column_axis]
        return others[0] if len(others) == 1 and len(self.shape) > 1 else None

    def edge_alignment(self, most: int) -> int:
        """The bytes, up to `most`, that are proved to divide its width and each of its column offsets."""
        if (axis := self.column_axis) is None:
            return most
        columns = self.shape[axis], *(offsets[axis].number for offsets in self.uses.values() if offsets)
        edges = [column * self.element_bytes for column in columns]
        return math.gcd(most, *(number for edge in edges for number in (edge.remainder, edge.modulus)))

    def allows_blocks(self) -> bool:
        """Whether 2D block instructions can serve it.

        Its alignments must be proved. Of its limits, those that constants do not break are left to the check.
        """
        rows, columns, size = self.row_axis, self.column_axis, self.element_bytes
        if rows is None or columns is None:
            return False
        multiples = BlockAccess(element_bytes=size).multiples()
        word, width, pitch = multiples["width"], self.shape[columns] * size, self.strides[rows] * size
        if self.edge_alignment(word) < word or not pitch.is_multiple_of(multiples["pitch"]):
            return False
        # Triton rounds the base down to a cache line, and adds the difference to the width and the column.
        if size < word and not self.base.is_multiple_of(word):
            return False
        excess = self.base.remainder % CACHE_LINE if self.base.modulus % CACHE_LINE == 0 else 0
        widths = [None] if width.constant is None else [width.constant, width.constant + excess]
        height = self.shape[rows].constant
        accesses = (BlockAccess(element_bytes=size, width=each, height=height, pitch=pitch.constant) for each in widths)
        return not any(access.broken_rule() for access in accesses) and self._is_padded_rightly(columns)

    def _is_padded_rightly(self, columns: int) -> bool:
        """The hardware pads rows and columns with zeros. These are the cases in which Triton relies on it for more."""
        block = [int(length) for length in re.findall(r"(\d+)x", self.maker.text.rpartition(":")[2])]
        if not all(length.is_multiple_of(each) for length, each in zip(self.shape[:-2], block, strict=False)):
            return False
        for use, offsets in self.uses.items():
            # Triton 3.3 leaves the zeros where NaN is asked for, and where one row is to be broadcast over a product.
            if use.name == "tt.load" and (PADS_WITH_NAN in use.text or 1 in block[-2:]):
                return False
            if offsets and offsets[columns].may_be_negative:
                return False  # the columns before the first may be the rounding of the base
        return True


def surfaces_of(ir: str) -> list[Surface]:
    surfaces: dict[Operation, Surface] = {}
    for function in functions_of(parse(ir)) if "tt.make_tensor_" in ir else ():
        facts = operand_facts(function)
        for maker in (operation for operation in facts if operation.name in MAKERS):
            rank, (base, *rest) = maker.text.partition("]")[0].count(","), (fact.number for fact in facts[maker])
            uses = {maker: facts[maker][1 + 2 * rank :]}
            surfaces[maker] = Surface(maker, base, rest[:rank], rest[rank : 2 * rank], uses)
        for operation, operands in facts.items():
            for maker in operands[0].makers if operands else ():
                offsets = operands[1 : 1 + len(surfaces[maker].shape)] if operation.name in _TAKE_OFFSETS else []
                surfaces[maker].uses[operation] = offsets
    return list(surfaces.values())
