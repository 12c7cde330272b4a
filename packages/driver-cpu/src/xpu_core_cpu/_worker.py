"""Builds for the CPU. This runs in a worker, as the runtime's compiler can abort."""

from __future__ import annotations

import functools
from typing import Any

from xpu_core_cpu._asserts import trap_asserts
from xpu_core_cpu._module import Module, Op, words_of
from xpu_core_cpu._opencl import OpenCl
from xpu_core_cpu._sub_groups import lower_sub_groups

_MODE_MAX_WORKGROUP_SIZE = 5893
_KERNEL_ATTRIBUTES = ((Op.CAPABILITY, (5892,)), (Op.EXTENSION, words_of("SPV_INTEL_kernel_attributes")))

_opencl = functools.cache(OpenCl)


def build(arguments: dict[str, Any], spirv: bytes) -> tuple[None, bytes]:
    """The binary is one byte, 1 if the kernel takes the assert slots, and then the runtime's own."""
    module = Module(spirv)
    _drop_kernel_attributes(module)
    lower_sub_groups(module, arguments["num_warps"], arguments["lanes"])
    has_asserts = trap_asserts(module)
    return None, bytes([has_asserts]) + _opencl().compile(module.to_bytes(), arguments["name"], arguments["flags"])


def _drop_kernel_attributes(module: Module) -> None:
    """The runtime rejects this extension, which only states the largest work-group."""
    module.declarations = [
        (opcode, operands)
        for opcode, operands in module.declarations
        if (opcode, operands) not in _KERNEL_ATTRIBUTES
        and not (opcode == Op.EXECUTION_MODE and operands[1] == _MODE_MAX_WORKGROUP_SIZE)
    ]
