"""Block sizes and warps, worked out from the hardware's properties. Nothing is timed, and row counts play no part."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from xpu_core import Target
from xpu_core_kernels._lib.layout import vector_size

_LANES = 32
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
    prefetch_bytes: int = 0
    """Local memory of a core that may hold rows loaded ahead."""
    warps_per_core: int = 32
    ragged_per_lane: int = 0
    """In place of `per_lane`, for widths that allow no wide accesses, where each element needs its own address."""


def choose(budget: Budget, width: int, item_bytes: int) -> Tile:
    """The tile for rows of `width` elements."""
    if budget.ragged_per_lane and vector_size(width) == 1:
        budget = budget._replace(per_lane=budget.ragged_per_lane)
    columns = max(1 << (width - 1).bit_length(), budget.min_columns)
    whole_rows = columns <= max(budget.per_lane, budget.max_lane_bytes // item_bytes) * _LANES * budget.max_warps
    if not whole_rows:
        columns = budget.per_lane * _LANES * budget.max_warps
    elements = max(columns, budget.per_lane * _LANES * budget.warps)
    warps = min(elements // (budget.per_lane * _LANES), budget.max_warps)
    programs = max(budget.warps_per_core // warps, 1)
    # A stage holds a tile of up to three inputs. With room for only one, loading ahead overlaps nothing.
    ahead = min(budget.prefetch_bytes // (programs * 3 * elements * item_bytes), 3)
    register_bound = elements > budget.per_lane * _LANES * warps
    return Tile(
        elements // columns, columns, warps, whole_rows, ahead + 1 if ahead > 1 else 1, programs, register_bound
    )


class IntelLimits:
    """Makes the largest tiles that fit the small register file, which lets twice as many threads run as the large one.

    A kernel that keeps `share` times as many values for each element gets that share of a lane's elements.
    """

    def __init__(self, target: Target) -> None:
        # 128 registers of 64 bytes give each of 32 lanes 64 words. Addresses, masks and temporaries take most of them.
        self.per_lane = target.register_bytes // 8
        self.max_warps = min(target.max_work_group_size // _LANES, 32)
        self.warps = min(self.max_warps, 8)

    def whole_rows(self) -> Budget:
        """Spends all warps, if need be, on keeping a row whole."""
        return Budget(self.per_lane, self.warps, self.max_warps)

    def stacked_rows(self, share: int) -> Budget:
        return Budget(self.per_lane // share, self.warps, self.warps)

    def single_rows(self, share: int, max_warps: int) -> Budget:
        """Stacked rows would need their addresses and statistics in every lane."""
        per_lane = self.per_lane // share
        return Budget(per_lane, 1, max_warps, min_columns=per_lane * _LANES, warps_per_core=64)


_ON_CPU = Budget(8, 1, 1, min_columns=128, warps_per_core=4)


@dataclass(frozen=True, eq=False)
class Tiling:
    """One kernel's budget on each kind of hardware."""

    cuda: Callable[[int], Budget]
    """From the bytes of shared memory that may hold rows loaded ahead. Tuned on an H100."""
    intel: Callable[[IntelLimits], Budget]
    cpu: Budget = _ON_CPU
    """For the CPU device without a target: few distinct tiles, of one warp, since barriers make its builds slow."""
