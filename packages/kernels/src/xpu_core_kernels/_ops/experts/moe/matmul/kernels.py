"""Grouped matmuls. One program sums each element of a result, in a fixed order.

With PROGRAMS, so many programs share the tiles in turn, and the loads of a tile overlap the end of the one before it.
Without, each program has one tile.
"""

import triton
import triton.language as tl

from xpu_core_kernels._lib.kernels import kernel
from xpu_core_kernels._ops.experts.moe.matmul.blocks.kernels import (
    BLOCK_IO,
    POINTERS,
    TMA,
    load_matrix,
    load_sorted,
    load_stacked,
    store_matrix,
    store_sorted,
    store_stacked,
)


@triton.jit
def _accumulate(a, b, total, lost):
    """Add `a @ b` to `total`. In float32 the sum is compensated (Kahan), to be as accurate as a library's product."""
    if a.dtype == tl.float32:
        step = tl.dot(a, b, lost, input_precision="ieee")
        larger = total + step
        lost = tl.where(tl.abs(larger) < float("inf"), step - (larger - total), 0.0)
        total = larger
    else:
        total = tl.dot(a, b, total)
    return total, lost


@triton.jit
def _steps(depth, DEPTH: tl.constexpr, ACCESS: tl.constexpr):
    steps = tl.cdiv(depth, DEPTH)
    if ACCESS == TMA:
        # Triton flattens only a loop that is known to run. For an empty group, the one step loads zeros.
        steps = tl.maximum(steps, 1)
        tl.assume(steps > 0)
    return steps


@triton.jit
def _group(bounds_ptr, expert):
    start = tl.load(bounds_ptr + expert)
    return start, tl.load(bounds_ptr + expert + 1) - start


