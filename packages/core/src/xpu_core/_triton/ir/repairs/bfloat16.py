"""Matrix products that are summed in bfloat16, for a driver that has no arithmetic in that type."""

from __future__ import annotations

import re

from xpu_core._triton.ir.parser import VALUE
from xpu_core._triton.ir.repairs.replacement import PLACE, Replacement, with_element

_DOT = re.compile(
    rf"^ *(?P<result>{VALUE}) = (?P<factors>tt\.dot {VALUE}, {VALUE}), (?P<total>{VALUE})(?P<rest>.*) -> "
    rf"(?P<type>tensor<[\dx]+bf16>){PLACE}",
    re.MULTILINE,
)


def sum_in_float32(ttir: str) -> str:
    """Without the matrix engine, Triton multiplies and adds in bfloat16, which its SPIR-V writer then calls float16."""

    def widen(match: re.Match[str]) -> str:
        lines, narrow, wide = Replacement(match, "sum"), match["type"], with_element(match["type"], "f32")
        total = lines.add(f"arith.extf {match['total']} : {narrow} to {wide}")
        total = lines.add(f"{match['factors']}, {total}{match['rest']} -> {wide}")
        return lines.end(f"arith.truncf {total} : {wide} to {narrow}")

    return _DOT.sub(widen, ttir)
