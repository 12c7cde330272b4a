"""Block sizes and warps, worked out from the hardware's properties. Nothing is timed, and row counts play no part."""

from typing import Literal, NamedTuple

from xpu_core import Target

from ._layout import vector_size

Kind = Literal[
    "norm_forward",
    "rms_norm_backward",
    "layer_norm_backward",
    "norm_row_sums",
    "column_sums",
    "softmax_forward",
    "softmax_backward",
    "glu",
    "rope",
    "loss_scan",
    "loss_scan_smooth",
    "loss_total",
    "loss_backward",
]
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
    crowded: bool = False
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
    crowded = elements > budget.per_lane * _LANES * warps
    return Tile(elements // columns, columns, warps, whole_rows, ahead + 1 if ahead > 1 else 1, programs, crowded)


def cuda_budgets(shared_memory_bytes: int) -> dict[Kind, Budget]:
    """Tuned on an H100."""
    prefetch = shared_memory_bytes - 16384
    return {
        "norm_forward": Budget(32, 1, 16, max_lane_bytes=128),
        "rms_norm_backward": Budget(16, 2, 16, max_lane_bytes=64, prefetch_bytes=prefetch, warps_per_core=8),
        "layer_norm_backward": Budget(16, 4, 8, max_lane_bytes=128, prefetch_bytes=prefetch, warps_per_core=12),
        "norm_row_sums": Budget(16, 8, 8),
        "column_sums": Budget(16, 8, 8),
        "softmax_forward": Budget(32, 2, 16, max_lane_bytes=128),
        "softmax_backward": Budget(16, 4, 16, max_lane_bytes=128),
        "glu": Budget(8, 8, 8),
        "rope": Budget(8, 1, 1),
        "loss_scan": Budget(16, 4, 4, prefetch_bytes=prefetch),
        "loss_scan_smooth": Budget(16, 4, 4),
        "loss_total": Budget(16, 8, 8, min_columns=4),
        "loss_backward": Budget(16, 8, 8),
    }


def intel_budgets(target: Target) -> dict[Kind, Budget]:
    """The largest tiles that fit the small register file, which lets twice as many threads run as the large one."""
    # 128 registers of 64 bytes give each of 32 lanes 64 words. Addresses, masks and temporaries take most of them.
    light = target.register_bytes // 8
    most = min(target.max_work_group_size // _LANES, 32)
    some = min(most, 8)
    forward = Budget(light, some, most)

    def single_rows(per_lane: int, max_warps: int) -> Budget:
        """Stacked rows would need their addresses and statistics in every lane."""
        return Budget(per_lane, 1, max_warps, min_columns=per_lane * _LANES, warps_per_core=64)

    return {
        "norm_forward": forward._replace(ragged_per_lane=light // 2),
        "rms_norm_backward": single_rows(light // 2, most)._replace(ragged_per_lane=light // 4),
        "layer_norm_backward": single_rows(light // 2, most),
        "norm_row_sums": single_rows(light // 2, some),
        "column_sums": Budget(light // 2, some, some),
        "softmax_forward": forward,
        "softmax_backward": forward,
        "glu": Budget(light // 2, some, some),
        "rope": Budget(light // 4, some, some),
        "loss_scan": single_rows(light, some),
        "loss_scan_smooth": single_rows(light // 4, 1),  # a maximum across warps would spill on dg2
        "loss_total": Budget(4, some, some, min_columns=4),
        "loss_backward": single_rows(light // 2, some),
    }


def cpu_budgets() -> dict[Kind, Budget]:
    """For the CPU device without a target: few distinct tiles, of one warp, since barriers make its builds slow."""
    rows = Budget(8, 1, 1, min_columns=128, warps_per_core=4)
    narrow = Budget(8, 1, 1)
    return {
        "norm_forward": rows,
        "rms_norm_backward": rows,
        "layer_norm_backward": rows,
        "norm_row_sums": rows,
        "column_sums": narrow,
        "softmax_forward": rows,
        "softmax_backward": rows,
        "glu": rows,
        "rope": Budget(4, 1, 1, min_columns=32),
        "loss_scan": rows,
        "loss_scan_smooth": rows,
        "loss_total": Budget(8, 1, 1, min_columns=4),
        "loss_backward": rows,
    }
