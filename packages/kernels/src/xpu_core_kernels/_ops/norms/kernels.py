"""RMSNorm, residual add + RMSNorm and LayerNorm, which differ in a few terms.

A row that fits a tile (WHOLE) is read once in each direction. A wider one is read again after its sums are known.
LayerNorm is told by `moments_ptr`, where it saves each row's mean and reciprocal deviation. RMSNorm saves nothing: its
backward pass gets the mean square from a reduction that it needs anyway.
"""

# Triton 3.3 goes on compiling what follows a `return` inside an `if`, so the `else` is needed.
# ruff: noqa: RET505

import triton
import triton.language as tl

from xpu_core_kernels._lib.kernels import (
    addresses,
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
def _widen_again(raw):
    """`raw` as float32, spelt so that compilers do not merge it with a plain conversion before it.

    Intel's would drop a rounding to 16 bits, and NVIDIA's would hold both forms of a row across a reduction.
    """
    if raw.dtype == tl.bfloat16:
        return (raw.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    elif raw.dtype == tl.float16:
        return (raw + 0.0).to(tl.float32)
    else:
        return raw


@triton.jit
def _load_input(x_ptr, residual_ptr, sum_ptr, rows, x_stride, residual_stride, start, mask, VEC: tl.constexpr):
    x = load_block(x_ptr, rows, x_stride, start, mask, VEC)
    if residual_ptr is not None:
        x += load_block(residual_ptr, rows, residual_stride, start, mask, VEC)
        x = _widen_again(x.to(sum_ptr.dtype.element_ty))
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
        normed = _widen_again(normed.to(like.dtype.element_ty))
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
    moments_ptr,
    height: tl.int64,
    width: tl.int64,
    x_stride: tl.int64,
    residual_stride: tl.int64,
    eps,
    offset,
    ROUND: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WHOLE: tl.constexpr,
    VEC: tl.constexpr,
):
    """ROUND rounds the normalised row to the input's dtype before the weight is applied, as Llama does."""
    CENTER: tl.constexpr = moments_ptr is not None
    rows = row_numbers(tl.program_id(0), ROWS)
    count = width.to(tl.float32)
    like = x_ptr if sum_ptr is None else sum_ptr
    if WHOLE:
        mask = (rows < height) & columns_inside(width, 0, COLUMNS, VEC)
        x = _load_input(x_ptr, residual_ptr, sum_ptr, rows, x_stride, residual_stride, 0, mask, VEC)
        if sum_ptr is not None:
            store_block(sum_ptr, rows, width, 0, mask, x, VEC)
        if CENTER:
            mean = row_sum(x) / count
            x = tl.where(mask, x - mean, 0.0)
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
    if CENTER:
        _store_pair(moments_ptr, rows, height, mean + drift, rstd)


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
def _load_pair(pairs_ptr, rows, height):
    first = tl.load(pairs_ptr + rows * 2, mask=rows < height, other=0.0)
    return first, tl.load(pairs_ptr + rows * 2 + 1, mask=rows < height, other=0.0)


@triton.jit
def _store_pair(pairs_ptr, rows, height, first, second):
    tl.store(pairs_ptr + rows * 2, first, mask=rows < height)
    tl.store(pairs_ptr + rows * 2 + 1, second, mask=rows < height)


@triton.jit
def _average(total, count, like):
    return divide(total, count) if like.dtype.element_ty == tl.float32 else total * divide(1.0, count)


@triton.jit
def _weighted(dy, weight, offset):
    # Fused into a later subtraction, the product would no longer cancel against its own mean.
    return tl.fma(dy, weight + offset, 0.0)


@kernel
def norm_row_sums(
    dy_ptr,
    x_ptr,
    weight_ptr,
    moments_ptr,
    sums_ptr,
    height: tl.int64,
    width: tl.int64,
    dy_stride: tl.int64,
    x_stride: tl.int64,
    offset,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    VEC: tl.constexpr,
):
    """The two sums per row that `norm_backward` takes itself when it can hold a whole row."""
    rows = rows_from(tl.program_id(0).to(tl.int64) * ROWS, ROWS)
    if moments_ptr is not None:
        mean, rstd = _load_pair(moments_ptr, rows, height)
    firsts = tl.zeros((ROWS, COLUMNS), tl.float32)
    products = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, width, COLUMNS):
        mask = (rows < height) & columns_inside(width, start, COLUMNS, VEC)
        x = load_block(x_ptr, rows, x_stride, start, mask, VEC)
        g = load_block(dy_ptr, rows, dy_stride, start, mask, VEC)
        if weight_ptr is not None:
            g = _weighted(g, load_vector(weight_ptr, start, mask), offset)
        if moments_ptr is not None:
            x = (x - mean) * rstd
        firsts += x * x if moments_ptr is None else g
        products += g * x
    first, product = row_sums(firsts, products)
    _store_pair(sums_ptr, row_numbers(tl.program_id(0), ROWS), height, first, product)


