"""Block sizes and warps, worked out from the hardware's properties. Nothing is timed, and row counts play no part."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

from xpu_core import Target

LANES = 32
"""Lanes in a warp: fixed on CUDA, and Triton's default sub-group size on Intel."""
LONG_ROW = 1 << 30
"""A width that no tile holds. A kernel that asks for it gets one tile, and so one build, for all widths."""


class Registers(IntEnum):
    """How much room a tile leaves a kernel that needs its rows again after a reduction."""

    SPARE = 0
    """It can keep them in float32."""
    ENOUGH = 1
    """It keeps them in their own dtype."""
    SHORT = 2
    """It should also load again what it can."""


class Tile(NamedTuple):
    """The part of a matrix that one program handles at a time."""

    rows: int
    columns: int
    warps: int
    whole_rows: bool
    """Whether a row fits, so that it can stay in registers between a reduction and its use."""
    stages: int = 1
    """Depth of the load pipeline, in kernels that loop. On an Intel GPU, 1 leaves out all prefetches."""
    programs_per_core: int = 1
    """How many programs share a core, in kernels that loop over rows."""
    registers: Registers = Registers.ENOUGH
    lanes: int = LANES
    blocks: int = 1
    """How many blocks of `columns` lie side by side."""


class Budget(NamedTuple):
    """What one kind of kernel can afford on one kind of hardware."""

    per_lane: int
    """The elements of a block that each lane holds."""
    warps: int
    """The preferred number of warps. Narrow rows are stacked to fill them."""
    max_warps: int
    """The most warps that a program may have, if it takes more to hold a row whole."""
    min_columns: int = 16
    """Narrower rows are padded to this width, and share a build."""
    max_columns: float = math.inf
    prefetch_bytes: int = 0
    """Local memory of a core that may hold rows loaded ahead."""
    warps_per_core: int = 32
    lanes: int = LANES
    max_blocks: int = 1
    """Blocks that a whole row may be held as. They are made as narrow as this allows."""
    registers: Registers = Registers.ENOUGH
    max_stages: int = 4


def choose(budgets: Sequence[Budget], width: int, item_bytes: int) -> Tile:
    """The tile of the first budget that holds a row of `width` elements. The last one cuts a row that none holds."""
    for budget in budgets:
        columns = max(1 << ((width - 1) // budget.max_blocks).bit_length(), budget.min_columns)
        most = budget.per_lane * budget.lanes * budget.max_warps
        if columns <= min(most, budget.max_columns):
            return _tile(budget, columns, -(-width // columns), True, item_bytes)
    return _tile(budget, most, 1, False, item_bytes)


def _tile(budget: Budget, columns: int, blocks: int, whole_rows: bool, item_bytes: int) -> Tile:
    per_warp = budget.per_lane * budget.lanes
    elements = max(columns, per_warp * budget.warps)
    warps = elements // per_warp
    programs = max(budget.warps_per_core // warps, 1)
    # A stage holds a tile of up to three inputs. With room for only one, loading ahead overlaps nothing.
    ahead = min(budget.prefetch_bytes // (programs * 3 * blocks * elements * item_bytes), budget.max_stages - 1)
    rows, stages = elements // columns, ahead + 1 if ahead > 1 else 1
    return Tile(rows, columns, warps, whole_rows, stages, programs, budget.registers, budget.lanes, blocks)


class CudaLimits(NamedTuple):
    room: int
    """The bytes of a core's shared memory that may hold rows loaded ahead."""
    ragged: bool
    """Whether rows are unaligned."""
    access: int
    """The elements that a lane moves at once."""

    def blocks(self, most: int, warps: int, max_warps: int, **rest: Any) -> Budget:
        """A budget for a row held as at most `most` blocks, in each of which a lane makes one access."""
        return Budget(self.access, warps, max_warps, max_blocks=most, **rest)

    def short_rows(self, warps: int, **rest: Any) -> list[Budget]:
        """Budgets for rows so short that wider blocks would leave a program too little to do."""
        if self.access == 1:
            return [Budget(2, 4, 4, max_blocks=4, max_columns=16, **rest)]
        pair = 2 * self.access
        return [] if self.ragged else [self.blocks(3, warps, warps, min_columns=pair, max_columns=pair, **rest)]

    def rows(self) -> list[Budget]:
        """Budgets for a kernel that holds little besides its rows, as long as several programs fit a core."""
        if self.access == 1:
            return [
                *self.short_rows(4),
                self.blocks(6, 4, 4, max_columns=LANES),
                self.blocks(16, 4, 16, min_columns=LANES),
            ]
        # Many narrow blocks would cut too many sectors in two.
        four_lanes = self.blocks(
            5 if self.ragged else 4, 1, 1, min_columns=4 * self.access, max_columns=4 * self.access
        )
        return [*self.short_rows(1), four_lanes, self.blocks(7, 1, 8, min_columns=8 * self.access)]

    def widest_rows(self, tensors: int) -> Budget:
        """Fills a core's registers with a row: of one tensor in float32, or of two in their own dtype."""
        return self.blocks(13, 1, 32 if tensors == 1 and self.access == 4 else 16)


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
        """A budget that takes as many warps as a work-group has, if that lets it hold a row whole."""
        return self.single_rows(1, 32) if self._ends else self._budget(1, 8, 32)

    def stacked_rows(self, share: int) -> Budget:
        return self._budget(share, 8, 8)

    def single_rows(self, share: int, max_warps: int) -> Budget:
        """A budget of one row a program. Stacked rows would need their addresses and statistics in every lane."""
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
    narrowest_cut_on_cuda: int = 0
    """Narrower unaligned rows are moved element by element there, which costs less than their ends."""


def cuda_budgets(room: int, tiling: Tiling, item_bytes: int, vector: int, ends: bool) -> Sequence[Budget]:
    return tiling.cuda(CudaLimits(room, ends or vector == 1, min(vector, 16 // item_bytes)))
