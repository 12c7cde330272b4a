"""Rows that a flat index picks out as `i % width + i // width * stride`, which Inductor often writes."""

from __future__ import annotations

import re

from xpu_core._triton.ir.parser import VALUE
from xpu_core._triton.ir.repairs.replacement import PLACE, Replacement

_SUM = re.compile(
    rf"^ *(?P<result>{VALUE}) = arith\.addi (?P<left>{VALUE}), (?P<right>{VALUE})[^:\n]*: "
    rf"(?P<type>tensor<\d+xi\d+>){PLACE}",
    re.MULTILINE,
)
_REMAINDER = re.compile(rf"({VALUE}) = arith\.remui ")
_CAST = re.compile(rf"({VALUE}) = arith\.(?:ext[su]i|trunci|index_cast\w*|bitcast) ({VALUE})")


def keep_flat_accesses(ttir: str) -> str:
    """Triton 3.7 turns such an access into 2D blocks, at the wrong rows: intel-xpu-backend-for-triton#7918 and #7803.

    It looks for a sum with a remainder, so `a + b` becomes `a - (0 - b)`. LLVM folds that back.
    """
    remainders = set(_REMAINDER.findall(ttir))
    for result, operand in _CAST.findall(ttir):
        if operand in remainders:
            remainders.add(result)

    def disguise(match: re.Match[str]) -> str:
        if remainders.isdisjoint({match["left"], match["right"]}):
            return match[0]
        lines, kind = Replacement(match, "flat"), match["type"]
        remainder, rows = sorted((match["left"], match["right"]), key=lambda value: value not in remainders)
        negated = lines.add(f"arith.subi {lines.constant(0, kind)}, {rows} : {kind}")
        return lines.end(f"arith.subi {remainder}, {negated} : {kind}")

    return _SUM.sub(disguise, ttir) if remainders else ttir
