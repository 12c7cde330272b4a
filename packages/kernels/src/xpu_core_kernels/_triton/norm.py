"""RMSNorm, residual add + RMSNorm and LayerNorm (CENTER), which differ in a few terms.

A row that fits a tile (WHOLE) is read once in each direction. A wider one is read again after its sums are known. The
forward pass saves no statistics: the backward pass has the row in hand anyway.
"""

# Triton 3.3 goes on compiling what follows a `return` inside an `if`, so the `else` is needed.
# ruff: noqa: RET505

import triton
import triton.language as tl

from .common import (
    columns_inside,
    divide,
    kernel,
    load_block,
    load_vector,
    row_numbers,
    row_sum,
    row_sums,
    rows_from,
    rsqrt,
    store_block,
)


@triton.jit
def _load_input(x_ptr, residual_ptr, sum_ptr, rows, x_stride, residual_stride, start, mask, VEC: tl.constexpr):
    x = load_block(x_ptr, rows, x_stride, start, mask, VEC)
    if residual_ptr is not None:
        x += load_block(residual_ptr, rows, residual_stride, start, mask, VEC)
        x = x.to(sum_ptr.dtype.element_ty).to(tl.float32)
    return x


@triton.jit
def _moments(x, squares, count, eps, CENTER: tl.constexpr):
    """What rounding left of the mean in the centred `x`, and the reciprocal of its deviation."""
    if CENTER:
        total, square_total = row_sums(x, squares)
        drift = divide(total, count)
        variance = divide(square_total, count) - drift * drift
        return drift, rsqrt(tl.where(variance < 0.0, 0.0, variance) + eps)
    else:
        rstd = rsqrt(divide(row_sum(squares), count) + eps)
        return tl.zeros_like(rstd), rstd


@triton.jit
def _scale_and_shift(normed, like, weight_ptr, bias_ptr, offset, start, mask, ROUND: tl.constexpr):
    if ROUND:
        normed = normed.to(like.dtype.element_ty).to(tl.float32)
    if weight_ptr is not None:
        normed *= load_vector(weight_ptr, start, mask) + offset
    if bias_ptr is not None:
        normed += load_vector(bias_ptr, start, mask)
    return normed


@kernel
def norm_forward(
    x_ptr,
    residual_ptr,
    weight_ptr,
    bias_ptr,
    y_ptr,
    sum_ptr,
    height: tl.int64,
    width: tl.int64,
    x_stride: tl.int64,
    residual_stride: tl.int64,
    eps,
    offset,
    CENTER: tl.constexpr,
    ROUND: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WHOLE: tl.constexpr,
    VEC: tl.constexpr,
):
    """ROUND rounds the normalised row to the input's dtype before the weight is applied, as Llama does."""
    rows = row_numbers(tl.program_id(0), ROWS)
    count = width.to(tl.float32)
    like = x_ptr if sum_ptr is None else sum_ptr
    if WHOLE:
        mask = (rows < height) & columns_inside(width, 0, COLUMNS, VEC)
        x = _load_input(x_ptr, residual_ptr, sum_ptr, rows, x_stride, residual_stride, 0, mask, VEC)
        if sum_ptr is not None:
            store_block(sum_ptr, rows, width, 0, mask, x, VEC)
        if CENTER:
            x = tl.where(mask, x - row_sum(x) / count, 0.0)
        drift, rstd = _moments(x, x * x, count, eps, CENTER)
        y = _scale_and_shift((x - drift) * rstd, like, weight_ptr, bias_ptr, offset, 0, mask, ROUND)
        store_block(y_ptr, rows, width, 0, mask, y, VEC)
    else:
        mean = _streamed_mean(x_ptr, rows, height, width, x_stride, CENTER, COLUMNS, VEC)
        totals = tl.zeros((ROWS, COLUMNS), tl.float32)
        squares = tl.zeros((ROWS, COLUMNS), tl.float32)
        for start in range(0, width, COLUMNS):
            mask = (rows < height) & columns_inside(width, start, COLUMNS, VEC)
            x = _load_input(x_ptr, residual_ptr, sum_ptr, rows, x_stride, residual_stride, start, mask, VEC)
            if CENTER:
                x = tl.where(mask, x - mean, 0.0)
                totals += x
            squares += x * x
        drift, rstd = _moments(totals, squares, count, eps, CENTER)
        for start in range(0, width, COLUMNS):
            mask = (rows < height) & columns_inside(width, start, COLUMNS, VEC)
            x = _load_input(x_ptr, residual_ptr, sum_ptr, rows, x_stride, residual_stride, start, mask, VEC)
            if sum_ptr is not None:
                store_block(sum_ptr, rows, width, start, mask, x, VEC)
            y = _scale_and_shift((x - mean - drift) * rstd, like, weight_ptr, bias_ptr, offset, start, mask, ROUND)
            store_block(y_ptr, rows, width, start, mask, y, VEC)


