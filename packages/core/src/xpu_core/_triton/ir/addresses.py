"""The abstract values of the address analysis: which arguments a value may point into, and its affine offset."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, eq=False)
class Symbol:
    """A scalar whose value is unknown."""

    #: The counters of the loops in which it may vary. A counter is itself a symbol, for the iteration number.
    loops: frozenset[Symbol] = frozenset()
    #: For a counter, how many iterations its loop has, if that is constant.
    trips: int | None = None


@dataclass(frozen=True)
class Affine:
    """Each element is the sum of `coefficient * symbol` over `terms`, plus some number from `low` to `high`."""

    terms: Mapping[Symbol, int] = field(default_factory=dict)
    low: int = 0
    high: int = 0
    #: Parts of the distance from `low` to `high` that are covered in strides, as a tile's rows are: (stride, distance).
    strided: tuple[tuple[int, int], ...] = ()

    @property
    def constant(self) -> int | None:
        return self.low if not self.terms and self.low == self.high else None

    def __add__(self, other: Affine) -> Affine:
        sums = {each: self.terms.get(each, 0) + other.terms.get(each, 0) for each in {*self.terms, *other.terms}}
        terms = {each: n for each, n in sums.items() if n}
        return Affine(terms, self.low + other.low, self.high + other.high, self.strided + other.strided)

    def __mul__(self, factor: int) -> Affine:
        low, high = sorted((self.low * factor, self.high * factor))
        parts = self.strided or ((1, self.high - self.low),)
        strided = tuple((abs(stride * factor), abs(part * factor)) for stride, part in parts if part and factor)
        return Affine({each: n * factor for each, n in self.terms.items() if factor}, low, high, strided)

    def __sub__(self, other: Affine) -> Affine:
        return self + other * -1


@dataclass(frozen=True)
class Value:
    #: The pointer arguments that it may point into, numbered from 0. `ANYWHERE` stands for all memory.
    buffers: frozenset[int] = frozenset()
    #: None if the offset is not affine.
    offset: Affine | None = None
    #: The counters of the loops that it may change with.
    loops: frozenset[Symbol] = frozenset()


ANYWHERE = -1


def may_overlap(earlier: Value, later: Value, back_edges: frozenset[Symbol] | None) -> bool:
    """Whether two accesses may touch the same address.

    `back_edges` has the counters of the loops that began a new iteration between the two. With None, offsets are
    ignored and any shared buffer counts.
    """
    if not (earlier.buffers & later.buffers or ANYWHERE in earlier.buffers | later.buffers):
        return False
    first, second = earlier.offset, later.offset
    if back_edges is None or first is None or second is None or first.terms != second.terms:
        return True
    changing = [each for each in first.terms if each in back_edges or each.loops & back_edges]
    if not back_edges:
        return first.low <= second.high and second.low <= first.high
    if len(back_edges) > 1 or changing != list(back_edges):
        return True
    step, trips = first.terms[changing[0]], changing[0].trips  # the later access is at least one step further on
    if trips and trips > 1 and _skips_zero(second - first + Affine({}, 1, trips - 1) * step):
        return False
    return second.low + step <= first.high if step > 0 else second.high + step >= first.low


def _skips_zero(distance: Affine) -> bool:
    """Whether it always lies between two multiples of one of its strides, as that of two tiles side by side does."""
    for stride, _ in distance.strided:
        width = distance.high - distance.low - sum(part for each, part in distance.strided if each % stride == 0)
        if 0 < distance.low % stride < stride - width:
            return True
    return False
