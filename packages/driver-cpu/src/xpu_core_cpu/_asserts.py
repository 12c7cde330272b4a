"""Make a failed `device_assert` record itself and leave the kernel, where the runtime would abort the process.

Core has made each assert fail for a whole work-group or for none of it, so leaving strands no thread at a barrier.
"""

from __future__ import annotations

from collections.abc import Iterator

from xpu_core import BuildError
from xpu_core_cpu._codes import Op, StorageClass
from xpu_core_cpu._module import Instruction, Module

#: A kernel with asserts gets this many more pointer parameters. A failure stores its message, file and line there.
ASSERT_SLOTS = 3
_FAILURE_FUNCTIONS = ("__devicelib_assert_fail", "__assert_fail")


def trap_asserts(module: Module) -> bool:
    """Return whether the kernel has asserts, and so now takes the slots."""
    failures = {module.imports[name] for name in _FAILURE_FUNCTIONS if name in module.imports}
    callers = _callers_of(module, failures)
    module.functions = [
        _with_slots(module, function, failures, callers) if _name(function) in callers else function
        for function in module.functions
    ]
    return bool(callers)


def _name(function: list[Instruction]) -> int:
    return function[0][1][1]


def _callers_of(module: Module, callees: set[int]) -> set[int]:
    """Direct and indirect ones: the entry point may be a wrapper around the kernel's body."""
    callers = {
        _name(function)
        for function in module.functions
        if any(opcode == Op.FUNCTION_CALL and operands[2] in callees for opcode, operands in function)
    }
    return callers if callers <= callees else _callers_of(module, callees | callers)


def _with_slots(module: Module, body: list[Instruction], failures: set[int], callers: set[int]) -> list[Instruction]:
    result_type, name, control, old_type = body[0][1]
    if result_type != module.find(Op.TYPE_VOID):
        raise BuildError("a device_assert in a function that was not inlined cannot run on the CPU device")
    u64 = module.type(Op.TYPE_INT, 64, 0)
    slot_type = module.type(Op.TYPE_POINTER, StorageClass.CROSS_WORKGROUP, u64)
    signature = next(words[1:] for op, words in module.declarations if op == Op.TYPE_FUNCTION and words[0] == old_type)
    new_type = module.type(Op.TYPE_FUNCTION, *signature, *[slot_type] * ASSERT_SLOTS)
    slots = [module.new_id() for _ in range(ASSERT_SLOTS)]

    first_label = next(index for index, (opcode, _) in enumerate(body) if opcode == Op.LABEL)
    code: list[Instruction] = [(Op.FUNCTION, (result_type, name, control, new_type)), *body[1:first_label]]
    code += [(Op.FUNCTION_PARAMETER, (slot_type, slot)) for slot in slots]
    block, end_of = 0, {}
    for opcode, operands in body[first_label:]:
        if opcode == Op.LABEL:
            block = operands[0]
        if opcode == Op.FUNCTION_CALL and operands[2] in failures:
            end_of[block] = module.new_id()
            code += [*_record(module, u64, operands[3:6], slots), (Op.RETURN, ()), (Op.LABEL, (end_of[block],))]
        elif opcode == Op.FUNCTION_CALL and operands[2] in callers:
            code.append((opcode, (*operands, *slots)))
        else:
            code.append((opcode, operands))
    # A phi names the block that it comes from, and the end of a block that was split has a new name.
    return [(op, tuple(end_of.get(word, word) for word in words) if op == Op.PHI else words) for op, words in code]


def _record(module: Module, u64: int, values: tuple[int, ...], slots: list[int]) -> Iterator[Instruction]:
    conversions = (Op.CONVERT_PTR_TO_U, Op.CONVERT_PTR_TO_U, Op.U_CONVERT)
    for conversion, value, slot in zip(conversions, values, slots, strict=True):
        number = module.new_id()
        yield conversion, (u64, number, value)
        yield Op.STORE, (slot, number)
