"""Inserts barriers so that a program's global memory accesses happen in source order, across all its threads.

Triton guarantees no order between threads. A kernel that loads a value and then overwrites it is correct only if the
layouts give both accesses to the same warp. With these barriers it is correct for any warp count.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from xpu_core._triton.ir.accesses import ACCESSES, Values
from xpu_core._triton.ir.addresses import ANYWHERE, Value, may_overlap
from xpu_core._triton.ir.parser import Operation, functions_of, insert_before, parse
from xpu_core._triton.ir.paths import Earlier, Fences

_ACCESS_LINE = re.compile(rf'^(?= *(?:%[^=\n]* = )?"?(?:{"|".join(map(re.escape, ACCESSES))})\b)', re.MULTILINE)
_COMMUTING = re.compile(r" (f?add|u?max|u?min|and|x?or),")
_SHAPE = re.compile(r"tensor<((?:\d+x)+)")
_ELEMENTWISE = ("arith.", "math.", "tt.extern_elementwise", "tt.bitcast", "tt.fp_to_fp", "tt.precise_", "tt.clampf")


class Aliasing(NamedTuple):
    """What is known of a kernel's pointer arguments, which are numbered from 0."""

    #: The groups of arguments that are one and the same pointer. With None, any two may overlap in any way.
    groups: Sequence[Sequence[int]] | None
    #: Whether each store is known to write each address at most once, over all its elements and loop iterations.
    writes_once: bool = False


ANY_MAY_OVERLAP = Aliasing(None)


def with_barriers(ttir: str, aliasing: Aliasing, threads: int, barrier: str) -> str:
    """Add the barriers that inlined IR needs. If it cannot be analysed, one goes before every access.

    `threads` is the number of threads in a program, and `barrier` is this Triton's barrier operation.
    """
    try:
        orders = [_Order(function, aliasing, threads) for function in functions_of(parse(ttir))]
    except (LookupError, ValueError):
        return _ACCESS_LINE.sub(f"{barrier}\n", ttir)
    return insert_before(ttir, (operation for order in orders for operation in order.fenced), barrier)


class _Order(Fences):
    """Finds the accesses that need a barrier in front, given what is known about aliasing."""

    def __init__(self, function: Operation, aliasing: Aliasing, threads: int) -> None:
        super().__init__(ACCESSES)
        self._values, self._aliasing, self._threads = Values(function), aliasing, threads
        self._first_of_group = {number: group[0] for group in aliasing.groups or () for number in group}
        self.walk(function)

    def conflict(self, earlier: Earlier, later: Operation) -> bool:
        first = earlier.operation
        if ACCESSES[first.name] == ACCESSES[later.name] == "load" or self._commute(first, later):
            return False
        if first.name == later.name == "tt.store" and "tensor" not in first.text + later.text:
            return False  # a program's first thread stores all scalars
        crossed_loops = frozenset(self._values.counters[loop] for loop in earlier.back_edges)
        if not may_overlap(self._address(first), self._address(later), crossed_loops):
            return False
        if not (self._aliasing.writes_once and self._offsets(first) is self._offsets(later)):
            return True
        if crossed_loops:
            return not crossed_loops <= self._values.addresses[later].loops
        return not self._is_update(first, later)

    def _address(self, access: Operation) -> Value:
        address = self._values.addresses[access]
        if self._aliasing.groups is None:
            return replace(address, buffers=frozenset([ANYWHERE]))
        return replace(address, buffers=frozenset(self._first_of_group.get(each, each) for each in address.buffers))

    def _commute(self, *atomics: Operation) -> bool:
        """Atomics of one kind may run in any order, unless the kernel uses the values that they return."""
        kinds = {found and found[1] for found in (_COMMUTING.match(atomic.text) for atomic in atomics)}
        return len(kinds) == 1 and None not in kinds and self._values.used.isdisjoint(atomics)

    def _offsets(self, access: Operation) -> Operation:
        """The operation that defines the offsets which the access adds to an argument, or failing that its pointers."""
        producers = self._values.producers
        pointers = producers[access][0] if producers[access] else None
        if pointers and pointers.name == "tt.addptr":
            base, offsets = producers[pointers]
            if base and offsets and base.name == "tt.splat" and producers[base] == [None]:
                return offsets
        return pointers or access

    def _is_update(self, load: Operation, store: Operation) -> bool:
        """Whether each stored element is computed from the loaded element at the same position, and so follows it.

        That fails for a tensor with fewer elements than threads: several threads load each element, and only one stores
        it.
        """
        shape = _SHAPE.search(load.text)
        size = math.prod(map(int, shape[1].split("x")[:-1])) if shape else 1
        if (load.name, store.name) != ("tt.load", "tt.store") or size < self._threads:
            return False
        producers, seen = self._values.producers, set()
        waiting = [producers[store][1]]
        while waiting and load not in waiting:
            if (operation := waiting.pop()) and operation not in seen and operation.name.startswith(_ELEMENTWISE):
                seen.add(operation)
                waiting += producers[operation]
        return bool(waiting)
