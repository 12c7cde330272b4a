"""Builds for the CPU. This runs in a worker, as the runtime's compiler can abort."""

from __future__ import annotations

import functools
import importlib.metadata
from typing import Any

from xpu_core_cpu._asserts import trap_asserts
from xpu_core_cpu._codes import Capability, ExecutionMode, Op, OpenClStd
from xpu_core_cpu._module import Module, words_of
from xpu_core_cpu._opencl import OpenCl
from xpu_core_cpu._sub_groups import lower_sub_groups

_KERNEL_ATTRIBUTES = (
    (Op.CAPABILITY, (Capability.KERNEL_ATTRIBUTES_INTEL,)),
    (Op.EXTENSION, words_of("SPV_INTEL_kernel_attributes")),
)

#: Triton's other flags are for the GPU's compiler, and with -cl-opt-disable this runtime aborts.
_EXACT_DIVISION = "-cl-fp32-correctly-rounded-divide-sqrt"

_opencl = functools.cache(OpenCl)


def build(arguments: dict[str, Any], spirv: bytes) -> tuple[None, bytes]:
    """The binary is one byte, 1 if the kernel takes the assert slots, and then the runtime's own."""
    module = Module(spirv)
    _drop_kernel_attributes(module)
    flags = _EXACT_DIVISION * (_replace_exact_functions(module) or _EXACT_DIVISION in arguments["flags"])
    if _builds_lowered_sub_groups():
        lower_sub_groups(module, arguments["num_warps"], arguments["lanes"])
    has_asserts = trap_asserts(module)
    return None, bytes([has_asserts]) + _opencl().compile(module.to_bytes(), arguments["name"], flags)


@functools.cache
def _builds_lowered_sub_groups() -> bool:
    """Runtimes before 2025.2, which PyTorch's xpu builds 2.7 and 2.8 pin, give wrong sums with them."""
    year, update, *_ = importlib.metadata.version("intel-opencl-rt").split(".")
    return (int(year), int(update)) >= (2025, 2)


def _drop_kernel_attributes(module: Module) -> None:
    """The runtime rejects this extension, which only states the largest work-group."""
    module.declarations = [
        (opcode, operands)
        for opcode, operands in module.declarations
        if (opcode, operands) not in _KERNEL_ATTRIBUTES
        and not (opcode == Op.EXECUTION_MODE and operands[1] == ExecutionMode.MAX_WORKGROUP_SIZE_INTEL)
    ]


def _replace_exact_functions(module: Module) -> bool:
    """For `sqrt_rn` and `div_rn`, Triton 3.6 and later call functions that only the GPU's compiler has."""
    roots = {found for name, found in module.imports.items() if name.startswith("_Z7sqrt_cr")}
    quotients = {found for name, found in module.imports.items() if name.startswith("_Z9divide_cr")}
    library = module.find(Op.EXT_INST_IMPORT, *words_of("OpenCL.std")) or 0
    for function in module.functions if roots or quotients else ():
        for index, (opcode, operands) in enumerate(function):
            if opcode == Op.FUNCTION_CALL and operands[2] in roots:
                function[index] = Op.EXT_INST, (*operands[:2], library, OpenClStd.SQRT, *operands[3:])
            elif opcode == Op.FUNCTION_CALL and operands[2] in quotients:
                function[index] = Op.F_DIV, (*operands[:2], *operands[3:])
    return bool(roots or quotients)
