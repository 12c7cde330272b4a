"""Softmax over rows. A row that fits a tile (WHOLE) is read once, a wider one twice."""

import triton
import triton.language as tl

from xpu_core_kernels._lib.kernels import (
    LOWEST,
    addresses,
    columns_inside,
    divide,
    exp,
    kernel,
    load_block,
    row_max,
    row_numbers,
    row_sum,
    store_block,
)


@triton.jit
def _load_scores(x_ptr, rows, stride, start, mask, VEC: tl.constexpr):
    pointers = addresses(x_ptr, rows, stride, start, mask.shape[1], VEC)
    return tl.load(pointers, mask=mask, other=float("-inf")).to(tl.float32)


@triton.jit
def _shares(powers, total, like):
    """In float32, a rounded reciprocal would show as a bias of the whole row."""
    return divide(powers, total) if like.dtype.element_ty == tl.float32 else powers * (1.0 / total)


@kernel
def softmax_forward(
    x_ptr,
    y_ptr,
    height: tl.int64,
    width: tl.int64,
    x_stride: tl.int64,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WHOLE: tl.constexpr,
    VEC: tl.constexpr,
):
    rows = row_numbers(tl.program_id(0), ROWS)
    if WHOLE:
        mask = (rows < height) & columns_inside(width, 0, COLUMNS, VEC)
        x = _load_scores(x_ptr, rows, x_stride, 0, mask, VEC)
        powers = exp(x - row_max(x), y_ptr)
        store_block(y_ptr, rows, width, 0, mask, _shares(powers, row_sum(powers), y_ptr), VEC)
    else:
        peak = tl.full((ROWS, 1), LOWEST, tl.float32)
        totals = tl.zeros((ROWS, COLUMNS), tl.float32)
        for start in range(0, width, COLUMNS):
            mask = (rows < height) & columns_inside(width, start, COLUMNS, VEC)
            x = _load_scores(x_ptr, rows, x_stride, start, mask, VEC)
            higher = tl.maximum(peak, row_max(x))
            totals = totals * exp(peak - higher, y_ptr) + exp(x - higher, y_ptr)
            peak = higher
        total = row_sum(totals)
        for start in range(0, width, COLUMNS):
            mask = (rows < height) & columns_inside(width, start, COLUMNS, VEC)
            x = _load_scores(x_ptr, rows, x_stride, start, mask, VEC)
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
    WHOLE: tl.constexpr,
    VEC: tl.constexpr,
):
    rows = row_numbers(tl.program_id(0), ROWS)
    if WHOLE:
        mask = (rows < height) & columns_inside(width, 0, COLUMNS, VEC)
        dy = load_block(dy_ptr, rows, dy_stride, 0, mask, VEC)
        y = load_block(y_ptr, rows, y_stride, 0, mask, VEC)
        dy -= row_sum(y * dy)
        if dx_ptr.dtype.element_ty == tl.float32:
            dy -= row_sum(y * dy)  # What rounding left of the first sum, which float32 is fine enough to show.
        store_block(dx_ptr, rows, width, 0, mask, y * dy, VEC)
    else:
        products = tl.zeros((ROWS, COLUMNS), tl.float32)
        for start in range(0, width, COLUMNS):
            mask = (rows < height) & columns_inside(width, start, COLUMNS, VEC)
            dy = load_block(dy_ptr, rows, dy_stride, start, mask, VEC)
            products += dy * load_block(y_ptr, rows, y_stride, start, mask, VEC)
        expected = row_sum(products)
        for start in range(0, width, COLUMNS):
            mask = (rows < height) & columns_inside(width, start, COLUMNS, VEC)
            dy = load_block(dy_ptr, rows, dy_stride, start, mask, VEC)
            y = load_block(y_ptr, rows, y_stride, start, mask, VEC)
            store_block(dx_ptr, rows, width, start, mask, y * (dy - expected), VEC)
