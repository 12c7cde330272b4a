"""Integer division by zero, which LLVM assumes never happens."""

from __future__ import annotations

import re

from xpu_core._triton.ir.parser import VALUE
from xpu_core._triton.ir.repairs.replacement import PLACE, Replacement, with_element

_DEFINITION = re.compile(
    rf"^ *(?P<result>{VALUE})(?: = (?:(?P<constant>arith\.constant (?!(?:dense<)?0\b))|"
    rf"(?P<division>arith\.(?:div|rem|ceildiv|floordiv)[su]i {VALUE}), (?P<divisor>{VALUE})(?P<flags>[^:\n]*): "
    rf"(?P<type>(?:tensor<[\dx]+)?i(?P<bits>\d+)>?){PLACE})?)",
    re.MULTILINE,
)


def guard_divisors(ttir: str) -> str:
    """Replace an integer divisor of zero, which a masked load gives its inactive lanes, with a large power of two.

    LLVM takes a division as proof that its divisor is not zero, and so drops the mask from the stores that follow.
    Intel's own guard misses a divisor that is not the loaded value itself. A power of two preserves what Triton knows
    of the divisor's factors, so loads at `offsets % n` stay vectorised.
    """
    constants: set[str] = set()

    def guard(match: re.Match[str]) -> str:
        (constants.add if match["constant"] else constants.discard)(match["result"])
        if not match["division"] or match["divisor"] in constants:
            return match[0]
        lines, kind, divisor = Replacement(match, "divisor"), match["type"], match["divisor"]
        is_zero = lines.add(f"arith.cmpi eq, {divisor}, {lines.constant(0, kind)} : {kind}")
        large = lines.constant(1 << max(int(match["bits"]) - 2, 0), kind)
        safe = lines.add(f"arith.select {is_zero}, {large}, {divisor} : {with_element(kind, 'i1')}, {kind}")
        return lines.end(f"{match['division']}, {safe}{match['flags']}: {kind}")

    return _DEFINITION.sub(guard, ttir)
