"""RMSNorm, residual add + RMSNorm and LayerNorm, which differ in a few terms.

A row that fits a tile is read once in each direction. A wider one is read again after its sums are known.
A `moments_ptr` selects LayerNorm, which saves each row's mean and reciprocal deviation there. RMSNorm saves nothing:
its backward pass gets the mean square from a reduction that it needs anyway.

With ENDS, the weight and the bias come as the eight rows of `shifted_copies`, so that one of them is aligned with the
bulk of any row.
"""

# Triton 3.3 goes on compiling what follows a `return` inside an `if`, so the `else` is needed.
# ruff: noqa: RET505
# A tuple of blocks grows from an empty one, which Triton lets nothing annotate.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from xpu_core_kernels._lib.kernels import (
    block_inside,
    blocks_sum,
    bulk_start,
    bulk_width,
    columns_inside,
    divide,
    kernel,
    last_block,
    load_block,
    load_raw,
    load_row,
    load_vector,
    row_ends,
    row_numbers,
    row_sum,
    row_sums,
    rows_from,
    rsqrt,
    store_block,
    widen_again,
)


@triton.jit
def _load_input(x_ptr, residual_ptr, sum_ptr, rows, x_stride, residual_stride, start, mask, VEC: tl.constexpr):
    x = load_block(x_ptr, rows, x_stride, start, mask, VEC)
    if residual_ptr is not None:
        x += load_block(residual_ptr, rows, residual_stride, start, mask, VEC)
        x = widen_again(x.to(sum_ptr.dtype.element_ty))
    return x


@triton.jit
def load_for_fused_norm(x_ptr, norm, columns, mask):
    """Elements of a row in float32, times the weight of `norm`, and their squares before that.

    `norm` is a `FusedNorm` or None. The caller applies `fused_norm_factor` later, once it has all the squares.
    """
    x = tl.load(x_ptr + columns, mask=mask, other=0.0).to(tl.float32)
    squares = x * x
    if norm is not None:  # noqa: SIM102
        if norm.weight_ptr is not None:
            x *= tl.load(norm.weight_ptr + columns, mask=mask, other=0.0).to(tl.float32) + norm.offset
    return x, squares


@triton.jit
def fused_norm_factor(norm, squares, WIDTH: tl.constexpr):
    """The reciprocal root mean square of a row, from a (1, n) block of partial sums of its squares."""
    return 1.0 if norm is None else rsqrt(divide(row_sum(squares), 1.0 * WIDTH) + norm.eps)


@triton.jit
def _sums(x, squares, CENTER: tl.constexpr):
    if CENTER:
        return row_sums(x, squares)
    else:
        return 0.0, row_sum(squares)


@triton.jit
def _moments(total, square_total, count, eps, dtype_ptr, CENTER: tl.constexpr):
    """What is left of the mean in a row that was centred on an estimate, and the reciprocal of its deviation."""
    if CENTER:
        drift = _average(total, count, dtype_ptr)
        variance = _average(square_total, count, dtype_ptr) - drift * drift
        return drift, rsqrt(tl.where(variance < 0.0, 0.0, variance) + eps)
    else:
        return total, rsqrt(divide(square_total, count) + eps)


@triton.jit
def padded_stride(width):
    """The row stride of a parameter's copies and of its partial sums."""
    return (width + 7) // 8 * 8


@triton.jit
def _copy_for(rows, width, VEC: tl.constexpr, ENDS: tl.constexpr):
    """Where the copy of a parameter starts that is aligned with the bulk of `rows`."""
    if VEC == 1:
        # This is 0. If Triton knew, it would lay the parameter out for wide loads, and not as it does the rows.
        return width >> 62
    else:
        return bulk_start(rows, width, ENDS) * padded_stride(width) if ENDS else 0


