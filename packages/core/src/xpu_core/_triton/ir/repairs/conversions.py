"""Layout conversions that Triton before 3.6 gives too few barriers, or too little local memory."""

from __future__ import annotations

import re

from xpu_core._triton.ir.parser import VALUE, Operation, functions_of, insert_before, parse
from xpu_core._triton.ir.paths import Earlier, Fences
from xpu_core._triton.ir.repairs.replacement import PLACE, Replacement

_CONVERSION = "ttg.convert_layout"
_USE_LOCAL_MEMORY = {
    *(f"ttg.{name}" for name in ("convert_layout", "local_alloc", "local_load", "local_store")),
    *(f"tt.{name}" for name in ("reduce", "scan", "histogram", "gather", "atomic_rmw", "atomic_cas", "call")),
}
_MATRIX_CONVERSION = re.compile(
    rf"^ *(?P<result>{VALUE}) = ttg\.convert_layout (?P<value>{VALUE}) : "
    rf"(?P<old>tensor<(?P<tile>\d+x\d+x[a-z]\w+), #\w+>) -> (?P<new>tensor<\w+, #\w+>){PLACE}",
    re.MULTILINE,
)
_ROW_MAJOR = "#ttg.swizzled_shared<{vec = 1, perPhase = 1, maxPhase = 1, order = [1, 0]}>"


def transposes_within_warps(llir: str) -> bool:
    """Triton 3.3 pads the rows of such a conversion, but allocates for them unpadded, and overruns the next buffer."""
    return bool(re.search(r"call .*sub_group_block_write\w*\(ptr addrspace\(3\)", llir))


def through_own_buffers(ttgir: str) -> str:
    """Have each conversion of a matrix store it in local memory, and load it again."""

    def convert(match: re.Match[str]) -> str:
        lines, buffer = Replacement(match, "buffer"), f"!ttg.memdesc<{match['tile']}, {_ROW_MAJOR}, #ttg.shared_memory>"
        stored = lines.add(f"ttg.local_alloc {match['value']} : ({match['old']}) -> {buffer}")
        return lines.end(f"ttg.local_load {stored} : {buffer} -> {match['new']}")

    return _MATRIX_CONVERSION.sub(convert, ttgir)


def fence_layout_conversions(ttgir: str, barrier: str) -> str:
    """Triton 3.3 places barriers as if some conversions were shuffles, but lowers them through local memory."""
    if _CONVERSION not in ttgir:
        return ttgir
    fences = _AroundConversions(_USE_LOCAL_MEMORY)
    for function in functions_of(parse(ttgir)):
        fences.walk(function)
    return insert_before(ttgir, fences.fenced, barrier)


class _AroundConversions(Fences):
    def conflict(self, earlier: Earlier, later: Operation) -> bool:
        """Conversions to a dot's operand layout are never taken for shuffles, so Triton's own barriers cover them."""
        return any(
            each.name == _CONVERSION and "dot_op" not in each.text.partition("->")[2]
            for each in (earlier.operation, later)
        )
