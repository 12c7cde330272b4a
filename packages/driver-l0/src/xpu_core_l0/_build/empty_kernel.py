"""The SPIR-V of a kernel that does nothing, for probing the compiler. Enums follow the Khronos grammar."""

import struct
from enum import IntEnum


class Op(IntEnum):
    MEMORY_MODEL = 14
    ENTRY_POINT = 15
    CAPABILITY = 17
    TYPE_VOID = 19
    TYPE_FUNCTION = 33
    FUNCTION = 54
    FUNCTION_END = 56
    LABEL = 248
    RETURN = 253


class Capability(IntEnum):
    ADDRESSES = 4
    KERNEL = 6


class AddressingModel(IntEnum):
    PHYSICAL64 = 2


class MemoryModel(IntEnum):
    OPENCL = 2


class ExecutionModel(IntEnum):
    KERNEL = 6


_MAGIC, _VERSION_1_0 = 0x07230203, 0x10000
_KERNEL, _VOID, _SIGNATURE, _ENTRY, _ID_BOUND = range(1, 6)

EMPTY_KERNEL = struct.pack("<5I", _MAGIC, _VERSION_1_0, 0, _ID_BOUND, 0) + b"".join(
    struct.pack(f"<2H{len(operands)}I", opcode, 1 + len(operands), *operands)
    for opcode, *operands in (
        (Op.CAPABILITY, Capability.ADDRESSES),
        (Op.CAPABILITY, Capability.KERNEL),
        (Op.MEMORY_MODEL, AddressingModel.PHYSICAL64, MemoryModel.OPENCL),
        (Op.ENTRY_POINT, ExecutionModel.KERNEL, _KERNEL, ord("k")),
        (Op.TYPE_VOID, _VOID),
        (Op.TYPE_FUNCTION, _SIGNATURE, _VOID),
        (Op.FUNCTION, _VOID, _KERNEL, 0, _SIGNATURE),
        (Op.LABEL, _ENTRY),
        (Op.RETURN,),
        (Op.FUNCTION_END,),
    )
)