@kernel
def shifted_copies(vector_ptr, copies_ptr, width: tl.int64, COLUMNS: tl.constexpr):
    """Row n of the copies is the vector from its n-th element on. Rows are padded to a multiple of 8."""
    shift, start = tl.program_id(0) % 8, (tl.program_id(0) // 8).to(tl.int64) * COLUMNS
    columns = start + tl.arange(0, COLUMNS)
    mask = columns < width - shift
    tl.store(copies_ptr + shift * padded_stride(width) + columns, tl.load(vector_ptr + shift + columns, mask), mask)


@triton.jit
def _scale_and_shift(normed, dtype_ptr, weight_ptr, bias_ptr, offset, start, mask, ROUND: tl.constexpr):
    if ROUND:
        normed = widen_again(normed.to(dtype_ptr.dtype.element_ty))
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
    BLOCKS: tl.constexpr,
    STAGES: tl.constexpr,
    VEC: tl.constexpr,
    ENDS: tl.constexpr,
):
    """ROUND rounds the normalised row to the input's dtype before the weight is applied, as Llama does."""
    CENTER: tl.constexpr = moments_ptr is not None
    rows = row_numbers(tl.program_id(0), ROWS)
    live, bulk, copy_at = rows < height, bulk_width(width, ENDS), _copy_for(rows, width, VEC, ENDS)
    dtype_ptr = x_ptr if sum_ptr is None else sum_ptr
    if ENDS:
        at_ends, in_ends = row_ends(rows, live, width, width)
        ends = _load_input(x_ptr, residual_ptr, sum_ptr, rows, x_stride, residual_stride, at_ends, in_ends, 1)
    mean = 0.0
    if BLOCKS > 0:
        blocks = load_row(x_ptr, rows, x_stride, 0, live, bulk, BLOCKS, COLUMNS, VEC)
        if sum_ptr is not None:
            terms, blocks = blocks, ()
            residuals = load_row(residual_ptr, rows, residual_stride, 0, live, bulk, BLOCKS, COLUMNS, VEC)
            for index in tl.static_range(BLOCKS):
                x = (terms[index].to(tl.float32) + residuals[index].to(tl.float32)).to(sum_ptr.dtype.element_ty)
                mask = live & block_inside(bulk, index, BLOCKS, COLUMNS, VEC)
                store_block(sum_ptr, rows, width, index * COLUMNS, mask, x, VEC)
                blocks += (x,)
        if CENTER:
            total = blocks_sum(blocks, BLOCKS)
            mean = (total + row_sum(ends) if ENDS else total) / width.to(tl.float32)
            terms, blocks = blocks, ()
            for index in tl.static_range(BLOCKS):
                inside = block_inside(bulk, index, BLOCKS, COLUMNS, VEC)
                blocks += (tl.where(inside, terms[index].to(tl.float32) - mean, 0.0),)
        totals, squares = 0.0, 0.0
        for index in tl.static_range(BLOCKS):
            x = blocks[index].to(tl.float32) if sum_ptr is None else widen_again(blocks[index])
            totals, squares = totals + x, squares + x * x
        total, square_total = _sums(totals, squares, CENTER)
    else:
        if CENTER:
            # The mean of a row's first block is near enough to centre it for a 16-bit result, and saves a pass.
            sample = bulk if y_ptr.dtype.element_ty == tl.float32 else tl.minimum(bulk, COLUMNS)
            mean = _streamed_mean(x_ptr, rows, live, sample, x_stride, ROWS, COLUMNS, VEC)
        totals = tl.zeros((ROWS, COLUMNS), tl.float32)
        squares = tl.zeros((ROWS, COLUMNS), tl.float32)
        for start in tl.range(0, bulk, COLUMNS, num_stages=STAGES):
            mask = live & columns_inside(bulk, start, COLUMNS, VEC)
            x = _load_input(x_ptr, residual_ptr, sum_ptr, rows, x_stride, residual_stride, start, mask, VEC)
            if sum_ptr is not None:
                store_block(sum_ptr, rows, width, start, mask, x, VEC)
            if CENTER:
                x = tl.where(mask, x - mean, 0.0)
                totals += x
            squares += x * x
        total, square_total = _sums(totals, squares, CENTER)
    if ENDS:
        if sum_ptr is not None:
            store_block(sum_ptr, rows, width, at_ends, in_ends, ends, 1)
        ends = tl.where(in_ends, ends - mean, 0.0)
        end_total, end_square_total = _sums(ends, ends * ends, CENTER)
        total, square_total = total + end_total, square_total + end_square_total
    drift, rstd = _moments(total, square_total, width.to(tl.float32), eps, y_ptr, CENTER)
    if BLOCKS > 0:
        for index in tl.static_range(BLOCKS):
            start, mask = index * COLUMNS, live & block_inside(bulk, index, BLOCKS, COLUMNS, VEC)
            normed = (widen_again(blocks[index]) - drift if CENTER else widen_again(blocks[index])) * rstd
            y = _scale_and_shift(normed, dtype_ptr, weight_ptr, bias_ptr, offset, copy_at + start, mask, ROUND)
            store_block(y_ptr, rows, width, start, mask, y, VEC)
    else:
        if sum_ptr is not None:
            tl.debug_barrier()  # The sum is read back, which is half the bytes of its two terms.
        for done in tl.range(0, bulk, COLUMNS, num_stages=STAGES):
            start = last_block(bulk, COLUMNS) - done
            mask = live & columns_inside(bulk, start, COLUMNS, VEC)
            x = load_block(dtype_ptr, rows, x_stride if sum_ptr is None else width, start, mask, VEC)
            normed = (x - mean - drift) * rstd
            y = _scale_and_shift(normed, dtype_ptr, weight_ptr, bias_ptr, offset, copy_at + start, mask, ROUND)
            store_block(y_ptr, rows, width, start, mask, y, VEC)
    if ENDS:
        ends = _scale_and_shift((ends - drift) * rstd, dtype_ptr, weight_ptr, bias_ptr, offset, at_ends, in_ends, ROUND)
        store_block(y_ptr, rows, width, at_ends, in_ends, ends, 1)
    if CENTER:
        _store_pair(moments_ptr, rows, height, mean + drift, rstd)


