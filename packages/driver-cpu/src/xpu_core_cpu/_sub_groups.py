"""Turn sub-group operations into trips through local memory, so that the runtime can run a thread at a time.

Triton gives each thread a run of neighbouring elements. Vectorised across 32 lanes, those become masked gathers that
take up to a minute to compile. Unvectorised, the runtime emulates sub-groups, and gets them wrong under branches.

So no sub-group is left for it to see. Each thread stores its value, all meet at a barrier, and each loads what it
needs. Triton's control flow is the same for a whole program, so every thread reaches that barrier. A module with an
operation that is not known here stays as it is, and is vectorised: that is slow to build, and right.
"""

from __future__ import annotations

from collections.abc import Iterator

from xpu_core_cpu._codes import (
    BuiltIn,
    Decoration,
    ExecutionMode,
    GroupOperation,
    MemorySemantics,
    Op,
    OpenClStd,
    Scope,
    StorageClass,
)
from xpu_core_cpu._module import Instruction, Module, words_of

_FOUR_FLOATS = 4 << 16 | 5  # as VecTypeHint spells it
_SUB_GROUP_BUILT_INS = frozenset(BuiltIn) - {BuiltIn.LOCAL_INVOCATION_ID}
_ORDER_ALL_MEMORY = (
    MemorySemantics.SEQUENTIALLY_CONSISTENT | MemorySemantics.WORKGROUP_MEMORY | MemorySemantics.CROSS_WORKGROUP_MEMORY
)
#: From each shuffle to the instruction that makes its source lane from a thread's own lane and the operand.
_SHUFFLES: dict[int, Op | None] = {
    Op.GROUP_NON_UNIFORM_BROADCAST: None,
    Op.GROUP_NON_UNIFORM_SHUFFLE: None,
    Op.GROUP_NON_UNIFORM_SHUFFLE_XOR: Op.BITWISE_XOR,
    Op.GROUP_NON_UNIFORM_SHUFFLE_UP: Op.I_SUB,
    Op.GROUP_NON_UNIFORM_SHUFFLE_DOWN: Op.I_ADD,
}
#: From each reduction to the instruction that combines two values. Truth values are combined as integers.
_INSTRUCTIONS: dict[int, Op] = {
    **{Op[f"GROUP_NON_UNIFORM_{name}"]: Op[name] for name in ("I_ADD", "F_ADD", "I_MUL", "F_MUL")},
    **{
        Op[f"GROUP_NON_UNIFORM_{kind}_{name}"]: Op[f"BITWISE_{name}"]
        for kind in ("BITWISE", "LOGICAL")
        for name in ("AND", "OR", "XOR")
    },
}
#: Or to the function that does.
_FUNCTIONS: dict[int, OpenClStd] = {
    **{Op[f"GROUP_NON_UNIFORM_{name}"]: OpenClStd[name] for name in ("S_MIN", "U_MIN", "S_MAX", "U_MAX")},
    Op.GROUP_NON_UNIFORM_F_MIN: OpenClStd.FMIN,
    Op.GROUP_NON_UNIFORM_F_MAX: OpenClStd.FMAX,
}
#: Every instruction that works across a group.
_GROUP_OPCODES = frozenset(
    opcode
    for first, last in (
        (Op.GROUP_ASYNC_COPY, Op.GROUP_S_MAX),
        (Op.GROUP_NON_UNIFORM_ELECT, Op.GROUP_NON_UNIFORM_QUAD_SWAP),
        (Op.SUBGROUP_BALLOT_KHR, Op.SUBGROUP_READ_INVOCATION_KHR),
        (Op.SUBGROUP_SHUFFLE_INTEL, Op.SUBGROUP_IMAGE_MEDIA_BLOCK_WRITE_INTEL),
    )
    for opcode in range(first, last + 1)
)
_SLOT_BITS = 64


def lower_sub_groups(module: Module, num_warps: int, lanes: int) -> None:
    lowering = _Lowering(module, num_warps, lanes)
    if not lowering.is_possible():
        return
    module.functions = [list(lowering.function(function)) for function in module.functions]
    for index, (opcode, operands) in enumerate(module.declarations):
        if opcode == Op.EXECUTION_MODE and operands[1] == ExecutionMode.SUBGROUP_SIZE:
            # A kernel that says it was vectorised by hand is left alone by the vectoriser.
            module.declarations[index] = opcode, (operands[0], ExecutionMode.VEC_TYPE_HINT, _FOUR_FLOATS)


