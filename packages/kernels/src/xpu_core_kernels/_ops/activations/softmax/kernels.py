"""Softmax over rows. A row that fits a tile is read once, a wider one twice."""

# A tuple of blocks grows from an empty one, which Triton lets nothing annotate.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from xpu_core_kernels._lib.kernels import (
    LOWEST,
    NEGATIVE_INFINITY,
    block_inside,
    blocks_max,
    blocks_sum,
    bulk_width,
    columns_inside,
    divide,
    exp,
    kernel,
    last_block,
    load_block,
    load_row,
    per_row,
    row_ends,
    row_max,
    row_numbers,
    row_sum,
    store_block,
    widen_again,
)


@triton.jit
def _shares(powers, total, dtype_ptr):
    """`powers / total`. In float32 it divides, since a rounded reciprocal would bias the whole row."""
    return divide(powers, total) if dtype_ptr.dtype.element_ty == tl.float32 else powers * (1.0 / total)


@kernel
def softmax_forward(
    x_ptr,
    y_ptr,
    height: tl.int64,
    width: tl.int64,
    x_stride: tl.int64,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCKS: tl.constexpr,
    STAGES: tl.constexpr,
    VEC: tl.constexpr,
    ENDS: tl.constexpr,
):
    rows = row_numbers(tl.program_id(0), ROWS)
    live, bulk = rows < height, bulk_width(width, ENDS)
    if ENDS:
        at_ends, in_ends = row_ends(rows, live, width, width)
        ends = load_block(x_ptr, rows, x_stride, at_ends, in_ends, 1, NEGATIVE_INFINITY)
    if BLOCKS > 0:
        blocks = load_row(x_ptr, rows, x_stride, 0, live, bulk, BLOCKS, COLUMNS, VEC, NEGATIVE_INFINITY)
        peak = tl.maximum(blocks_max(blocks, BLOCKS), row_max(ends)) if ENDS else blocks_max(blocks, BLOCKS)
        powers = ()
        for index in tl.static_range(BLOCKS):
            powers += (exp(blocks[index].to(tl.float32) - peak, y_ptr),)
        total = blocks_sum(powers, BLOCKS)
    else:
        peak = tl.maximum(row_max(ends), LOWEST) if ENDS else per_row(LOWEST, ROWS)
        powers = tl.zeros((ROWS, COLUMNS), tl.float32)
        for start in tl.range(0, bulk, COLUMNS, num_stages=STAGES):
            mask = live & columns_inside(bulk, start, COLUMNS, VEC)
            x = load_block(x_ptr, rows, x_stride, start, mask, VEC, NEGATIVE_INFINITY)
            higher = tl.maximum(peak, row_max(x))
            powers = powers * exp(peak - higher, y_ptr) + exp(x - higher, y_ptr)
            peak = higher
        total = row_sum(powers)
    if ENDS:
        ends = exp(ends - peak, y_ptr)
        total += row_sum(ends)
        store_block(y_ptr, rows, width, at_ends, in_ends, _shares(ends, total, y_ptr), 1)
    if BLOCKS > 0:
        for index in tl.static_range(BLOCKS):
            mask = live & block_inside(bulk, index, BLOCKS, COLUMNS, VEC)
            store_block(y_ptr, rows, width, index * COLUMNS, mask, _shares(powers[index], total, y_ptr), VEC)
    else:
        for done in tl.range(0, bulk, COLUMNS, num_stages=STAGES):
            start = last_block(bulk, COLUMNS) - done
            mask = live & columns_inside(bulk, start, COLUMNS, VEC)
            x = load_block(x_ptr, rows, x_stride, start, mask, VEC)
            store_block(y_ptr, rows, width, start, mask, _shares(exp(x - peak, y_ptr), total, y_ptr), VEC)


@kernel
def softmax_backward(
    dy_ptr,
    y_ptr,
    dx_ptr,
    height: tl.int64,
    width: tl.int64,
    dy_stride: tl.int64,
    y_stride: tl.int64,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCKS: tl.constexpr,
    STAGES: tl.constexpr,
    VEC: tl.constexpr,
    ENDS: tl.constexpr,
):
    # Last rows first: what the kernel before wrote last may still be in the cache.
    rows = row_numbers(tl.num_programs(0) - 1 - tl.program_id(0), ROWS)
    live, bulk = rows < height, bulk_width(width, ENDS)
    if ENDS:
        at_ends, in_ends = row_ends(rows, live, width, width)
        dy_ends = load_block(dy_ptr, rows, dy_stride, at_ends, in_ends, 1)
        y_ends = load_block(y_ptr, rows, y_stride, at_ends, in_ends, 1)
    if BLOCKS > 0:
        dys = load_row(dy_ptr, rows, dy_stride, 0, live, bulk, BLOCKS, COLUMNS, VEC)
        ys = load_row(y_ptr, rows, y_stride, 0, live, bulk, BLOCKS, COLUMNS, VEC)
        # A second pass corrects the rounding error of the first sum, which a float32 result would show.
        for _ in tl.static_range(2 if dx_ptr.dtype.element_ty == tl.float32 else 1):
            products = ys[0].to(tl.float32) * dys[0].to(tl.float32)
            for index in tl.static_range(1, BLOCKS):
                products += ys[index].to(tl.float32) * dys[index].to(tl.float32)
            expected = row_sum(products)
            if ENDS:
                expected += row_sum(y_ends * dy_ends)
                dy_ends -= expected
            centred = ()
            for index in tl.static_range(BLOCKS):
                centred += (widen_again(dys[index]) - expected,)
            dys = centred
        for index in tl.static_range(BLOCKS):
            mask = live & block_inside(bulk, index, BLOCKS, COLUMNS, VEC)
            store_block(dx_ptr, rows, width, index * COLUMNS, mask, widen_again(ys[index]) * dys[index], VEC)
    else:
        products = tl.zeros((ROWS, COLUMNS), tl.float32)
        for start in tl.range(0, bulk, COLUMNS, num_stages=STAGES):
            mask = live & columns_inside(bulk, start, COLUMNS, VEC)
            dy = load_block(dy_ptr, rows, dy_stride, start, mask, VEC)
            products += dy * load_block(y_ptr, rows, y_stride, start, mask, VEC)
        expected = row_sum(products)
        if ENDS:
            expected += row_sum(y_ends * dy_ends)
            dy_ends -= expected
        for done in tl.range(0, bulk, COLUMNS, num_stages=STAGES):
            start = last_block(bulk, COLUMNS) - done
            mask = live & columns_inside(bulk, start, COLUMNS, VEC)
            dy = load_block(dy_ptr, rows, dy_stride, start, mask, VEC)
            y = load_block(y_ptr, rows, y_stride, start, mask, VEC)
            store_block(dx_ptr, rows, width, start, mask, y * (dy - expected), VEC)
    if ENDS:
        store_block(dx_ptr, rows, width, at_ends, in_ends, y_ends * dy_ends, 1)