@kernel
def norm_backward(
    dy_ptr,
    x_ptr,
    weight_ptr,
    dsum_ptr,
    moments_ptr,
    sums_ptr,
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
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
    RELOAD: tl.constexpr,
    VEC: tl.constexpr,
):
    """Each program takes one block of columns of every `groups`-th tile of rows.

    It leaves one row of partial weight and bias gradients for `column_sums`: atomics would not repeat from run to run.
    RELOAD reads the weight again for each row, which frees registers.
    """
    if sums_ptr is None:
        group = tl.program_id(0).to(tl.int64)
        start = 0
    else:
        group = (tl.program_id(0) % groups.to(tl.int32)).to(tl.int64)
        start = (tl.program_id(0) // groups.to(tl.int32)).to(tl.int64) * COLUMNS
    inside = columns_inside(width, start, COLUMNS, VEC)
    count = width.to(tl.float32)
    if weight_ptr is not None:
        weight_pointers = weight_ptr + start + tl.arange(0, COLUMNS)[None, :]
        weight = tl.load(weight_pointers, mask=inside, other=0.0)
    dweight = tl.zeros((ROWS, COLUMNS), tl.float32)
    dbias = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first_row in tl.range(group * ROWS, height, groups * ROWS, num_stages=STAGES):
        rows = rows_from(first_row, ROWS)
        mask = inside if ROWS == 1 else (rows < height) & inside
        raw_x = tl.load(addresses(x_ptr, rows, x_stride, start, COLUMNS, VEC), mask=mask, other=0.0)
        raw_dy = tl.load(addresses(dy_ptr, rows, dy_stride, start, COLUMNS, VEC), mask=mask, other=0.0)
        if weight_ptr is not None:
            raw_weight = tl.load(weight_pointers, mask=inside, other=0.0) if RELOAD else weight
        x, dy = raw_x.to(tl.float32), raw_dy.to(tl.float32)
        if moments_ptr is not None:
            mean, rstd = _load_pair(moments_ptr, rows, height)
            x = (x - mean) * rstd
            dweight += dy * x
            dbias += dy
        g = dy if weight_ptr is None else _weighted(dy, raw_weight.to(tl.float32), offset)
        if sums_ptr is None:
            first, product = row_sums(x * x if moments_ptr is None else g, g * x)
        else:
            first, product = _load_pair(sums_ptr, rows, height)

        x, dy = _widen_again(raw_x), _widen_again(raw_dy)
        g = dy
        if weight_ptr is not None:
            g = _weighted(dy, _widen_again(raw_weight) if RELOAD else raw_weight.to(tl.float32), offset)
        if moments_ptr is None:
            # With eps = 0, the rows past the end would get an infinite rstd.
            rstd = tl.where(rows < height, rsqrt(_average(first, count, dx_ptr) + eps), 0.0)
            normed = x * rstd
            dweight += dy * normed
            dx = (g - normed * (_average(product, count, dx_ptr) * rstd)) * rstd
        else:
            dx = (g - _average(first, count, dx_ptr) - (x - mean) * rstd * _average(product, count, dx_ptr)) * rstd
        if dsum_ptr is not None:
            dx += load_block(dsum_ptr, rows, dsum_stride, start, mask, VEC)
        store_block(dx_ptr, rows, width, start, mask, dx, VEC)
    if dweight_ptr is not None:
        store_block(dweight_ptr, group, width, start, inside, tl.sum(dweight, axis=0)[None, :], VEC)
    if dbias_ptr is not None:
        store_block(dbias_ptr, group, width, start, inside, tl.sum(dbias, axis=0)[None, :], VEC)


@kernel
def column_sums(
    partial_ptr,
    out_ptr,
    other_partial_ptr,
    other_out_ptr,
    height: tl.int64,
    width: tl.int64,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    VEC: tl.constexpr,
):
    """Adds up the rows of one or two float32 matrices, in a fixed order."""
    program = tl.program_id(0)
    if other_partial_ptr is None:
        _sum_block(partial_ptr, out_ptr, program, height, width, ROWS, COLUMNS, VEC)
    elif program % 2 == 0:
        _sum_block(partial_ptr, out_ptr, program // 2, height, width, ROWS, COLUMNS, VEC)
    else:
        _sum_block(other_partial_ptr, other_out_ptr, program // 2, height, width, ROWS, COLUMNS, VEC)


@triton.jit
def _sum_block(
    partial_ptr, out_ptr, block, height, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr, VEC: tl.constexpr
):
    start = block.to(tl.int64) * COLUMNS
    inside = columns_inside(width, start, COLUMNS, VEC)
    totals = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, height, ROWS):
        rows = first + tl.arange(0, ROWS)[:, None]
        totals += load_block(partial_ptr, rows, width, start, (rows < height) & inside, VEC)
    store_block(out_ptr, 0, width, start, inside, tl.sum(totals, axis=0)[None, :], VEC)
