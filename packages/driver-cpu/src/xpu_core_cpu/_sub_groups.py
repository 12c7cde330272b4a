"""Have the CPU runtime emulate sub-groups, and run a thread at a time.

Triton gives each thread a run of neighbouring elements. Vectorised across 32 lanes, those become masked gathers that
take up to a minute to compile, and that run slower than the thread's own vector loads.
"""

from __future__ import annotations

from collections.abc import Iterator

from xpu_core_cpu._module import Instruction, Module, Op, words_of

_MODE_VEC_TYPE_HINT, _MODE_SUBGROUP_SIZE = 30, 35
_FOUR_FLOATS = 4 << 16 | 5
_CAPABILITY_SHUFFLE = 65
_CLUSTERED_REDUCE = 3
# From each OpGroupNonUniform reduction to the step that combines two values: add, multiply, and, or, xor.
_INSTRUCTIONS = {349: 128, 350: 129, 351: 132, 352: 133, 359: 199, 360: 197, 361: 198, 362: 199, 363: 197, 364: 198}
# Or to a function of OpenCL.std: signed, unsigned and float minimum, then maximum.
_FUNCTIONS = {353: 158, 354: 159, 355: 28, 356: 156, 357: 157, 358: 27}


def emulate_sub_groups(module: Module) -> None:
    for index, (opcode, operands) in reversed(list(enumerate(module.declarations))):
        if opcode == Op.EXECUTION_MODE and operands[1] == _MODE_SUBGROUP_SIZE:
            # A kernel that says it was vectorised by hand is left alone by the vectoriser.
            module.declarations.insert(index, (opcode, (operands[0], _MODE_VEC_TYPE_HINT, _FOUR_FLOATS)))
    if any(_is_clustered(*instruction) for function in module.functions for instruction in function):
        if (shuffle := (Op.CAPABILITY, (_CAPABILITY_SHUFFLE,))) not in module.declarations:
            module.declarations.insert(0, shuffle)
        constants = {operands[1]: operands[2] for opcode, operands in module.declarations if opcode == Op.CONSTANT}
        module.functions = [list(_without_clusters(module, function, constants)) for function in module.functions]


def _is_clustered(opcode: int, operands: tuple[int, ...]) -> bool:
    return (opcode in _INSTRUCTIONS or opcode in _FUNCTIONS) and operands[3] == _CLUSTERED_REDUCE


def _without_clusters(module: Module, function: list[Instruction], constants: dict[int, int]) -> Iterator[Instruction]:
    """The emulation gives every cluster of a reduction the first one's result, so reduce with shuffles instead."""
    for opcode, operands in function:
        if not _is_clustered(opcode, operands):
            yield opcode, operands
            continue
        result_type, result, scope, _, value, size = operands
        kind, is_bool = result_type, result_type == module.find(Op.TYPE_BOOL)
        if is_bool:  # which cannot be shuffled
            kind, flag, value = module.type(Op.TYPE_INT, 32, 0), value, module.new_id()
            yield Op.SELECT, (kind, value, flag, module.u32(1), module.u32(0))
        for step in range(constants[size].bit_length() - 1):
            other, both = module.new_id(), module.new_id()
            yield Op.SHUFFLE_XOR, (kind, other, scope, value, module.u32(1 << step))
            if opcode in _INSTRUCTIONS:
                yield _INSTRUCTIONS[opcode], (kind, both, value, other)
            else:
                library = module.find(Op.EXT_INST_IMPORT, *words_of("OpenCL.std"))
                assert library is not None, "every module from Triton imports it"
                yield Op.EXT_INST, (kind, both, library, _FUNCTIONS[opcode], value, other)
            value = both
        if is_bool:
            yield Op.I_NOT_EQUAL, (result_type, result, value, module.u32(0))
        else:
            yield Op.COPY_OBJECT, (result_type, result, value)
