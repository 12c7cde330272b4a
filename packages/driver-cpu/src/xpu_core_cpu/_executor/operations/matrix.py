"""The matrix engine (DPAS), after SPV_INTEL_subgroup_matrix_multiply_accumulate.

The hardware sees a run of registers as one array, and a matrix lies in that array row by row. A row of A, and a column
of B, is eight 32-bit words of packed elements.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from xpu_core_cpu._executor import staging
from xpu_core_cpu._executor.binary import bytes_of
from xpu_core_cpu._executor.operations.arithmetic import narrowed, widened
from xpu_core_cpu._executor.operations.operands import Operation, Register, element_of
from xpu_core_cpu._executor.staging import F16, F32, I16, I32, Value, Variable, count, load, store, vector, where

_DEPTH = 8
#: The columns that are summed at a time, so that all rows' sums stay in the CPU's registers.
_STRIP = 8
_ELEMENT_BITS = {"tf32": 32, "f16": 16, "bf16": 16, "s8": 8, "u8": 8, "e4m3": 8, "e5m2": 8, "s4": 4, "u4": 4}


def as_array(op: Operation, registers: Sequence[Register], kind: str) -> Value:
    """The address of a copy of the registers, one after another."""
    size = op.lanes * bytes_of(kind)
    array = staging.stack_bytes(len(registers) * size)
    for at, register in enumerate(registers):
        store(array + at * size, register.read(kind))
    return array


def from_array(op: Operation, array: Value, kind: str) -> None:
    for at, output in enumerate(op.outputs):
        output.write(load(array + at * op.lanes * bytes_of(kind), vector(element_of(kind), op.lanes)))


def _unpacked(words: Value, element: str, part: int) -> Value:
    """One element of each word, as a float32 or an int32."""
    bits = _ELEMENT_BITS[element]
    on_top = words << 32 - bits * (part + 1) & -(1 << 32 - bits)
    if element[0] in "su":
        return on_top >> 32 - bits if element[0] == "s" else on_top.unsigned_shift(32 - bits)
    if element in ("tf32", "bf16"):
        return (on_top & ~0x1FFF).view(F32)  # the engine drops the bits that tf32 lacks, and does not round
    half = on_top.unsigned_shift(16).to(I16)
    if element != "e4m3":
        return half.view(F16).to(F32)
    scaled = (half & -0x8000 | (half & 0x7F00) >> 1).view(F16).to(F32) * 256.0
    return where((half & 0x7F00).equals(0x7F00), math.nan, scaled)


def matrix_multiply(op: Operation, a_element: str, b_element: str, c_kind: str, a_kind: str, a_count: int) -> None:
    """The inputs are the registers of A, B and C. Products are exact, and are added to C in the order of K.

    A 16-bit result is summed in float32, and rounded once.
    """
    c_count = len(op.outputs)
    a = as_array(op, op.inputs[:a_count], a_kind)
    b = as_array(op, op.inputs[a_count:-c_count], "i32")
    c = as_array(op, op.inputs[-c_count:], c_kind)
    columns = (len(op.inputs) - a_count - c_count) * op.lanes // _DEPTH
    rows, parts = c_count * op.lanes // columns, range(32 // _ELEMENT_BITS[a_element])

    left = staging.stack_bytes(len(parts) * rows * _DEPTH * 4)
    for row in count(0, rows):
        words = load(a + row * _DEPTH * 4, vector(I32, _DEPTH))
        for part in parts:
            store(left + (row + part * rows) * _DEPTH * 4, _unpacked(words, a_element, part))

    for column in count(0, columns, _STRIP):
        places = [c + (column + row * columns) * bytes_of(c_kind) for row in range(rows)]
        sums = [Variable(widened(load(place, vector(element_of(c_kind), _STRIP)), c_kind)) for place in places]
        for word in count(0, _DEPTH):
            words = load(b + (word * columns + column) * 4, vector(I32, _STRIP))
            for part in parts:
                right = _unpacked(words, b_element, part)
                for at, total in enumerate(sums):
                    factor = right.like(load(left + (word + (at + part * rows) * _DEPTH) * 4, right.element))
                    if right.is_float:
                        total.value = staging.intrinsic("fma", factor, right, total.value)
                    else:
                        total.value += factor * right
        for place, total in zip(places, sums, strict=True):
            store(place, narrowed(total.value, c_kind))
    from_array(op, c, c_kind)


OPERATIONS = (matrix_multiply,)
