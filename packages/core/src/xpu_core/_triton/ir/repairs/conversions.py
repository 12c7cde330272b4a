"""Adds the barriers that Triton before 3.6 omits around a layout conversion."""

from __future__ import annotations

from xpu_core._triton.ir.parser import Operation, functions_of, insert_before, parse
from xpu_core._triton.ir.paths import Earlier, Fences

_CONVERSION = "ttg.convert_layout"
_USE_LOCAL_MEMORY = {
    *(f"ttg.{name}" for name in ("convert_layout", "local_alloc", "local_load", "local_store")),
    *(f"tt.{name}" for name in ("reduce", "scan", "histogram", "gather", "atomic_rmw", "atomic_cas", "call")),
}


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