@triton.jit
def _streamed_mean(x_ptr, rows, height, width, stride, CENTER: tl.constexpr, COLUMNS: tl.constexpr, VEC: tl.constexpr):
    if CENTER:
        totals = tl.zeros((rows.shape[0], COLUMNS), tl.float32)
        for start in range(0, width, COLUMNS):
            mask = (rows < height) & columns_inside(width, start, COLUMNS, VEC)
            totals += load_block(x_ptr, rows, stride, start, mask, VEC)
        return row_sum(totals) / width.to(tl.float32)
    else:
        return tl.zeros((rows.shape[0], 1), tl.float32)


@triton.jit
def _backward_terms(x, squares, g, products, count, eps, CENTER: tl.constexpr):
    """From the (centred) `x` and the weighted gradient `g`: drift, rstd, mean(g) and mean(g * normed)."""
    if CENTER:
        drift, rstd = _moments(x, squares, count, eps, CENTER)
        g_total, product_total = row_sums(g, products)
        return drift, rstd, divide(g_total, count), divide(product_total - drift * g_total, count) * rstd
    else:
        square_total, product_total = row_sums(squares, products)
        rstd = rsqrt(divide(square_total, count) + eps)
        return tl.zeros_like(rstd), rstd, tl.zeros_like(rstd), divide(product_total, count) * rstd


@kernel
def norm_statistics(
    dy_ptr,
    x_ptr,
    weight_ptr,
    statistics_ptr,
    height: tl.int64,
    width: tl.int64,
    dy_stride: tl.int64,
    x_stride: tl.int64,
    eps,
    offset,
    CENTER: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    VEC: tl.constexpr,
):
    """The five numbers per row that `norm_backward` needs when it cannot hold a whole row."""
    rows = row_numbers(tl.program_id(0), ROWS)
    mean = _streamed_mean(x_ptr, rows, height, width, x_stride, CENTER, COLUMNS, VEC)
    totals = tl.zeros((ROWS, COLUMNS), tl.float32)
    squares = tl.zeros((ROWS, COLUMNS), tl.float32)
    g_totals = tl.zeros((ROWS, COLUMNS), tl.float32)
    products = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, width, COLUMNS):
        mask = (rows < height) & columns_inside(width, start, COLUMNS, VEC)
        x = load_block(x_ptr, rows, x_stride, start, mask, VEC)
        g = load_block(dy_ptr, rows, dy_stride, start, mask, VEC)
        if weight_ptr is not None:
            g *= load_vector(weight_ptr, start, mask) + offset
        if CENTER:
            x = tl.where(mask, x - mean, 0.0)
            totals += x
            g_totals += g
        squares += x * x
        products += g * x
    drift, rstd, g_mean, slope = _backward_terms(totals, squares, g_totals, products, width.to(tl.float32), eps, CENTER)
    tl.store(statistics_ptr + rows * 5, rstd, mask=rows < height)
    tl.store(statistics_ptr + rows * 5 + 1, slope, mask=rows < height)
    if CENTER:
        tl.store(statistics_ptr + rows * 5 + 2, mean, mask=rows < height)
        tl.store(statistics_ptr + rows * 5 + 3, drift, mask=rows < height)
        tl.store(statistics_ptr + rows * 5 + 4, g_mean, mask=rows < height)


