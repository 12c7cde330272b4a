"""Rules for matrix products and 2D block IO, in the three spellings that Triton has for them.

Those are SPIR-V's own instructions, OpenCL's `intel_sub_group_` functions, and the Intel compiler's GenISA intrinsics.
"""

from __future__ import annotations

import functools
import re

from xpu_core_cpu._executor.binary import Block, bytes_of
from xpu_core_cpu._executor.state import Access
from xpu_core_cpu._translator import memory
from xpu_core_cpu._translator.code import Registers, as_bits
from xpu_core_cpu._translator.codes import Op, StorageClass
from xpu_core_cpu._translator.functions import Function, Rule, with_result
from xpu_core_cpu._translator.module import Type, unsupported

#: The bit of "Matrix Multiply Accumulate Operands" that gives A this element type. The next bit gives it to B.
_ELEMENT_FLAGS = {0x10: "8", 0x40: "4", 0x100: "tf32", 0x400: "f16", 0x1000: "bf16", 0x4000: "e4m3", 0x10000: "e5m2"}
_A_IS_SIGNED, _C_IS_BFLOAT16 = 0x1, 0x4
_ROW_BYTES = 32
_ACCESSES = {"read": Access.LOAD, "write": Access.STORE, "prefetch": Access.PREFETCH}

MATRIX_MAD = re.compile(r"intel_sub_group_(\w+?)_(\w+?)_matrix_mad_k")
BLOCK_FUNCTION = re.compile(r"intel_sub_group_2d_block_([a-z]+)_(?:(transform|transpose)_)?(\d+)b_(\d+)r(\d+)x(\d+)c")
BLOCK_INTRINSIC = re.compile(r"llvm\.genx\.GenISA\.LSC2DBlock(Read|Write|Prefetch)\.")


def _multiply(function: Function, elements: tuple[str, str], c_kind: str, a: int, b: int, c: int) -> Registers:
    code, a_kind, c_count = function.code, as_bits(function.types[a].element), len(function.values[c])
    left = code.varying(function.values[a], a_kind)
    right = code.varying(code.repack(function.values[b], function.types[b].element, "i32"), "i32")
    columns = len(right) * code.lanes * 4 // _ROW_BYTES
    rows = c_count * code.lanes // columns
    # Lanes may have more of A than its rows need, as for a single row of tf32.
    if columns not in (8, 16) or not 1 <= rows <= 8 or len(left) * code.lanes * bytes_of(a_kind) < rows * _ROW_BYTES:
        raise unsupported(f"a matrix product of {rows} rows and {columns} columns in a warp of {code.lanes} lanes")
    outputs, inputs = code.registers(c_kind, c_count), left + right + code.varying(function.values[c], c_kind)
    code.emit(("matrix_multiply", *elements, c_kind, a_kind, len(left)), (), outputs, inputs)
    return outputs


def _multiply_accumulate(function: Function, result: Type, k: int, a: int, b: int, c: int, flags: int = 0) -> Registers:
    def element(flags: int) -> str:
        name = next((name for bit, name in _ELEMENT_FLAGS.items() if flags & bit), None)
        if name is None:
            raise unsupported(f"a matrix product with the operands {flags:#x}")
        return ("s" if flags & _A_IS_SIGNED else "u") + name if name.isdecimal() else name

    c_kind = "bf16" if flags & _C_IS_BFLOAT16 else result.element
    return _multiply(function, (element(flags), element(flags >> 1)), c_kind, a, b, c)


def matrix_mad(name: re.Match[str], function: Function, result: Type, a: int, b: int, c: int) -> Registers:
    elements = name[1].replace("i", "s"), name[2].replace("i", "s")
    return _multiply(function, elements, "bf16" if result.element == "i16" else result.element, a, b, c)


