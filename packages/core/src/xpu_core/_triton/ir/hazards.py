"""Decides whether it is safe to change a kernel's warp count, and to time it on copies of its arguments.

The answer is conservative: anything that the analysis does not understand counts as a hazard.
"""

from __future__ import annotations

from collections.abc import Sequence

from xpu_core._triton.ir.accesses import ACCESSES, Values
from xpu_core._triton.ir.addresses import may_overlap
from xpu_core._triton.ir.parser import Operation, UnreadableError, functions_of, parse
from xpu_core._triton.ir.paths import Earlier, Paths, Pending

_THREAD_BOUND = {
    "tt.elementwise_inline_asm": "it has inline assembly",
    "tt.atomic_cas": "it synchronises with compare-and-swap",
    "tt.print": "it prints from each thread",
    "gpu.thread_id": "it reads thread ids",
    "tt.call": "it calls a function that is not inlined",
}
_UNREPEATABLE = {
    "tt.int_to_ptr": "it follows pointers that are stored in memory",
    "tt.elementwise_inline_asm": "it has inline assembly",
    "tt.print": "it prints",
}
_IMPURE = "it calls an external function with side effects"


class _HazardError(Exception):
    """Stops the analysis at the first hazard. The message is the reason."""


def why_unrepeatable(ttir: str) -> str | None:
    """Why running the kernel on copies of its arguments could have side effects, or None."""
    try:
        return _first_reason(parse(ttir), _UNREPEATABLE)
    except UnreadableError as error:
        return _not_understood(error)


def why_warp_bound(ttir: str, num_warps: int) -> str | None:
    """Why an inlined kernel's result could change with the warp count, beyond the rounding of sums, or None."""
    try:
        module = parse(ttir)
        if reason := _first_reason(module, _THREAD_BOUND):
            return reason
        for function in functions_of(module):
            values = Values(function)
            if any(_sees_layout(operation, producers) for operation, producers in values.producers.items()):
                return "it lets Triton reorder a tensor's elements"
            _Hazards(values, num_warps).walk(function)
    except _HazardError as hazard:
        return str(hazard)
    except UnreadableError as error:
        return _not_understood(error)
    except (LookupError, ValueError):
        return _not_understood("an operation that lacks an operand, a region or an attribute")
    return None


def _sees_layout(operation: Operation, producers: Sequence[Operation | None]) -> bool:
    """After `tl.cat` or a reshape with `can_reorder`, element order depends on the warps. Only reductions ignore it."""
    is_reordered = any(each and (each.name == "tt.cat" or " allow_reorder " in each.text) for each in producers)
    return is_reordered and operation.name not in ("tt.reduce", "tt.histogram")


def _not_understood(what: object) -> str:
    return f"its IR has {what}, which xpu-core does not understand"


def _first_reason(module: Operation, reasons: dict[str, str]) -> str | None:
    found = (_IMPURE if "pure = false" in each.text else reasons.get(each.name) for each in module.walk())
    return next(filter(None, found), None)


class _Hazards(Paths):
    """Raises `_HazardError` if a kernel's threads may communicate through a buffer with no barrier between."""

    def __init__(self, values: Values, num_warps: int) -> None:
        super().__init__(ACCESSES)
        self._values, self._one_warp = values, num_warps == 1

    def meet(self, operation: Operation, accesses: Sequence[Operation], pending: Pending) -> Pending:
        for access in accesses:
            for earlier in pending:
                self._check(earlier, access)
        return pending

    def _check(self, earlier: Earlier, operation: Operation) -> None:
        first, second = ACCESSES[earlier.operation.name], ACCESSES[operation.name]
        addresses = self._values.addresses[earlier.operation], self._values.addresses[operation]
        crossed_loops = frozenset(self._values.counters[loop] for loop in earlier.back_edges)
        if first == second == "store":
            is_same_thread = earlier.operation.operands[0] == operation.operands[0] and addresses[0] == addresses[1]
            if self._one_warp and not is_same_thread and may_overlap(*addresses, crossed_loops):
                raise _HazardError("it writes twice to one buffer, which is safe in one warp only")
        elif first != second and may_overlap(*addresses, crossed_loops or None):
            if first != "load":
                raise _HazardError("it reads back memory that it wrote, with no barrier between")
            if self._one_warp:  # lanes of one warp run in lockstep, but several warps do not
                raise _HazardError("it overwrites its input, which is safe in one warp only")
