"""Translates a kernel's SPIR-V into the register code that `_executor` runs."""

from __future__ import annotations

from xpu_core import Program
from xpu_core_cpu._executor.binary import Binary
from xpu_core_cpu._executor.kernel import objects_for
from xpu_core_cpu._translator import calls, collectives, matrices, memory, values
from xpu_core_cpu._translator.branches import remove_branches
from xpu_core_cpu._translator.code import Code
from xpu_core_cpu._translator.functions import Function, Rule
from xpu_core_cpu._translator.module import Module
from xpu_core_cpu._translator.origins import assign_sites
from xpu_core_cpu._translator.registers import encode, without_dead_operations

_RULES: dict[int, Rule] = {**values.RULES, **memory.RULES, **collectives.RULES, **matrices.RULES, **calls.RULES}


def translate(program: Program, *, fuses: bool = False) -> Binary:
    """Raises `BuildError` for a kernel with something that the executor lacks, and names that."""
    module = Module(program.spirv)
    code = Code(program.num_warps, program.sub_group_size, sum(not param.hidden for param in program.params))
    entry = module.entry_points[program.name]
    arguments = []
    for number, (param, (_, kind)) in enumerate(zip(program.params, module.functions[entry].parameters, strict=True)):
        if param.hidden:
            arguments.append(code.local_memory(param.size_bytes) if param.type == "local" else code.constant(0))
        else:  # the first registers are the arguments, and a boolean comes as a byte
            arguments.append(code.convert(number, "i1", "i8") if kind.scalar == "i1" else number)
    Function(module, code, _RULES).run(entry, [(argument,) for argument in arguments])
    code.emit(("end",))

    pointers = [number for number, param in enumerate(program.params) if param.type == "ptr"]
    code.operations = without_dead_operations(code)
    remove_branches(code)
    sites = assign_sites(code, pointers)
    words, forms, register_bytes = encode(code, fuses=fuses)
    return Binary(
        code=words,
        forms=forms,
        presets=b"".join(value.to_bytes(8, "little") for value in code.known.values()),
        constants=bytes(code.constant_memory),
        sites=sites,
        operations=len(code.operations),
        register_bytes=register_bytes,
        private_bytes=code.private_bytes,
        local_bytes=code.local_bytes,
        has_barriers=any(form.name == "barrier" for form in forms),
        objects=objects_for(forms),
    )
