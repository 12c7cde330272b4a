"""The changes that Triton's SPIR-V needs for the CPU runtime. Numbers are those of the Khronos specification."""

from __future__ import annotations

import itertools
from array import array
from collections.abc import Iterator

from xpu_core import BuildError, read_spirv

#: A kernel with asserts gets this many more pointer parameters. A failure stores its message, file and line there.
ASSERT_SLOTS = 3
_ASSERT_FUNCTIONS = ("__devicelib_assert_fail", "__assert_fail")

_OP_EXTENSION, _OP_EXECUTION_MODE, _OP_CAPABILITY = 10, 16, 17
_OP_TYPE_VOID, _OP_TYPE_INT, _OP_TYPE_POINTER, _OP_TYPE_FUNCTION = 19, 21, 32, 33
_OP_FUNCTION, _OP_FUNCTION_PARAMETER, _OP_FUNCTION_END, _OP_FUNCTION_CALL = 54, 55, 56, 57
_OP_STORE, _OP_U_CONVERT, _OP_CONVERT_PTR_TO_U = 62, 113, 117
_OP_PHI, _OP_LABEL, _OP_RETURN = 245, 248, 253
_CROSS_WORKGROUP = 5
_CAPABILITY_KERNEL_ATTRIBUTES, _MODE_MAX_WORKGROUP_SIZE = 5892, 5893

_Instruction = tuple[int, tuple[int, ...]]


def rewrite(spirv: bytes) -> tuple[bytes, bool]:
    """The module for the CPU, and whether its kernel now takes the assert slots."""
    module = read_spirv(spirv)
    code: list[_Instruction] = [instruction for instruction in module.instructions if not _refused(*instruction)]
    ids = itertools.count(module.header[3])
    fail = {module.imports[name] for name in _ASSERT_FUNCTIONS if name in module.imports}
    has_asserts = any(opcode == _OP_FUNCTION_CALL and operands[2] in fail for opcode, operands in code)
    if has_asserts:
        code = _AssertRewriter(code, fail, ids).rewrite()
    words = array("I", (*module.header[:3], next(ids), module.header[4]))
    for opcode, operands in code:
        words.append((len(operands) + 1) << 16 | opcode)
        words.extend(operands)
    return words.tobytes(), has_asserts


def _refused(opcode: int, operands: tuple[int, ...]) -> bool:
    """The runtime rejects SPV_INTEL_kernel_attributes, which only states the largest work-group."""
    if opcode == _OP_EXTENSION:
        return array("I", operands).tobytes().rstrip(b"\0") == b"SPV_INTEL_kernel_attributes"
    return (opcode, operands[:1]) == (_OP_CAPABILITY, (_CAPABILITY_KERNEL_ATTRIBUTES,)) or (
        opcode == _OP_EXECUTION_MODE and operands[1] == _MODE_MAX_WORKGROUP_SIZE
    )


class _AssertRewriter:
    """Makes a failed assert record itself and leave the kernel, where the runtime would abort the process.

    Core has made each assert fail for a whole work-group or for none of it, so leaving strands no thread at a barrier.
    """

    def __init__(self, code: list[_Instruction], fail: set[int], ids: Iterator[int]) -> None:
        starts = [index for index, (opcode, _) in enumerate(code) if opcode == _OP_FUNCTION]
        self._globals = code[: starts[0]]
        self._functions = [code[start:end] for start, end in itertools.pairwise([*starts, len(code)])]
        self._fail, self._ids = fail, ids
        self._u64 = next(operands[0] for opcode, operands in code if (opcode, operands[1:2]) == (_OP_TYPE_INT, (64,)))
        self._slot_type = next(ids)
        self._affected = self._callers_of(fail)

    def _callers_of(self, callees: set[int]) -> set[int]:
        callers = {
            function[0][1][1]
            for function in self._functions
            if any(opcode == _OP_FUNCTION_CALL and operands[2] in callees for opcode, operands in function)
        }
        return callers if callers <= callees else callers | self._callers_of(callees | callers)

    def rewrite(self) -> list[_Instruction]:
        self._globals.append((_OP_TYPE_POINTER, (self._slot_type, _CROSS_WORKGROUP, self._u64)))
        functions = [self._function(body) if body[0][1][1] in self._affected else body for body in self._functions]
        return [*self._globals, *itertools.chain.from_iterable(functions)]

    def _function(self, body: list[_Instruction]) -> list[_Instruction]:
        result_type, name, control, old_type = body[0][1]
        if (_OP_TYPE_VOID, (result_type,)) not in self._globals:
            raise BuildError("a device_assert in a function that was not inlined cannot run on the CPU device")
        slots = [next(self._ids) for _ in range(ASSERT_SLOTS)]
        first_label = next(index for index, (opcode, _) in enumerate(body) if opcode == _OP_LABEL)
        code = [(_OP_FUNCTION, (result_type, name, control, self._type_with_slots(old_type))), *body[1:first_label]]
        code += [(_OP_FUNCTION_PARAMETER, (self._slot_type, slot)) for slot in slots]
        block, last_part_of = 0, {}
        for opcode, operands in body[first_label:]:
            if opcode == _OP_LABEL:
                block = operands[0]
            if opcode == _OP_FUNCTION_CALL and operands[2] in self._fail:
                last_part_of[block] = next(self._ids)
                code += [*self._record(operands[3:6], slots), (_OP_RETURN, ()), (_OP_LABEL, (last_part_of[block],))]
            elif opcode == _OP_FUNCTION_CALL and operands[2] in self._affected:
                code.append((opcode, (*operands, *slots)))
            else:
                code.append((opcode, operands))
        # A phi names the block that it comes from, and the end of a block that was split has a new name.
        return [
            (opcode, tuple(last_part_of.get(word, word) for word in operands) if opcode == _OP_PHI else operands)
            for opcode, operands in code
        ]

    def _type_with_slots(self, old: int) -> int:
        types = {operands[0]: operands[1:] for opcode, operands in self._globals if opcode == _OP_TYPE_FUNCTION}
        wanted = (*types[old], *[self._slot_type] * ASSERT_SLOTS)
        found = next((id_ for id_, signature in types.items() if signature == wanted), None)
        if found is None:
            found = next(self._ids)
            self._globals.append((_OP_TYPE_FUNCTION, (found, *wanted)))
        return found

    def _record(self, values: tuple[int, ...], slots: list[int]) -> Iterator[_Instruction]:
        conversions = (_OP_CONVERT_PTR_TO_U, _OP_CONVERT_PTR_TO_U, _OP_U_CONVERT)
        for conversion, value, slot in zip(conversions, values, slots, strict=True):
            number = next(self._ids)
            yield conversion, (self._u64, number, value)
            yield _OP_STORE, (slot, number)
