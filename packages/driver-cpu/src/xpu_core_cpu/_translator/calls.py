"""Rules for calls: of the module's own functions, of OpenCL.std, and of those that Intel's compiler would supply."""

from __future__ import annotations

import re
from collections.abc import Callable

from xpu_core_cpu._executor.operations.arithmetic import FUNCTIONS
from xpu_core_cpu._translator import matrices, memory
from xpu_core_cpu._translator.code import Registers
from xpu_core_cpu._translator.codes import Op, OpenClStd
from xpu_core_cpu._translator.functions import Function, Rule, with_result
from xpu_core_cpu._translator.module import Type, unsupported
from xpu_core_cpu._translator.values import fold, lanewise

#: Where the executor's name for a function is not OpenCL's without `native_`, and with `s_` and `u_` run together.
_RENAMED = {
    "fabs": "abs",
    "sabs": "abs",
    "mad": "fma",
    "powr": "pow",
    "clz": "ctlz",
    "ctz": "cttz",
    "popcount": "ctpop",
    "smul24": "mul",
    "umul24": "mul",
}
_OPENCL = {
    int(number): _RENAMED.get(name, name)
    for number in OpenClStd
    for name in [re.sub(r"^native_|(?<=^[su])_", "", number.name.lower()).replace("_sat", ".sat")]
}
#: The functions that store a second result: its function and its type, where that is not the first's.
_SECOND_RESULTS = {"frexp": ("exponent", "i32"), "modf": ("trunc", "")}


def _extended(function: Function, result: Type, library: int, number: int, *operands: int) -> Registers:
    if function.module.strings[library] != "OpenCL.std":  # the others carry debug information
        return ()
    code, name = function.code, _OPENCL.get(number)
    if name is None:
        raise unsupported(f"function {number} of OpenCL.std")
    if name == "prefetch":
        return ()
    if name == "printf":
        kinds = [function.types[operand].scalar for operand in operands]
        code.emit(("print", *kinds), (), (), tuple(map(function.one, operands)))
        return (code.constant(0),)
    if name in _SECOND_RESULTS:
        (value, pointer), (second, kind) = operands, _SECOND_RESULTS[name]
        stored = lanewise(second, function, Type(scalar=kind or result.scalar), value)
        memory.store(function, function.one(pointer), function.types[pointer].storage, kind or result.scalar, stored)
        operands = (value,)
    return lanewise(name, function, result, *operands)


def _assert_fail(name: re.Match[str], function: Function, result: Type, *arguments: int) -> Registers:
    function.code.emit(("assert_fail",), (), (), tuple(map(function.one, arguments[:3])))
    return ()


def _exactly_rounded(name: re.Match[str], function: Function, result: Type, *arguments: int) -> Registers:
    return lanewise(name[1], function, result, *arguments)


def _llvm_intrinsic(name: re.Match[str], function: Function, result: Type, *arguments: int) -> Registers:
    """One for which SPIR-V has no instruction."""
    own = name[2].replace("fadd", "add").replace("fmul", "mul")
    if own not in FUNCTIONS or (name[1] and len(arguments) > 1):
        raise unsupported(f"the function {name.string}")
    return (fold if name[1] else lanewise)(own, function, result, *arguments)


_IMPORTS: dict[re.Pattern[str], Callable[..., Registers]] = {
    matrices.MATRIX_MAD: matrices.matrix_mad,
    matrices.BLOCK_FUNCTION: matrices.block_function,
    matrices.BLOCK_INTRINSIC: matrices.block_intrinsic,
    re.compile(r"^__(devicelib_)?assert_fail$"): _assert_fail,
    re.compile(r"^_Z\d+(sqrt|divide)_cr"): _exactly_rounded,
    re.compile(r"^llvm\.(vector\.reduce\.)?([a-z.]+)\.(v\d+)?(i|f|bf)\d+$"): _llvm_intrinsic,
}


def _call(function: Function, result: Type, callee: int, *arguments: int) -> Registers:
    module = function.module
    if (name := module.imports.get(callee)) is None:
        function.stored.clear()
        values = [function.values[argument] for argument in arguments]
        return Function(module, function.code, function.rules, function).run(callee, values)
    for pattern, translate in _IMPORTS.items():
        if found := pattern.search(name):
            return translate(found, function, result, *arguments)
    error = unsupported(f"the function {name}")
    error.log = f"undefined function {name}"
    raise error


RULES: dict[int, Rule] = {Op.EXT_INST: with_result(_extended), Op.FUNCTION_CALL: with_result(_call)}