@triton.jit
def _streamed_mean(x_ptr, rows, live, width, stride, ROWS: tl.constexpr, COLUMNS: tl.constexpr, VEC: tl.constexpr):
    totals = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, width, COLUMNS):
        totals += load_block(x_ptr, rows, stride, start, live & columns_inside(width, start, COLUMNS, VEC), VEC)
    return row_sum(totals) / width.to(tl.float32)


@triton.jit
def _load_pair(pairs_ptr, rows, height):
    first = tl.load(pairs_ptr + rows * 2, mask=rows < height, other=0.0)
    return first, tl.load(pairs_ptr + rows * 2 + 1, mask=rows < height, other=0.0)


@triton.jit
def _store_pair(pairs_ptr, rows, height, first, second):
    tl.store(pairs_ptr + rows * 2, first, mask=rows < height)
    tl.store(pairs_ptr + rows * 2 + 1, second, mask=rows < height)


@triton.jit
def _average(total, count, dtype_ptr):
    return divide(total, count) if dtype_ptr.dtype.element_ty == tl.float32 else total * divide(1.0, count)


@triton.jit
def _weighted(dy, weight, offset):
    # The explicit fma rounds the product. Fused into a later subtraction, it would not cancel against its own mean.
    return tl.fma(dy, weight.to(tl.float32) + offset, 0.0)


@triton.jit
def _terms(x, g, mean, rstd, CENTER: tl.constexpr):
    """The terms of the two sums over a row that its gradient needs. `g` is the gradient of the normalised row."""
    if CENTER:
        return g, g * ((x - mean) * rstd)
    else:
        return x * x, g * x


@triton.jit
def _input_gradient(normed, g, rstd, first, product, CENTER: tl.constexpr):
    """`first` and `product` are the means of `_terms`."""
    return (g - first - normed * product) * rstd if CENTER else (g - normed * (product * rstd)) * rstd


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
    STAGES: tl.constexpr,
    VEC: tl.constexpr,
    ENDS: tl.constexpr,
):
    """The two sums per row that `norm_backward` takes itself when it can hold a whole row."""
    CENTER: tl.constexpr = moments_ptr is not None
    # Last rows first, so that `norm_backward` finds the first ones in the cache.
    rows = row_numbers(tl.num_programs(0) - 1 - tl.program_id(0), ROWS)
    live, bulk, copy_at = rows < height, bulk_width(width, ENDS), _copy_for(rows, width, VEC, ENDS)
    mean, rstd = 0.0, 1.0
    if CENTER:
        mean, rstd = _load_pair(moments_ptr, rows, height)
    firsts = tl.zeros((ROWS, COLUMNS), tl.float32)
    products = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in tl.range(0, bulk, COLUMNS, num_stages=STAGES):
        mask = live & columns_inside(bulk, start, COLUMNS, VEC)
        x = load_block(x_ptr, rows, x_stride, start, mask, VEC)
        g = load_block(dy_ptr, rows, dy_stride, start, mask, VEC)
        if weight_ptr is not None:
            g = _weighted(g, load_vector(weight_ptr, copy_at + start, mask), offset)
        more_firsts, more_products = _terms(x, g, mean, rstd, CENTER)
        firsts, products = firsts + more_firsts, products + more_products
    first, product = row_sums(firsts, products)
    if ENDS:
        at_ends, in_ends = row_ends(rows, live, width, width)
        x_ends = load_block(x_ptr, rows, x_stride, at_ends, in_ends, 1)
        g_ends = load_block(dy_ptr, rows, dy_stride, at_ends, in_ends, 1)
        if weight_ptr is not None:
            g_ends = _weighted(g_ends, load_vector(weight_ptr, at_ends, in_ends), offset)
        first, product = _add_sums(first, product, x_ends, g_ends, mean, rstd, CENTER)
    _store_pair(sums_ptr, rows, height, first, product)


