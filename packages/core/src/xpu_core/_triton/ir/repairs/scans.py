"""Scans, such as `tl.cumsum`, whose operand the kernel also needs in another layout."""

from __future__ import annotations

import re

from xpu_core._triton.ir.parser import VALUE

_SCAN = re.compile(
    r'^(?P<indent> *)(?P<start>%[^=\n]* = "tt\.scan"\()(?P<operands>[^)]*)'
    r"(?P<rest>\)(?s:.*?)^(?P=indent)\}\) : \((?P<types>.*?)\) -> )",
    re.MULTILINE,
)
_TENSOR = re.compile(r"(tensor<(?:\d+x)+)(.*?>)(?:, |$)")


def shield_scans(ttir: str) -> str:
    """Triton 3.7 hands that layout on to the scan, which cannot take it, and dies: intel-xpu-backend-for-triton#7336.

    It follows only elementwise operations, so each operand is joined with itself and split again. That may cost a
    conversion, and so is only for a kernel that has failed.
    """

    def shield(scan: re.Match[str]) -> str:
        lines: list[str] = []
        names: list[str] = []
        for value, (shape, element) in zip(
            re.findall(VALUE, scan["operands"]), _TENSOR.findall(scan["types"]), strict=True
        ):
            name, one, two = f"%xpu_scan_{scan.start()}_{len(names)}", f"{shape}{element}", f"{shape}2x{element}"
            lines.append(f"{name}_pair = tt.join {value}, {value} : {one} -> {two}\n")
            lines.append(f"{name}, {name}_twin = tt.split {name}_pair : {two} -> {one}\n")
            names.append(name)
        return f"{''.join(lines)}{scan['start']}{', '.join(names)}{scan['rest']}"

    return _SCAN.sub(shield, ttir)
