"""Corrects conversions from and to float8. It works on Triton GPU IR, to catch those that Triton adds for a dot."""

from __future__ import annotations

import re

from xpu_core._triton.ir.parser import VALUE
from xpu_core._triton.ir.repairs.replacement import PLACE, Replacement, with_element

_WIDENING = re.compile(
    rf"^ *(?P<result>{VALUE}) = tt\.fp_to_fp (?P<code>{VALUE})(?P<flags>[^:\n]*): "
    rf"(?P<narrow>[^ ]*f8(?P<format>E4M3FN|E5M2)\b.*?) -> (?P<wide>[^ ]*?(?P<element>b?f(?:16|32|64))\b.*?){PLACE}",
    re.MULTILINE,
)
_NARROWING = re.compile(
    rf"^ *(?P<result>{VALUE}) = tt\.fp_to_fp (?P<value>{VALUE}), rounding = rtne : "
    rf"(?P<wide>[^ ]*?(?P<element>b?f(?:16|32))\b.*?) -> (?P<narrow>[^ ]*f8(?P<format>E4M3FN|E5M2)\b.*?){PLACE}",
    re.MULTILINE,
)
#: The bits of infinity in each type, and those that make it a quiet NaN.
_INFINITY = {
    "f16": (0x7C00, 1 << 9),
    "bf16": (0x7F80, 1 << 6),
    "f32": (0xFF << 23, 1 << 22),
    "f64": (0x7FF << 52, 1 << 51),
}
#: The bits of the mantissa, the bias of the exponent, and the code of the largest number.
_FORMATS = {"E4M3FN": (3, 7, 0x7E), "E5M2": (2, 15, 0x7B)}
_NAN = 0x7F


def widen_rightly(ttgir: str) -> str:
    """Intel's Triton widens float8's NaN and infinity as if they were numbers: intel-xpu-backend-for-triton#7771."""

    def widen(match: re.Match[str]) -> str:
        lines, narrow, wide = Replacement(match, "float8"), match["narrow"], match["wide"]
        bits = int(match["element"].lstrip("bf"))
        byte, word, truth = with_element(wide, "i8"), with_element(wide, f"i{bits}"), with_element(wide, "i1")
        infinity, quiet = _INFINITY[match["element"]]
        code = lines.add(f"tt.bitcast {match['code']} : {narrow} -> {byte}")
        magnitude = lines.add(f"arith.andi {code}, {lines.constant(0x7F, byte)} : {byte}")

        def where(condition: str, limit: int, special: int, otherwise: str) -> str:
            tested = code if condition == "eq" else magnitude
            holds = lines.add(f"arith.cmpi {condition}, {tested}, {lines.constant(limit, byte)} : {byte}")
            return lines.add(f"arith.select {holds}, {lines.constant(special, word)}, {otherwise} : {truth}, {word}")

        number = lines.add(f"tt.fp_to_fp {match['code']}{match['flags']}: {narrow} -> {wide}")
        value = lines.add(f"tt.bitcast {number} : {wide} -> {word}")
        if match["format"] == "E5M2":
            value = where("eq", 0x7C, infinity, where("eq", 0xFC - 256, infinity - (1 << bits - 1), value))
        value = where("ugt", 0x7C if match["format"] == "E5M2" else 0x7E, infinity | quiet, value)
        return lines.end(f"tt.bitcast {value} : {word} -> {wide}")

    return _WIDENING.sub(widen, ttgir) if "f8E" in ttgir else ttgir


def narrow_rightly(ttgir: str) -> str:
    """Round to nearest even and saturate, as later Tritons do. 3.3 rounds twice, and makes 256 of 448 and of NaN."""

    def narrow(match: re.Match[str]) -> str:
        lines, value, wide = Replacement(match, "float8"), match["value"], match["wide"]
        single, word, truth, byte = (with_element(wide, element) for element in ("f32", "i32", "i1", "i8"))
        mantissa, bias, largest = _FORMATS[match["format"]]
        dropped, rebias = 23 - mantissa, 127 - bias << 23

        def do(operation: str, left: str, right: str | int) -> str:
            operand = right if isinstance(right, str) else lines.constant(right, word)
            return lines.add(f"arith.{operation} {left}, {operand} : {word}")

        def where(condition: str, chosen: str, otherwise: str) -> str:
            return lines.add(f"arith.select {condition}, {chosen}, {otherwise} : {truth}, {word}")

        if match["element"] != "f32":
            value = lines.add(f"arith.extf {value} : {wide} to {single}")
        bits = lines.add(f"tt.bitcast {value} : {single} -> {word}")
        magnitude = do("andi", bits, 0x7FFF_FFFF)
        half = do("addi", do("andi", do("shrui", magnitude, dropped), 1), (1 << dropped - 1) - 1)
        normal = do("minui", do("shrui", do("subi", do("addi", magnitude, half), rebias), dropped), largest)
        # For subnormals, add a float whose last bit is worth float8's smallest step. The addition rounds, and leaves
        # the number of steps in the low bits.
        step = rebias + (dropped + 1 << 23)
        terms = [
            lines.add(f"tt.bitcast {each} : {word} -> {single}") for each in (magnitude, lines.constant(step, word))
        ]
        total = lines.add(f"arith.addf {', '.join(terms)} : {single}")
        subnormal = do("subi", lines.add(f"tt.bitcast {total} : {single} -> {word}"), step)
        code = where(do("cmpi ult,", magnitude, rebias + (1 << 23)), subnormal, normal)
        code = where(do("cmpi ugt,", magnitude, _INFINITY["f32"][0]), lines.constant(_NAN, word), code)
        code = do("ori", code, do("andi", do("shrui", bits, 24), 0x80))
        code = lines.add(f"arith.trunci {code} : {word} to {byte}")
        return lines.end(f"tt.bitcast {code} : {byte} -> {match['narrow']}")

    return _NARROWING.sub(narrow, ttgir) if "f8E" in ttgir else ttgir