@triton.jit
def _add_sums(first, product, x, g, mean, rstd, CENTER: tl.constexpr):
    firsts, products = _terms(x, g, mean, rstd, CENTER)
    more_first, more_product = row_sums(firsts, products)
    return first + more_first, product + more_product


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
    shares: tl.int64,
    eps,
    offset,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCKS: tl.constexpr,
    STAGES: tl.constexpr,
    RELOAD: tl.constexpr,
    WIDEN_ONCE: tl.constexpr,
    VEC: tl.constexpr,
    ENDS: tl.constexpr,
):
    """Each program takes BLOCKS blocks of columns of every `shares`-th tile of rows.

    It leaves one row of partial weight and bias gradients for `column_sums`: atomics would not repeat from run to run.
    RELOAD reads the weight again for each row, which frees registers. WIDEN_ONCE keeps a row in float32 across its
    sums, which takes registers and saves instructions.

    With ENDS, `shares` is a multiple of 8 and a tile is every eighth row, so that all of a program's rows have their
    bulk in the same columns. The first block's programs take the ends, and load them a turn ahead.
    """
    CENTER: tl.constexpr = moments_ptr is not None
    STEP: tl.constexpr = 8 if ENDS else 1
    if sums_ptr is None:
        share = tl.program_id(0).to(tl.int64)
        start = 0
    else:
        share = (tl.program_id(0) % shares.to(tl.int32)).to(tl.int64)
        start = (tl.program_id(0) // shares.to(tl.int32)).to(tl.int64) * COLUMNS
    begin = share // STEP * STEP * ROWS + share % STEP
    left, count = bulk_width(width, ENDS) - start, width.to(tl.float32)
    if weight_ptr is not None:
        at_weight = _copy_for(share, width, VEC, ENDS) + start
        kept_weights = load_row(weight_ptr, 0, 0, at_weight, True, left, BLOCKS, COLUMNS, VEC)
    dweights, dbiases = (), ()
    for _ in tl.static_range(BLOCKS):
        dweights += (tl.zeros((ROWS, COLUMNS), tl.float32),)
        dbiases += (tl.zeros((ROWS, COLUMNS), tl.float32),)
    if ENDS:
        at_ends, in_ends = row_ends(share, start == 0, width, width)
        if weight_ptr is not None:
            weight_ends = load_vector(weight_ptr, at_ends, in_ends)
        dweight_ends = tl.zeros((ROWS, 16), tl.float32)
        dbias_ends = tl.zeros((ROWS, 16), tl.float32)
        ahead = rows_from(begin, ROWS, STEP)
        next_x = load_raw(x_ptr, ahead, x_stride, at_ends, (ahead < height) & in_ends, 1)
        next_dy = load_raw(dy_ptr, ahead, dy_stride, at_ends, (ahead < height) & in_ends, 1)
        if dsum_ptr is not None:
            next_dsum = load_raw(dsum_ptr, ahead, dsum_stride, at_ends, (ahead < height) & in_ends, 1)
    for first_row in tl.range(begin, height, shares * ROWS, num_stages=STAGES):
        rows = rows_from(first_row, ROWS, STEP)
        live = True if ROWS == 1 else rows < height
        xs = load_row(x_ptr, rows, x_stride, start, live, left, BLOCKS, COLUMNS, VEC)
        dys = load_row(dy_ptr, rows, dy_stride, start, live, left, BLOCKS, COLUMNS, VEC)
        if weight_ptr is not None:
            weights = (
                load_row(weight_ptr, 0, 0, at_weight, True, left, BLOCKS, COLUMNS, VEC) if RELOAD else kept_weights
            )
        mean, rstd = 0.0, 1.0
        if CENTER:
            mean, rstd = _load_pair(moments_ptr, rows, height)
        if ENDS:
            x_ends, dy_ends = next_x.to(tl.float32), next_dy.to(tl.float32)
            g_ends = dy_ends if weight_ptr is None else _weighted(dy_ends, weight_ends, offset)
            ahead = rows + shares * ROWS
            next_x = load_raw(x_ptr, ahead, x_stride, at_ends, (ahead < height) & in_ends, 1)
            next_dy = load_raw(dy_ptr, ahead, dy_stride, at_ends, (ahead < height) & in_ends, 1)
            if dsum_ptr is not None:
                dsum_ends = next_dsum.to(tl.float32)
                next_dsum = load_raw(dsum_ptr, ahead, dsum_stride, at_ends, (ahead < height) & in_ends, 1)
        new_dweights, new_dbiases, firsts, products = (), (), 0.0, 0.0
        for index in tl.static_range(BLOCKS):
            x, dy = xs[index].to(tl.float32), dys[index].to(tl.float32)
            if CENTER:
                new_dweights += (dweights[index] + dy * ((x - mean) * rstd),)
                new_dbiases += (dbiases[index] + dy,)
            g = dy if weight_ptr is None else _weighted(dy, weights[index], offset)
            more_firsts, more_products = _terms(x, g, mean, rstd, CENTER)
            firsts, products = firsts + more_firsts, products + more_products
        if sums_ptr is None:
            first, product = row_sums(firsts, products)
            if ENDS:
                first, product = _add_sums(first, product, x_ends, g_ends, mean, rstd, CENTER)
        else:
            first, product = _load_pair(sums_ptr, rows, height)

        first, product = _average(first, count, dx_ptr), _average(product, count, dx_ptr)
        if not CENTER:
            # With eps = 0, the rows past the end would get an infinite rstd.
            rstd = tl.where(rows < height, rsqrt(first + eps), 0.0)
        if dsum_ptr is not None:
            dsums = load_row(dsum_ptr, rows, dsum_stride, start, live, left, BLOCKS, COLUMNS, VEC)
        for index in tl.static_range(BLOCKS):
            if WIDEN_ONCE:
                x, dy = xs[index].to(tl.float32), dys[index].to(tl.float32)
            else:
                x, dy = widen_again(xs[index]), widen_again(dys[index])
            normed, g = (x - mean) * rstd, dy
            if weight_ptr is not None:
                g = _weighted(dy, widen_again(weights[index]) if RELOAD else weights[index], offset)
            if not CENTER:
                new_dweights += (dweights[index] + dy * normed,)
            dx = _input_gradient(normed, g, rstd, first, product, CENTER)
            if dsum_ptr is not None:
                dx += dsums[index].to(tl.float32)
            mask = block_inside(left, index, BLOCKS, COLUMNS, VEC) & live
            store_block(dx_ptr, rows, width, start + index * COLUMNS, mask, dx, VEC)
        dweights = new_dweights
        if CENTER:
            dbiases = new_dbiases
        if ENDS:
            x_ends = (x_ends - mean) * rstd
            dweight_ends += dy_ends * x_ends
            dbias_ends += dy_ends
            dx_ends = _input_gradient(x_ends, g_ends, rstd, first, product, CENTER)
            if dsum_ptr is not None:
                dx_ends += dsum_ends
            store_block(dx_ptr, rows, width, at_ends, (rows < height) & in_ends, dx_ends, 1)
    start += bulk_start(share, width, ENDS)
    for index in tl.static_range(BLOCKS):
        inside = block_inside(left, index, BLOCKS, COLUMNS, VEC)
        _store_partial(dweight_ptr, share, width, start + index * COLUMNS, inside, dweights[index])
        _store_partial(dbias_ptr, share, width, start + index * COLUMNS, inside, dbiases[index])
    if ENDS:
        _store_partial(dweight_ptr, share, width, at_ends, in_ends, dweight_ends)
        _store_partial(dbias_ptr, share, width, at_ends, in_ends, dbias_ends)


@triton.jit
def _store_partial(partial_ptr, share, width, start, mask, terms):
    """The rows of partial sums are padded to a multiple of 8."""
    if partial_ptr is not None:
        store_block(partial_ptr, share, padded_stride(width), start, mask, tl.sum(terms, axis=0)[None, :], 8)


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
):
    """Adds up the rows of one or two matrices of partial sums, in a fixed order."""
    program = tl.program_id(0)
    if other_partial_ptr is None:
        _sum_block(partial_ptr, out_ptr, program, height, width, ROWS, COLUMNS)
    elif program % 2 == 0:
        _sum_block(partial_ptr, out_ptr, program // 2, height, width, ROWS, COLUMNS)
    else:
        _sum_block(other_partial_ptr, other_out_ptr, program // 2, height, width, ROWS, COLUMNS)


@triton.jit
def _sum_block(partial_ptr, out_ptr, block, height, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    start, padded = block.to(tl.int64) * COLUMNS, padded_stride(width)
    inside = columns_inside(padded, start, COLUMNS, 8)
    totals = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, height, ROWS):
        rows = first + tl.arange(0, ROWS)[:, None]
        totals += load_block(partial_ptr, rows, padded, start, (rows < height) & inside, 8)
    store_block(out_ptr, 0, 0, start, columns_inside(width, start, COLUMNS, 1), tl.sum(totals, axis=0)[None, :], 1)
