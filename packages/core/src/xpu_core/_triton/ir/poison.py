"""What a checked build gains in Triton IR: the parameter for the monitor, and an `other` for each load."""

from __future__ import annotations

import re

from xpu_core._triton.ir.monitor import Header
from xpu_core._triton.ir.parser import VALUE, UnreadableError

_KERNEL = re.compile(r"^(?P<head> *tt\.func public @.*?\()(?P<params>.*)(?P<tail>\)(?: attributes \{.*\})? \{)$", re.M)
_LOAD = re.compile(
    rf"^(?P<load> *{VALUE} = tt\.load {VALUE}, {VALUE})(?P<rest> (?!,)[^\n]*?: "
    r"(?:tensor<(?P<shape>(?:\d+x)+))?!tt\.ptr<(?P<element>[a-z]+(?P<bits>\d+)\w*)(?:, 1)?>>?(?: loc\((?P<at>.*)\))?)$",
    re.M,
)
_STATE = "%xpu_state"


def with_poison(ttir: str) -> tuple[str, list[tuple[str, int, int]]]:
    """Takes inlined IR. Also returns the file, line and column of each load that had a mask and no `other`."""
    aliases = dict(re.findall(r"^(#loc\d*) = loc\((.*)\)$", ttir, re.M))
    loads: list[tuple[str, int, int]] = []

    def add_other(match: re.Match[str]) -> str:
        name, element, integer = f"%xpu_other{len(loads)}", match["element"], f"i{match['bits']}"
        lines = [
            f"{name}_number = arith.constant {len(loads)} : i64",
            f"{name}_chosen = arith.cmpi eq, %xpu_poisoned_load, {name}_number : i64",
            f"{name}_poisoned = arith.ori {name}_chosen, %xpu_all : i1",
            f"{name}_i64 = arith.select {name}_poisoned, %xpu_poison, %xpu_zero : i64",
        ]
        if integer != "i64":
            lines.append(f"{name}_{integer} = arith.trunci {name}_i64 : i64 to {integer}")
        if element != integer:
            lines.append(f"{name}_{element} = tt.bitcast {name}_{integer} : {integer} -> {element}")
        other = f"{name}_{element}"
        if match["shape"]:
            lines.append(f"{name} = tt.splat {other} : {element} -> tensor<{match['shape']}{element}>")
            other = name
        loads.append(_place(match["at"] or "", aliases))
        return "\n".join([*lines, f"{match['load']}, {other}{match['rest']}"])

    def add_parameter(match: re.Match[str]) -> str:
        params = ", ".join(filter(None, [match["params"], f"{_STATE}: !tt.ptr<i64>"]))
        lines = [
            f"{match['head']}{params}{match['tail']}",
            *_read("%xpu_poison", Header.poison.offset),
            *_read("%xpu_poisoned_load", Header.poisoned_load.offset),
            "%xpu_zero = arith.constant 0 : i64",
            "%xpu_all = arith.cmpi slt, %xpu_poisoned_load, %xpu_zero : i64",
        ]
        return "\n".join(lines)

    ttir, kernels = _KERNEL.subn(add_parameter, _LOAD.sub(add_other, ttir))
    if kernels != 1:
        raise UnreadableError(f"{kernels} kernels in one module")
    return ttir, loads


def _read(name: str, offset: int) -> list[str]:
    return [
        f"{name}_index = arith.constant {offset // 8} : i32",
        f"{name}_at = tt.addptr {_STATE}, {name}_index : !tt.ptr<i64>, i32",
        f"{name} = tt.load {name}_at : !tt.ptr<i64>",
    ]


def _place(location: str, aliases: dict[str, str]) -> tuple[str, int, int]:
    """The innermost place. A call site and a name both give it first."""
    while not (found := re.match(r'"(.*)":(\d+):(\d+)', location)):
        if not (inner := re.search(r"#loc\d*", location)):
            return "", 0, 0
        location = aliases[inner[0]]
    return found[1], int(found[2]), int(found[3])
