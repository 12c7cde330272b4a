"""Matrix products of int8 that do not run on the matrix engine, and whose factors Triton has widened to int32."""

from __future__ import annotations

import re

from xpu_core._triton.ir.parser import VALUE
from xpu_core._triton.ir.repairs.replacement import PLACE, Replacement, with_element

_DOT = re.compile(
    rf"^ *(?P<result>{VALUE}) = tt\.dot (?P<a>{VALUE}), (?P<b>{VALUE}), (?P<total>{VALUE})[^\n]*? : "
    rf"(?P<a_type>tensor<(?:\d+x)+(?P<depth>\d+)xi32\b.*) \* (?P<b_type>.*) -> (?P<type>.*?){PLACE}",
    re.MULTILINE,
)
#: So many products of two bytes have a sum that float32 holds exactly.
_EXACT_DEPTH = 1024


def multiply_in_float32(ttgir: str) -> str:
    """Intel's compiler joins integer products into `dp4a`, and may pair the wrong bytes.

    That is intel-xpu-backend-for-triton#7854.
    """

    def in_float32(match: re.Match[str]) -> str:
        if int(match["depth"]) > _EXACT_DEPTH:
            return match[0]
        lines, kind = Replacement(match, "bytes"), match["type"]
        a_type, b_type, wide = (with_element(match[name], "f32") for name in ("a_type", "b_type", "type"))
        a = lines.add(f"arith.sitofp {match['a']} : {match['a_type']} to {a_type}")
        b = lines.add(f"arith.sitofp {match['b']} : {match['b_type']} to {b_type}")
        zero = lines.add(f"arith.constant dense<0.0> : {wide}")
        product = lines.add(f"tt.dot {a}, {b}, {zero} : {a_type} * {b_type} -> {wide}")
        product = lines.add(f"arith.fptosi {product} : {wide} to {kind}")
        return lines.end(f"arith.addi {match['total']}, {product} : {kind}")

    return _DOT.sub(in_float32, ttgir)
