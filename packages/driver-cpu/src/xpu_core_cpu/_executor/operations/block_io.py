"""2D block loads, stores and prefetches, after SPV_INTEL_2d_block_io.

The inputs are the origin, the surface's base, width, height and pitch, and the block's x and y. A block lies in its
registers as a matrix does. Outside the surface, a load gives zeros and a store does nothing.
"""

from __future__ import annotations

from collections.abc import Iterator

from llvmlite import ir

from xpu_core_cpu._executor import staging
from xpu_core_cpu._executor.binary import Block
from xpu_core_cpu._executor.operations import watching
from xpu_core_cpu._executor.operations.matrix import as_array, from_array
from xpu_core_cpu._executor.operations.operands import Operation
from xpu_core_cpu._executor.staging import (
    I8,
    I32,
    I64,
    Record,
    Value,
    count,
    load,
    maximum,
    minimum,
    store,
    vector,
    when,
)
from xpu_core_cpu._executor.state import Access, Watch

_SURFACE_INPUTS = 7


class _Surface:
    """The rectangle of memory that a block lies in. Widths are in bytes."""

    def __init__(self, op: Operation, block: Block) -> None:
        self._block = block
        self.origin, base = op.inputs[0].first("i32"), op.inputs[1].first("i64")
        width, height, pitch, x, self._y = (
            each.first("i32").to(I64, signed=True) for each in op.inputs[2:_SURFACE_INPUTS]
        )
        if op.is_watched:
            note = Record(Watch, op.launch.watch).note_block
            operands = op.immediates[0], self.origin, base, width, height, pitch, x, _is_whole_warp(op)
            staging.call_at(note, op.warp.address, *operands)
        # The instruction ignores the low bits of the base, and holds each size minus one in 24 bits.
        self._base, self._left = base & -op.launch.block_alignment, x * block.element_bytes
        width, self._height, self._pitch = ((size - 1 & 0xFF_FFFF) + 1 for size in (width, height, pitch))
        self._width = width & -block.element_bytes

    def rows(self) -> Iterator[tuple[Value, Value, Value]]:
        """A loop over the part of each row that is inside: its address, its offset in the blocks, and its bytes."""
        block = self._block
        for number in count(0, block.number):
            left = self._left + number * block.row_bytes
            first, end = maximum(left, 0), minimum(left + block.row_bytes, self._width)
            with when(first < end):
                for row in count(maximum(-self._y, 0), minimum(self._height - self._y, block.height)):
                    offset = (number * block.padded_height + row) * block.padded_width * block.element_bytes
                    yield self._base + (self._y + row) * self._pitch + first, offset + first - left, end - first


def _is_whole_warp(op: Operation) -> Value:
    agreeing = op.active
    for register, kind in zip(op.inputs[1:_SURFACE_INPUTS], ["i64", *["i32"] * 5], strict=True):
        agreeing &= register.read(kind).equals(register.first(kind)).as_mask()
    return agreeing.equals(op.all_lanes)


def _copy_row(target: Value, source: Value, size: Value, block: Block) -> None:
    with staging.either(size.equals(block.row_bytes)) as (whole, cut):
        with whole:
            store(target, load(source, vector(I8, block.row_bytes)))
        with cut:
            staging.copy_bytes(target, source, size)


def _rearranged(rows: Value, block: Block, size: int) -> Value:
    """Transposed, or packed (VNNI), with the elements of neighbouring rows in one 32-bit word."""
    result, unit = staging.stack_bytes(size), block.element_bytes
    staging.clear_bytes(result, size)
    element, width, height = ir.IntType(8 * unit), block.padded_width, block.padded_height
    for start in count(0, block.padded_bytes, width * height * unit):
        if block.arrangement == "transposed":
            for row in count(0, height):
                for column in range(width):
                    value = load(rows + start + (row * width + column) * unit, element)
                    store(result + start + (row + column * height) * unit, value)
        else:
            for offset in count(start, start + width * height * unit, 4 * width):
                parts = [load(rows + offset + at * width * unit, vector(element, width)) for at in range(4 // unit)]
                words = parts[0].to(I32)
                for at, part in enumerate(parts[1:], 1):
                    words |= part.to(I32) << at * 8 * unit
                store(result + offset, words)
    return result


def block_load(op: Operation, kind: str, *shape: object) -> None:
    block = Block._make(shape)
    size = max(block.padded_bytes, len(op.outputs) * op.lanes * int(kind[1:]) // 8)
    surface, rows = _Surface(op, block), staging.stack_bytes(size)
    staging.clear_bytes(rows, size)
    for address, offset, length in surface.rows():
        answer = staging.integer(watching.Answer.ADMITTED)
        if op.is_watched:
            answer = watching.ask(op, surface.origin, address, length, Access.LOAD, 0)
        with when(answer):
            _copy_row(rows + offset, address, length, block)
        with when(answer & watching.Answer.CORRUPTED):
            for byte in count(rows + offset, rows + offset + length):
                store(byte, load(byte, I8) ^ watching.CORRUPTIONS[0] % 256)
    from_array(op, rows if block.arrangement == "rows" else _rearranged(rows, block, size), kind)


def block_store(op: Operation, kind: str, *shape: object) -> None:
    block = Block._make(shape)
    surface, rows = _Surface(op, block), as_array(op, op.inputs[_SURFACE_INPUTS:], kind)
    for address, offset, length in surface.rows():
        answer = staging.integer(watching.Answer.ADMITTED)
        if op.is_watched:
            answer = watching.ask(op, surface.origin, address, length, Access.STORE, rows + offset)
        with when(answer):
            _copy_row(address, rows + offset, length, block)


def block_prefetch(op: Operation, kind: str, *shape: object) -> None:
    """It moves no data, but a monitor still learns of its surface."""
    _Surface(op, Block._make(shape))


OPERATIONS = (block_load, block_store, block_prefetch)
