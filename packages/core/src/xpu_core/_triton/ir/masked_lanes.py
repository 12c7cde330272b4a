"""Lets a launch choose what the masked-off lanes of a load with no `other` hold.

Triton leaves their value undefined. Intel's backend gives them zeros, and LLVM then folds a `tl.where` on the same mask
away. So whether a result depends on those lanes can only be tested with a build from changed Triton IR.
"""

from __future__ import annotations

import itertools
import re

from xpu_core._triton.ir.parser import VALUE, UnreadableError

_KERNEL = re.compile(r"^(?P<head> *tt\.func public @.*?\()(?P<params>.*)(?P<tail>\)(?: attributes \{.*\})? \{)$", re.M)
_LOAD = re.compile(
    rf"^(?P<load> *{VALUE} = tt\.load {VALUE}, {VALUE})(?P<rest> (?!,)[^\n]*?: "
    r"(?:tensor<(?P<shape>(?:\d+x)+))?!tt\.ptr<(?P<element>[a-z]+(?P<bits>\d+)\w*)(?:, 1)?>>?(?: loc\((?P<at>.*)\))?)$",
    re.M,
)
#: The two parameters that are added. Only pointers may follow a kernel's own, so they are declared as such.
PARAMETERS = ("xpu_fill", "xpu_filled_load")


def bare_loads(ttir: str) -> list[tuple[str, int, int]]:
    """The file, line and column of each load that has a mask and no `other`."""
    aliases = dict(re.findall(r"^(#loc\d*) = loc\((.*)\)$", ttir, re.M))
    return [_place(load["at"] or "", aliases) for load in _LOAD.finditer(ttir)]


def inline_all(ttir: str) -> str:
    return ttir.replace("noinline = true", "noinline = false")


def with_fill(ttir: str) -> str:
    """Takes inlined IR. The first parameter has the bits, and the second the bare load that gets them, or -1."""
    numbers = itertools.count()

    def add_other(match: re.Match[str]) -> str:
        number = next(numbers)
        name, element, integer = f"%xpu_other{number}", match["element"], f"i{match['bits']}"
        lines = [
            f"{name}_number = arith.constant {number} : i64",
            f"{name}_chosen = arith.cmpi eq, %xpu_filled_load, {name}_number : i64",
            f"{name}_filled = arith.ori {name}_chosen, %xpu_all : i1",
            f"{name}_i64 = arith.select {name}_filled, %xpu_fill, %xpu_zero : i64",
        ]
        if integer != "i64":
            lines.append(f"{name}_{integer} = arith.trunci {name}_i64 : i64 to {integer}")
        if element != integer:
            lines.append(f"{name}_{element} = tt.bitcast {name}_{integer} : {integer} -> {element}")
        other = f"{name}_{element}"
        if match["shape"]:
            lines.append(f"{name} = tt.splat {other} : {element} -> tensor<{match['shape']}{element}>")
            other = name
        return "\n".join([*lines, f"{match['load']}, {other}{match['rest']}"])

    def add_parameters(match: re.Match[str]) -> str:
        params = ", ".join(filter(None, [match["params"], *(f"%{name}_address: !tt.ptr<i8>" for name in PARAMETERS)]))
        lines = [
            f"{match['head']}{params}{match['tail']}",
            *(f"%{name} = tt.ptr_to_int %{name}_address : !tt.ptr<i8> -> i64" for name in PARAMETERS),
            "%xpu_zero = arith.constant 0 : i64",
            "%xpu_all = arith.cmpi slt, %xpu_filled_load, %xpu_zero : i64",
        ]
        return "\n".join(lines)

    ttir, kernels = _KERNEL.subn(add_parameters, _LOAD.sub(add_other, ttir))
    if kernels != 1:
        raise UnreadableError(f"{kernels} kernels in one module")
    return ttir


def _place(location: str, aliases: dict[str, str]) -> tuple[str, int, int]:
    """The innermost place. A call site and a name both give it first."""
    while not (found := re.match(r'"(.*)":(\d+):(\d+)', location)):
        if not (inner := re.search(r"#loc\d*", location)):
            return "", 0, 0
        location = aliases[inner[0]]
    return found[1], int(found[2]), int(found[3])