@kernel
def norm_backward(
    dy_ptr,
    x_ptr,
    weight_ptr,
    dsum_ptr,
    statistics_ptr,
    dx_ptr,
    dweight_ptr,
    dbias_ptr,
    height: tl.int64,
    width: tl.int64,
    dy_stride: tl.int64,
    x_stride: tl.int64,
    dsum_stride: tl.int64,
    groups: tl.int64,
    eps,
    offset,
    CENTER: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
    VEC: tl.constexpr,
):
    """Each program takes one block of columns of every `groups`-th tile of rows.

    It leaves one row of partial weight and bias gradients for `column_sums`. Atomics would not repeat from run to run.
    """
    if statistics_ptr is None:
        group = tl.program_id(0).to(tl.int64)
        start = 0
    else:
        group = (tl.program_id(0) % groups.to(tl.int32)).to(tl.int64)
        start = (tl.program_id(0) // groups.to(tl.int32)).to(tl.int64) * COLUMNS
    inside = columns_inside(width, start, COLUMNS, VEC)
    count = width.to(tl.float32)
    if weight_ptr is not None:
        weight = load_vector(weight_ptr, start, inside) + offset
    dweight = tl.zeros((ROWS, COLUMNS), tl.float32)
    dbias = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in tl.range(group * ROWS, height, groups * ROWS, num_stages=STAGES):
        rows = rows_from(first, ROWS)
        mask = inside if ROWS == 1 else (rows < height) & inside
        x = load_block(x_ptr, rows, x_stride, start, mask, VEC)
        dy = load_block(dy_ptr, rows, dy_stride, start, mask, VEC)
        g = dy if weight_ptr is None else dy * weight
        if statistics_ptr is None:
            if CENTER:
                x = tl.where(inside, x - row_sum(x) / count, 0.0)
            drift, rstd, g_mean, slope = _backward_terms(x, x * x, g, g * x, count, eps, CENTER)
        else:
            rstd = tl.load(statistics_ptr + rows * 5, mask=rows < height, other=0.0)
            slope = tl.load(statistics_ptr + rows * 5 + 1, mask=rows < height, other=0.0)
            if CENTER:
                x -= tl.load(statistics_ptr + rows * 5 + 2, mask=rows < height, other=0.0)
                drift = tl.load(statistics_ptr + rows * 5 + 3, mask=rows < height, other=0.0)
                g_mean = tl.load(statistics_ptr + rows * 5 + 4, mask=rows < height, other=0.0)
        if CENTER:
            x -= drift
            g -= g_mean
        # With eps = 0, the rows past the end have an infinite rstd.
        normed = x * tl.where(rows < height, rstd, 0.0)
        dx = (g - normed * slope) * rstd
        if dsum_ptr is not None:
            dx += load_block(dsum_ptr, rows, dsum_stride, start, mask, VEC)
        store_block(dx_ptr, rows, width, start, mask, dx, VEC)
        dweight += dy * normed
        dbias += dy
    if dweight_ptr is not None:
        store_block(dweight_ptr, group, width, start, inside, tl.sum(dweight, axis=0)[None, :], VEC)
    if dbias_ptr is not None:
        store_block(dbias_ptr, group, width, start, inside, tl.sum(dbias, axis=0)[None, :], VEC)


@kernel
def column_sums(
    partial_ptr,
    out_ptr,
    height: tl.int64,
    width: tl.int64,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    VEC: tl.constexpr,
):
    """Adds up the rows of a float32 matrix, in a fixed order."""
    start = tl.program_id(0).to(tl.int64) * COLUMNS
    inside = columns_inside(width, start, COLUMNS, VEC)
    totals = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, height, ROWS):
        rows = first + tl.arange(0, ROWS)[:, None]
        totals += load_block(partial_ptr, rows, width, start, (rows < height) & inside, VEC)
    store_block(out_ptr, 0, width, start, inside, tl.sum(totals, axis=0)[None, :], VEC)
