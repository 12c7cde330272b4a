"""Matrix products of bfloat16 that do not run on the matrix engine."""

from __future__ import annotations

import re

from xpu_core._triton.ir.parser import VALUE
from xpu_core._triton.ir.repairs.replacement import PLACE, Replacement, with_element

_DOT = re.compile(
    rf"^ *(?P<result>{VALUE}) = (?P<factors>tt\.dot {VALUE}, {VALUE}), (?P<total>{VALUE})(?P<rest>.*) -> "
    rf"(?P<type>tensor<[\dx]+bf16>){PLACE}",
    re.MULTILINE,
)
_WIDENING = re.compile(rf"tt\.fp_to_fp ({VALUE})[^:\n]*: (tensor<[\dx]+bf16\b.*?) -> (tensor<[\dx]+f32\b)")


def widen_exactly(ttgir: str) -> str:
    """Triton 3.3 widens the factors to float32 by way of float16, which loses the small ones and the large ones."""
    return _WIDENING.sub(r"arith.extf \1 : \2 to \3", ttgir)


def sum_in_float32(ttir: str) -> str:
    """Where Triton or the driver has no bfloat16 arithmetic, a sum in that type gives garbage without DPAS."""

    def widen(match: re.Match[str]) -> str:
        lines, narrow, wide = Replacement(match, "sum"), match["type"], with_element(match["type"], "f32")
        total = lines.add(f"arith.extf {match['total']} : {narrow} to {wide}")
        total = lines.add(f"{match['factors']}, {total}{match['rest']} -> {wide}")
        return lines.end(f"arith.truncf {total} : {wide} to {narrow}")

    return _DOT.sub(widen, ttir)
