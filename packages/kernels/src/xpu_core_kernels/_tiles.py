"""Block sizes and warps, worked out from the hardware's properties. Nothing is timed, and row counts play no part."""

from typing import Literal, NamedTuple

from xpu_core import Target

Kind = Literal[
    "norm_forward",
    "norm_backward",
    "norm_backward_bias",
    "norm_statistics",
    "column_sums",
    "softmax_forward",
    "softmax_backward",
    "glu",
    "rope",
    "loss_scan",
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
    """Depth of the load pipeline, in kernels that loop over rows."""
    programs_per_core: int = 1
    """How many programs share a core, in kernels that loop over rows."""


class Budget(NamedTuple):
    """What one kind of kernel can afford on one kind of hardware."""

    per_lane: int
    """Elements of a tile that a lane holds by choice."""
    warps: int
    """Warps by choice. Narrow rows are stacked to fill them."""
    max_warps: int
    """Warps that may be spent on keeping a row whole."""
    max_per_lane: int
    """Elements per lane that may be spent on keeping a row whole."""
    min_columns: int = 16
    """Narrower rows share the build for this width."""
    prefetch_bytes: int = 0
    """Local memory of a core that may hold rows loaded ahead."""
    warps_per_core: int = 32


def choose(budget: Budget, width: int, item_bytes: int) -> Tile:
    """The tile for rows of `width` elements."""
    columns = max(1 << (width - 1).bit_length(), budget.min_columns)
    preferred = budget.per_lane * _LANES * budget.warps
    whole_rows = columns <= budget.max_per_lane * _LANES * budget.max_warps
    if not whole_rows:
        columns = preferred
    elements = max(columns, preferred)
    warps = min(elements // (budget.per_lane * _LANES), budget.max_warps)
    programs = max(budget.warps_per_core // warps, 1)
    # A stage holds a tile of up to three inputs.
    stages = min(1 + budget.prefetch_bytes // (programs * 3 * elements * item_bytes), 3)
    return Tile(elements // columns, columns, warps, whole_rows, stages, programs)


def cuda_budgets(shared_memory_bytes: int) -> dict[Kind, Budget]:
    """Tuned on an H100."""
    prefetch = shared_memory_bytes - 16384
    return {
        "norm_forward": Budget(16, 4, 16, 64),
        "norm_backward": Budget(16, 4, 16, 32, prefetch_bytes=prefetch, warps_per_core=16),
        "norm_backward_bias": Budget(16, 4, 16, 32, prefetch_bytes=prefetch, warps_per_core=16),
        "norm_statistics": Budget(8, 16, 16, 8),
        "column_sums": Budget(16, 8, 8, 16),
        "softmax_forward": Budget(16, 4, 16, 64),
        "softmax_backward": Budget(16, 4, 16, 32),
        "glu": Budget(8, 4, 4, 8),
        "rope": Budget(8, 2, 2, 8),
        "loss_scan": Budget(32, 4, 4, 32),
        "loss_backward": Budget(16, 4, 4, 16),
    }


def intel_budgets(target: Target) -> dict[Kind, Budget]:
    """The largest tiles that fit the small register file, which lets twice as many threads run as the large one."""
    # 128 registers of 64 bytes give each of 32 lanes 64 words. Addresses, masks and temporaries take most of them.
    light = target.register_bytes // 8
    heavy = light // 2
    most = min(target.max_work_group_size // _LANES, 32)
    some = min(most, 8)
    return {
        "norm_forward": Budget(light, some, most, light),
        "norm_backward": Budget(heavy, some, most, heavy),
        "norm_backward_bias": Budget(heavy, some, most, heavy),
        "norm_statistics": Budget(heavy, some, some, heavy),
        "column_sums": Budget(heavy, some, some, heavy),
        "softmax_forward": Budget(light, some, most, light),
        "softmax_backward": Budget(light, some, most, light),
        "glu": Budget(heavy, some, some, heavy),
        "rope": Budget(heavy // 2, some, some, heavy // 2),
        "loss_scan": Budget(heavy, some, some, heavy),
        "loss_backward": Budget(heavy, some, some, heavy),
    }


def cpu_budgets() -> dict[Kind, Budget]:
    """For the CPU device without a target: few distinct tiles, of one warp, since barriers make its builds slow."""
    rows = Budget(8, 1, 1, 8, min_columns=128, warps_per_core=4)
    narrow = Budget(8, 1, 1, 8)
    return {
        "norm_forward": rows,
        "norm_backward": rows,
        "norm_backward_bias": rows,
        "norm_statistics": rows,
        "column_sums": narrow,
        "softmax_forward": rows,
        "softmax_backward": rows,
        "glu": rows,
        "rope": Budget(4, 1, 1, 4, min_columns=32),
        "loss_scan": rows,
        "loss_backward": rows,
    }
