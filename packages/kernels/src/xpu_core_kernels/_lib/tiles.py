"""Block sizes and warps, worked out from the hardware's properties. Nothing is timed, and row counts play no part."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from xpu_core import Target

LANES = 32
"""Lanes in a warp: fixed on CUDA, and Triton's default sub-group size on Intel."""


class Tile(NamedTuple):
    """The part of a matrix that one program handles at a time."""

    rows: int
    columns: int
    warps: int
    whole_rows: bool
    """Whether a row fits, so that it can stay in registers between a reduction and its use."""
    stages: int = 1
    """Depth of the load pipeline, in kernels that loop."""
    programs_per_core: int = 1
    """How many programs share a core, in kernels that loop over rows."""
    register_bound: bool = False
    """Whether a lane holds more than it would by choice."""
    lanes: int = LANES


class Budget(NamedTuple):
    """What one kind of kernel can afford on one kind of hardware."""

    per_lane: int
    """Elements of a tile that a lane holds by choice."""
    warps: int
    """Warps by choice. Narrow rows are stacked to fill them."""
    max_warps: int
    """Warps that may be spent on keeping a row whole."""
    max_lane_bytes: int = 0
    """Bytes of a row that a lane may hold, if that is more than `per_lane` elements and keeps the row whole."""
    min_columns: int = 16
    """Narrower rows share the build for this width."""
    max_columns: float = math.inf
    min_fill: float = 0.0
    """The share of a tile's columns that a row must fill. The rest is padding, which costs registers and time."""
    prefetch_bytes: int = 0
    """Local memory of a core that may hold rows loaded ahead."""
    warps_per_core: int = 32
    lanes: int = LANES


def choose(budgets: Sequence[Budget], width: int, item_bytes: int) -> Tile:
    """The tile of the first budget that holds a row of `width` elements. The last one cuts a row that none holds."""
    for budget in budgets:
        columns = max(1 << (width - 1).bit_length(), budget.min_columns)
        most = max(budget.per_lane, budget.max_lane_bytes // item_bytes) * budget.lanes * budget.max_warps
        if columns <= min(most, budget.max_columns) and width >= budget.min_fill * columns:
            return _tile(budget, columns, True, item_bytes)
    return _tile(budget, budget.per_lane * budget.lanes * budget.max_warps, False, item_bytes)


def _tile(budget: Budget, columns: int, whole_rows: bool, item_bytes: int) -> Tile:
    per_warp = budget.per_lane * budget.lanes
    elements = max(columns, per_warp * budget.warps)
    warps = min(elements // per_warp, budget.max_warps)
    programs = max(budget.warps_per_core // warps, 1)
    # A stage holds a tile of up to three inputs. With room for only one, loading ahead overlaps nothing.
    ahead = min(budget.prefetch_bytes // (programs * 3 * elements * item_bytes), 3)
    stages, register_bound = ahead + 1 if ahead > 1 else 1, elements > per_warp * warps
    return Tile(elements // columns, columns, warps, whole_rows, stages, programs, register_bound, budget.lanes)


class CudaLimits(NamedTuple):
    room: int
    """The bytes of a core's shared memory that may hold rows loaded ahead."""
    ragged: bool
    """Whether rows are unaligned. Their scalar accesses are cheapest in small tiles of one warp."""


class IntelLimits:
    """Makes the largest tiles that fit the small register file, which lets twice as many threads run as the large one.

    A kernel that keeps `share` times as many values for each element gets that share of a warp's elements. Its warps
    have half the lanes, so that a lane still has enough elements for a wide access.
    """

    def __init__(self, target: Target, vector: int, ends: bool) -> None:
        # 128 registers of 64 bytes give each of 32 lanes 64 words. Addresses, masks and temporaries take most of them,
        # and more where each element needs its own address.
        self._per_warp = target.register_bytes // 8 * LANES // (2 if vector < 8 else 1)
        self._work_group, self._ends = target.max_work_group_size, ends
        #: Whether a row's ends take a large part of the registers.
        self.has_costly_ends = ends and target.register_bytes < 64

    def whole_rows(self) -> Budget:
        """Spends all warps, if need be, on keeping a row whole."""
        return self.single_rows(1, 32) if self._ends else self._budget(1, 8, 32)

    def stacked_rows(self, share: int) -> Budget:
        return self._budget(share, 8, 8)

    def single_rows(self, share: int, max_warps: int) -> Budget:
        """Stacked rows would need their addresses and statistics in every lane."""
        budget = self._budget(share, 1, max_warps)
        return budget._replace(min_columns=budget.per_lane * budget.lanes, warps_per_core=64)

    def _budget(self, share: int, warps: int, max_warps: int) -> Budget:
        lanes = LANES if share == 1 else LANES // 2
        most = min(self._work_group // lanes, max_warps)
        return Budget(self._per_warp // share // lanes, min(warps, most), most, lanes=lanes)


_ON_CPU = Budget(8, 1, 1, min_columns=128, warps_per_core=4)


@dataclass(frozen=True, eq=False)
class Tiling:
    """One kernel's budgets on each kind of hardware."""

    cuda: Callable[[CudaLimits], Sequence[Budget]]
    """From narrow rows to wide ones. Tuned on Hopper GPUs."""
    intel: Callable[[IntelLimits], Budget]
    cpu: Budget = _ON_CPU
    """For the CPU device without a target: few distinct tiles, of one warp, since barriers make its builds slow."""
