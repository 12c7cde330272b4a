"""Repairs to the LLVM IR that Intel's Triton hands to its SPIR-V writer."""

from __future__ import annotations

import re

_NAME, _OPERAND = r"^ *%(?P<name>[\w.]+) = ", r"[%\w.-]+"
_REVERSAL = re.compile(
    rf"{_NAME}(?:tail )?call [^@]*@llvm\.bitreverse\.i(?P<bits>[2-7])\(i\d[^%]*(?P<a>%[\w.]+)\).*", re.MULTILINE
)
_AND = re.compile(rf"{_NAME}and i(?P<bits>[2-7]) (?P<a>{_OPERAND}), (?P<b>{_OPERAND}).*", re.MULTILINE)
_REVERSE = "@llvm.bitreverse.i32"


def fence_global_memory(llir: str) -> str:
    """MLIR's `gpu.barrier`, which is `tl.debug_barrier()` in Triton 3.3, becomes one that fences only local memory."""
    return llir.replace("@_Z7barrierj(i32 1)", "@_Z7barrierj(i32 3)")


def widen_narrow_operations(llir: str) -> str:
    """LLVM finds operations on 2 or 4 bits in a layout's index arithmetic, and Intel's compiler dies on two of them.

    That is intel/intel-xpu-backend-for-triton#6713, which Triton 3.7 has no fix for.
    """
    llir, reversals = _REVERSAL.subn(_widened, _AND.sub(_widened, llir))
    if not reversals:
        return llir
    llir = re.sub(r"^declare .*@llvm\.bitreverse\.i(?:[2-7]|32)\(.*\n", "", llir, flags=re.MULTILINE)
    return f"{llir}\ndeclare i32 {_REVERSE}(i32)\n"


def _widened(match: re.Match[str]) -> str:
    wide, bits = f"%widened.{match['name']}", int(match["bits"])
    lines = [f"{wide}.a = zext i{bits} {match['a']} to i32"]
    if match.re is _AND:
        lines += [f"{wide}.b = zext i{bits} {match['b']} to i32", f"{wide} = and i32 {wide}.a, {wide}.b"]
    else:
        lines += [f"{wide}.b = call i32 {_REVERSE}(i32 {wide}.a)", f"{wide} = lshr i32 {wide}.b, {32 - bits}"]
    return "\n".join([*lines, f"%{match['name']} = trunc i32 {wide} to i{bits}"])