class _Lowering:
    def __init__(self, module: Module, num_warps: int, lanes: int) -> None:
        self._module, self._warps, self._lanes = module, num_warps, lanes
        declared = module.declarations
        self._constants = {words[1]: words[2] for opcode, words in declared if opcode == Op.CONSTANT}
        self._constants |= {words[1]: 0 for opcode, words in declared if opcode == Op.CONSTANT_NULL}
        self._built_ins = {
            words[0]: words[2] for op, words in declared if op == Op.DECORATE and words[1] == Decoration.BUILT_IN
        }
        numbers = (words for opcode, words in declared if opcode in (Op.TYPE_INT, Op.TYPE_FLOAT))
        self._scalars = {module.find(Op.TYPE_BOOL), *(words[0] for words in numbers if words[1] <= _SLOT_BITS)}
        self._code: list[Instruction] = []
        self._slots = self._thread = self._turn = 0

    def is_possible(self) -> bool:
        module = self._module
        users = [function for function in module.functions if any(op in _GROUP_OPCODES for op, _ in function)]
        if any("sub_group" in name or "subgroup" in name.lower() for name in module.imports.keys() - self._named()):
            return False
        return all(self._runs_once(function) and all(map(self._is_known, function)) for function in users) and (
            len(users) < 2
        )

    def _named(self) -> set[str]:
        return {name for name, found in self._module.imports.items() if found in self._built_ins}

    def _runs_once(self, function: list[Instruction]) -> bool:
        """Whether it is the kernel, or the body that the kernel only wraps. It keeps the count of its exchanges."""
        name = function[0][1][1]
        calls = [
            caller
            for caller in self._module.functions
            for opcode, operands in caller
            if opcode == Op.FUNCTION_CALL and operands[2] == name
        ]
        return len(calls) < 2 and all(
            sum(opcode == Op.LABEL for opcode, _ in caller) == 1 and self._runs_once(caller) for caller in calls
        )

    def _is_known(self, instruction: Instruction) -> bool:
        opcode, operands = instruction
        if opcode not in _GROUP_OPCODES:
            return True
        is_reduction = (opcode in _INSTRUCTIONS or opcode in _FUNCTIONS) and operands[3] in (
            GroupOperation.REDUCE,
            GroupOperation.CLUSTERED_REDUCE,
        )
        return (opcode in _SHUFFLES or is_reduction) and operands[0] in self._scalars

    def function(self, body: list[Instruction]) -> Iterator[Instruction]:
        exchanges, started = any(opcode in _GROUP_OPCODES for opcode, _ in body), False
        for opcode, operands in body:
            self._code = []
            if opcode in _GROUP_OPCODES:
                self._group_operation(opcode, operands)
            elif opcode == Op.LOAD and self._built_ins.get(operands[2]) in _SUB_GROUP_BUILT_INS:
                self._code.append((Op.COPY_OBJECT, (*operands[:2], self._built_in(self._built_ins[operands[2]]))))
            elif opcode == Op.CONTROL_BARRIER and self._constants.get(operands[0]) == Scope.SUBGROUP:
                self._barrier()
            else:
                self._code.append((opcode, operands))
                if opcode == Op.LABEL and exchanges and not started:
                    started = True
                    self._start()
            yield from self._code

    def _start(self) -> None:
        """Exchanges take turns between two rows of slots, so that one barrier for each is enough."""
        module = self._module
        length = module.u32(2 * self._warps * self._lanes)
        rows = module.type(Op.TYPE_ARRAY, module.type(Op.TYPE_INT, _SLOT_BITS, 0), length)
        self._slots = module.variable(rows, StorageClass.WORKGROUP)
        self._turn = self._emit(
            Op.VARIABLE, self._pointer(StorageClass.FUNCTION, self._u32), StorageClass.FUNCTION, module.u32(0)
        )

    def _group_operation(self, opcode: int, operands: tuple[int, ...]) -> None:
        module, (result_type, result) = self._module, operands[:2]
        value = operands[3] if opcode in _SHUFFLES else operands[4]
        kind, is_bool = result_type, result_type == module.find(Op.TYPE_BOOL)
        if is_bool:  # which cannot be stored
            kind, value = self._u32, self._emit(Op.SELECT, self._u32, value, module.u32(1), module.u32(0))
        own = self._publish(kind, value)
        if opcode in _SHUFFLES:
            lane, step = operands[4], _SHUFFLES[opcode]
            lane = self._emit(step, self._u32, own, lane) if step else lane
            first = self._math(Op.BITWISE_AND, own, -self._lanes)
            value = self._read(
                kind, self._emit(Op.BITWISE_OR, self._u32, first, self._math(Op.BITWISE_AND, lane, self._lanes - 1))
            )
        else:
            size = self._constants[operands[5]] if operands[3] == GroupOperation.CLUSTERED_REDUCE else self._lanes
            value = self._reduce(opcode, kind, self._math(Op.BITWISE_AND, own, -size), size)
        last = (Op.I_NOT_EQUAL, (value, module.u32(0))) if is_bool else (Op.COPY_OBJECT, (value,))
        self._code.append((last[0], (result_type, result, *last[1])))

    def _publish(self, kind: int, value: int) -> int:
        """Store a thread's value and wait for the others. Returns the number of its slot."""
        row = self._math(Op.BITWISE_XOR, self._emit(Op.LOAD, self._u32, self._turn), self._warps * self._lanes)
        self._code.append((Op.STORE, (self._turn, row)))
        own = self._emit(Op.BITWISE_OR, self._u32, row, self._thread_id())
        self._code.append((Op.STORE, (self._slot(kind, own), value)))
        self._barrier()
        return own

    def _reduce(self, opcode: int, kind: int, first: int, size: int) -> int:
        """In pairs, as a GPU does, and in the same order for each thread."""
        values = [self._read(kind, self._math(Op.I_ADD, first, lane)) for lane in range(size)]
        while half := len(values) // 2:
            values = [self._combine(opcode, kind, *pair) for pair in zip(values[:half], values[half:], strict=True)]
        return values[0]

    def _combine(self, opcode: int, kind: int, left: int, right: int) -> int:
        if opcode in _INSTRUCTIONS:
            return self._emit(_INSTRUCTIONS[opcode], kind, left, right)
        library = self._module.find(Op.EXT_INST_IMPORT, *words_of("OpenCL.std"))
        assert library is not None, "every module from Triton imports it"
        return self._emit(Op.EXT_INST, kind, library, _FUNCTIONS[opcode], left, right)

    def _built_in(self, which: int) -> int:
        if which == BuiltIn.SUBGROUP_ID:
            return self._math(Op.U_DIV, self._thread_id(), self._lanes)
        if which == BuiltIn.SUBGROUP_LOCAL_INVOCATION_ID:
            return self._math(Op.BITWISE_AND, self._thread_id(), self._lanes - 1)
        return self._module.u32(
            self._lanes if which in (BuiltIn.SUBGROUP_SIZE, BuiltIn.SUBGROUP_MAX_SIZE) else self._warps
        )

    def _thread_id(self) -> int:
        module = self._module
        wide = module.type(Op.TYPE_INT, 64, 0)
        ids = module.type(Op.TYPE_VECTOR, wide, 3)
        if not self._thread:
            known = (found for found, which in self._built_ins.items() if which == BuiltIn.LOCAL_INVOCATION_ID)
            self._thread = next(known, 0) or module.variable(
                ids, StorageClass.INPUT, (Decoration.BUILT_IN, BuiltIn.LOCAL_INVOCATION_ID)
            )
        along_x = self._emit(Op.COMPOSITE_EXTRACT, wide, self._emit(Op.LOAD, ids, self._thread), 0)
        return self._emit(Op.U_CONVERT, self._u32, along_x)

    def _read(self, kind: int, number: int) -> int:
        return self._emit(Op.LOAD, kind, self._slot(kind, number))

    def _slot(self, kind: int, number: int) -> int:
        slot_pointer = self._pointer(StorageClass.WORKGROUP, self._module.type(Op.TYPE_INT, _SLOT_BITS, 0))
        slot = self._emit(Op.IN_BOUNDS_PTR_ACCESS_CHAIN, slot_pointer, self._slots, self._module.u32(0), number)
        return self._emit(Op.BITCAST, self._pointer(StorageClass.WORKGROUP, kind), slot)

    def _barrier(self) -> None:
        scope = self._module.u32(Scope.WORKGROUP)
        self._code.append((Op.CONTROL_BARRIER, (scope, scope, self._module.u32(_ORDER_ALL_MEMORY))))

    @property
    def _u32(self) -> int:
        return self._module.type(Op.TYPE_INT, 32, 0)

    def _pointer(self, storage: int, kind: int) -> int:
        return self._module.type(Op.TYPE_POINTER, storage, kind)

    def _math(self, opcode: int, value: int, constant: int) -> int:
        return self._emit(opcode, self._u32, value, self._module.u32(constant))

    def _emit(self, opcode: int, kind: int, *operands: int) -> int:
        result = self._module.new_id()
        self._code.append((opcode, (kind, result, *operands)))
        return result