@kernel
def moe_schedule(bounds_ptr, schedule_ptr, count: tl.int64, ROWS: tl.constexpr, BAND: tl.constexpr):
    """Cuts each group into even bands of about BAND strips, and each strip has ROWS rows.

    The schedule is made of entries of four numbers. The first has the number of strips. One for each strip follows,
    which describes its band: the expert, the first row, the height and the first strip.
    """
    expert = tl.program_id(0)
    earlier = tl.zeros((32,), tl.int32)
    for block in range(0, expert, 32):
        others = block + tl.arange(0, 32)
        _, heights = _group(bounds_ptr, tl.minimum(others, expert))
        earlier += tl.where(others < expert, tl.cdiv(heights, ROWS), 0)
    first = tl.sum(earlier, 0)
    start, height = _group(bounds_ptr, expert)
    strips = tl.cdiv(height, ROWS)
    tl.store(schedule_ptr, first + strips, mask=expert == count - 1)
    size = tl.cdiv(strips, tl.maximum((strips + BAND // 2) // BAND, 1))
    for block in range(0, strips, 32):
        strip = block + tl.arange(0, 32)
        top, entry, exists = strip // size * size, schedule_ptr + 4 + 4 * (first + strip).to(tl.int64), strip < strips
        tl.store(entry, expert, mask=exists)
        tl.store(entry + 1, start + top * ROWS, mask=exists)
        tl.store(entry + 2, tl.minimum(height - top * ROWS, size * ROWS), mask=exists)
        tl.store(entry + 3, first + top, mask=exists)


@triton.jit
def _matmul_tile(
    x,
    matrices,
    y,
    schedule_ptr,
    width,
    depth,
    spacing,
    stride,
    tile,
    TRANSPOSED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
    ACCESS: tl.constexpr,
):
    across = tl.cdiv(width, COLUMNS)
    entry = schedule_ptr + 4 + 4 * (tile // across).to(tl.int64)
    expert, start, height = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    place, strips = tile - tl.load(entry + 3) * across, tl.cdiv(height, ROWS)
    row, column = place % strips * ROWS, place // strips * COLUMNS
    total, lost = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in tl.range(_steps(depth, DEPTH, ACCESS), num_stages=STAGES):
        at = step * DEPTH
        a = load_sorted(x, start, height, depth, row, at, ROWS, DEPTH, False, ACCESS)
        if TRANSPOSED:
            b = load_stacked(matrices, expert, spacing, width, depth, stride, column, at, COLUMNS, DEPTH, True, ACCESS)
        else:
            b = load_stacked(matrices, expert, spacing, depth, width, stride, at, column, DEPTH, COLUMNS, False, ACCESS)
        total, lost = _accumulate(a, b, total, lost)
    store_sorted(y, start, height, width, row, column, total, ACCESS)


@kernel
def moe_matmul(
    x,
    matrices,
    y,
    schedule_ptr,
    width,
    depth,
    spacing,
    stride,
    TRANSPOSED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
    ACCESS: tl.constexpr,
    PROGRAMS: tl.constexpr,
):
    tiles = tl.load(schedule_ptr) * tl.cdiv(width, COLUMNS)
    # fmt: off
    if PROGRAMS:
        for tile in tl.range(tl.program_id(0), tiles, PROGRAMS, num_stages=STAGES, flatten=True):
            _matmul_tile(
                x, matrices, y, schedule_ptr, width, depth, spacing, stride, tile,
                TRANSPOSED, ROWS, COLUMNS, DEPTH, STAGES, ACCESS,
            )
    elif tl.program_id(0) < tiles:
        _matmul_tile(
            x, matrices, y, schedule_ptr, width, depth, spacing, stride, tl.program_id(0),
            TRANSPOSED, ROWS, COLUMNS, DEPTH, STAGES, ACCESS,
        )
    # fmt: on


@triton.jit
def _padded_group(transposed_ptr, expert, start, height, DEPTH: tl.constexpr):
    """Where a group starts in the transpose of a sorted matrix, and its length. Both are multiples of DEPTH."""
    return transposed_ptr + (start // DEPTH + expert) * DEPTH, tl.cdiv(height, DEPTH) * DEPTH


@kernel
def moe_transpose(x_ptr, transposed_ptr, bounds_ptr, width, stride, DEPTH: tl.constexpr, COLUMNS: tl.constexpr):
    across = tl.cdiv(width, COLUMNS)
    expert, column = tl.program_id(0) // across, tl.program_id(0) % across * COLUMNS
    start, height = _group(bounds_ptr, expert)
    base, length = _padded_group(transposed_ptr, expert, start, height, DEPTH)
    for row in range(0, height, DEPTH):
        block = load_sorted(x_ptr, start, height, width, row, column, DEPTH, COLUMNS, True, POINTERS)
        store_matrix(base, width, length, stride, column, row, block, POINTERS)


@triton.jit
def _gradient_tile(
    left,
    right,
    gradient,
    bounds_ptr,
    height,
    width,
    stride,
    tile,
    BAND: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
    ACCESS: tl.constexpr,
):
    down, across = tl.cdiv(height, ROWS), tl.cdiv(width, COLUMNS)
    expert, place = tile // (down * across), tile % (down * across)
    top = place // (BAND * across) * BAND
    place, strips = place - top * across, tl.minimum(down - top, BAND)
    row, column = (top + place % strips) * ROWS, place // strips * COLUMNS
    start, depth = _group(bounds_ptr, expert)
    if ACCESS == BLOCK_IO:
        base, length = _padded_group(left, expert, start, depth, DEPTH)
    total, lost = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    # Intel's pipeliner prefetches before a loop's first test. An empty group's surfaces have no rows or no columns,
    # which is undefined, and the last one's lie past the tensor.
    if depth > 0 if ACCESS == BLOCK_IO else True:
        for step in tl.range(_steps(depth, DEPTH, ACCESS), num_stages=STAGES):
            if ACCESS == BLOCK_IO:
                a = load_matrix(base, height, length, stride, row, step * DEPTH, ROWS, DEPTH, False, ACCESS)
            else:
                a = load_sorted(left, start, depth, height, step * DEPTH, row, DEPTH, ROWS, True, ACCESS)
            b = load_sorted(right, start, depth, width, step * DEPTH, column, DEPTH, COLUMNS, False, ACCESS)
            total, lost = _accumulate(a, b, total, lost)
    store_stacked(gradient, expert, height, width, row, column, total, ACCESS)


@kernel
def moe_weight_gradient(
    left,
    right,
    gradient,
    bounds_ptr,
    count: tl.int64,
    height,
    width,
    stride,
    BAND: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
    ACCESS: tl.constexpr,
    PROGRAMS: tl.constexpr,
):
    """With BLOCK_IO, `left` is already transposed, and has that `stride`."""
    tiles = count.to(tl.int32) * tl.cdiv(height, ROWS) * tl.cdiv(width, COLUMNS)
    # fmt: off
    if PROGRAMS:
        for tile in tl.range(tl.program_id(0), tiles, PROGRAMS, num_stages=STAGES, flatten=True):
            _gradient_tile(
                left, right, gradient, bounds_ptr, height, width, stride, tile,
                BAND, ROWS, COLUMNS, DEPTH, STAGES, ACCESS,
            )
    elif tl.program_id(0) < tiles:  # Always so, but Intel's Triton 3.3 crashes on this loop outside a branch.
        _gradient_tile(
            left, right, gradient, bounds_ptr, height, width, stride, tl.program_id(0),
            BAND, ROWS, COLUMNS, DEPTH, STAGES, ACCESS,
        )
    # fmt: on