def _access(
    function: Function, access: Access, block: Block, surface: Registers, kind: str, count: int, values: Registers = ()
) -> Registers:
    """`surface` is the base, width, height, pitch, x and y. A lane has `count` values of type `kind`."""
    code, kind = function.code, as_bits(kind)
    use = memory.Use(function.place, access, block.element_bytes, StorageClass.CROSS_WORKGROUP, block)
    outputs = code.registers(kind, count if access == Access.LOAD else 0)
    inputs = (surface[0], *surface, *code.varying(values, kind))
    code.emit((f"block_{access.name.lower()}", kind, *block), (use,), outputs, inputs)
    return outputs


def _through_pointer(function: Function, access: Access, block: Block, surface: tuple[int, ...], data: int) -> None:
    """A lane's values are in its private memory. Where a row is wider than the warp, it has neighbouring elements.

    A transposed block is the exception: Intel's compiler hands it out element by element, and Triton relies on that.
    """
    lanes = function.code.lanes
    unit = 4 if block.arrangement == "packed" else block.element_bytes
    if block.arrangement != "transposed":
        unit *= max(block.padded_width // lanes, 1)
    kind, count = f"i{8 * unit}", max(block.padded_bytes // (unit * lanes), 1)
    registers = sum((function.values[each] for each in surface), ())
    values = (
        memory.load(function, function.one(data), StorageClass.FUNCTION, kind, count) if access == Access.STORE else ()
    )
    if loaded := _access(function, access, block, registers, kind, count, values):
        memory.store(function, function.one(data), StorageClass.FUNCTION, kind, loaded)


def _block_instruction(access: Access, arrangement: str, function: Function, *operands: int) -> None:
    size, width, height, number = map(function.module.integer, operands[:4])
    surface, data = (operands[5:10], operands[4]) if access == Access.STORE else (operands[4:9], operands[-1])
    _through_pointer(function, access, Block(size, width, height, number, arrangement), surface, data)


def block_function(name: re.Match[str], function: Function, result: Type, *arguments: int) -> Registers:
    bits, height, width, number = map(int, name.groups()[2:])
    arrangement = {None: "rows", "transform": "packed", "transpose": "transposed"}[name[2]]
    block = Block(bits // 8, width, height, number, arrangement)
    _through_pointer(function, _ACCESSES[name[1]], block, arguments[:5], arguments[-1])
    return ()


def block_intrinsic(name: re.Match[str], function: Function, result: Type, *arguments: int) -> Registers:
    """It takes the width, the height and the pitch minus one, and a lane's values are a vector of any type."""
    code, access = function.code, _ACCESSES[name[1].lower()]
    base, *sizes, x, y = map(function.one, arguments[:6])
    surface = base, *(code.compute("add", "i32", size, code.constant(1)) for size in sizes), x, y
    bits, width, height, number, is_transposed, is_packed = map(function.module.integer, arguments[6:12])
    if is_transposed and is_packed:
        raise unsupported("a 2D block load that is both transposed and packed")
    block = Block(
        bits // 8, width, height, number, "transposed" if is_transposed else "packed" if is_packed else "rows"
    )
    code.made_pointers.add(base)
    if access == Access.STORE:
        data = arguments[13]
        return _access(function, access, block, surface, function.types[data].element, 0, function.values[data])
    return _access(function, access, block, surface, result.element if result.leaves else "i8", len(result.leaves))


RULES: dict[int, Rule] = {
    Op.SUBGROUP_MATRIX_MULTIPLY_ACCUMULATE_INTEL: with_result(_multiply_accumulate),
    Op.SUBGROUP_2D_BLOCK_LOAD_INTEL: functools.partial(_block_instruction, Access.LOAD, "rows"),
    Op.SUBGROUP_2D_BLOCK_LOAD_TRANSFORM_INTEL: functools.partial(_block_instruction, Access.LOAD, "packed"),
    Op.SUBGROUP_2D_BLOCK_LOAD_TRANSPOSE_INTEL: functools.partial(_block_instruction, Access.LOAD, "transposed"),
    Op.SUBGROUP_2D_BLOCK_PREFETCH_INTEL: functools.partial(_block_instruction, Access.PREFETCH, "rows"),
    Op.SUBGROUP_2D_BLOCK_STORE_INTEL: functools.partial(_block_instruction, Access.STORE, "rows"),
}
